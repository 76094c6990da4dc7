"""Fits one model plainly and distributed, and prints how far they differ and where the workers ran."""

import paceline.keras  # isort: skip

import numpy as np

import keras


def build():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(2)])
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse")
    return model


x = np.random.default_rng(0).normal(size=(70, 6)).astype("float32")
options = {"batch_size": 16, "epochs": 3, "shuffle": False, "verbose": 0}
model, plain = build(), build()
with paceline.keras.distribute(model) as job:
    job.fit(x, x[:, :2], **options)
    devices = [worker.device for worker in job.placement().workers]
plain.fit(x, x[:, :2], **options)
error = max(np.abs(ours - theirs).max() for ours, theirs in zip(model.get_weights(), plain.get_weights(), strict=True))
print(f"error {error:.2e} on {' '.join(devices)}")
