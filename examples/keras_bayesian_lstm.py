"""Reads handwritten digits row by row with a bidirectional LSTM and Bayesian layers, on any Keras backend.

KERAS_BACKEND=jax python examples/keras_bayesian_lstm.py
KERAS_BACKEND=jax paceline run --workers 2 --servers 1 examples/keras_bayesian_lstm.py
"""

import paceline.keras  # Before Keras, so that each worker can take its own GPU.

# isort: split
import argparse

import numpy as np
from sklearn.datasets import load_digits

import keras
from keras import layers, ops


class Flipout(layers.Layer):
    """A dense layer with Gaussian weights. Random signs give each example its own noise (Wen et al., 2018)."""

    def __init__(self, units, kl_weight, activation=None, **options):
        super().__init__(**options)
        self.units, self.kl_weight, self.activation = units, kl_weight, keras.activations.get(activation)
        self.seeds = keras.random.SeedGenerator()

    def build(self, input_shape):
        shape = (input_shape[-1], self.units)
        self.mean = self.add_weight(shape, "glorot_uniform", name="mean")
        self.spread = self.add_weight(shape, keras.initializers.Constant(-4.0), name="spread")
        self.bias = self.add_weight((self.units,), "zeros", name="bias")

    def call(self, x, training=False):
        scale = ops.softplus(self.spread)
        # The divergence from a standard normal prior.
        self.add_loss(self.kl_weight * ops.sum((ops.square(scale) + ops.square(self.mean) - 1) / 2 - ops.log(scale)))
        y = ops.matmul(x, self.mean) + self.bias
        if training:
            noise = scale * self.normal_like(scale)
            y = y + ops.matmul(x * ops.sign(self.normal_like(x)), noise) * ops.sign(self.normal_like(y))
        return self.activation(y)

    def normal_like(self, x):
        return keras.random.normal(ops.shape(x), seed=self.seeds)


def build(kl_weight):
    return keras.Sequential(
        [
            keras.Input((8, 8)),
            layers.Bidirectional(layers.LSTM(32, dropout=0.05)),
            layers.Dropout(0.1),
            Flipout(32, kl_weight, "relu"),
            Flipout(10, kl_weight),
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=12)
    arguments = parser.parse_args()

    digits = load_digits()
    images, labels = (digits.images / 16).astype("float32"), digits.target
    is_test = np.arange(len(labels)) % 5 == 0
    train, test = (images[~is_test], labels[~is_test]), (images[is_test], labels[is_test])

    keras.utils.set_random_seed(0)  # The same on every worker. `distribute` gives each its own noise.
    model = build(kl_weight=0.01 / len(train[0]))  # Tempered: so few examples could not outweigh the whole prior.
    model.compile(
        keras.optimizers.Adam(0.01, global_clipnorm=1.0),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )

    with paceline.keras.distribute(model) as job:
        # The workers have the same weights and the same digit, so only their noise tells them apart.
        for name, training in (("without", False), ("with", True)):
            logits = model(images[:1], training=training)[0, :4]
            numbers = " ".join(f"{logit:+.5f}" for logit in ops.convert_to_numpy(logits))
            print(f"worker {job.cluster.index}, logits {name} noise: {numbers}", flush=True)
        job.fit(*train, batch_size=64, epochs=arguments.epochs, verbose=2)
        scores = job.evaluate(*test, batch_size=128, verbose=0, return_dict=True)
        if job.is_chief:
            print(job.placement())
            print(f"test accuracy {scores['accuracy']:.4f}")


if __name__ == "__main__":
    main()
