"""A Keras model with dropout and BatchNormalization, in float64: under a job, and slice by slice in plain Keras."""

import time
from contextlib import nullcontext

import numpy as np
import torch

import keras
import paceline
from paceline.hooks import StopAtStep
from slicing.oracle import hashed

BATCH, EPOCHS, SEED = 24, 3, 5
keras.config.set_floatx("float64")
keras.config.set_dtype_policy("float64")
X = np.random.default_rng(0).normal(size=(6 * BATCH + 6, 5))
Y = X[:, :2] ** 2


def build():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    inner = [layers.Dense(8, use_bias=False), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(2)]
    model = keras.Sequential([keras.Input((5,)), *inner])
    model.compile(keras.optimizers.SGD(0.0625), "mse")
    return model


def fit(reach, stop=None, seed=SEED, slow=0, **options):
    class Reach(paceline.Hook):
        def before_step(self, session):
            reach("body")
            time.sleep(slow * session.cluster.index)

    model, ends = build(), []
    hooks = [Reach(), *([StopAtStep(last_step=stop)] if stop else [])]
    count = keras.callbacks.LambdaCallback(on_train_batch_end=lambda number, logs: ends.append(number))
    with paceline.keras.distribute(model, hooks=hooks, seed=seed, **options) as job:
        job.fit(X, Y, BATCH, EPOCHS, shuffle=False, verbose=0, callbacks=[count])
    return [torch.tensor(weights) for weights in model.get_weights()], ends


def masked(reach, **options):
    """A masked loss needs all slices at once, so a worker that is left alone joins them. Gives plain Keras's too."""
    tokens = np.random.default_rng(1).integers(1, 5, (len(X), 6)).astype("int32")
    tokens[np.arange(6) > (np.arange(len(X)) % BATCH // 4)[:, None]] = 0

    def train(in_a_job):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((6,), dtype="int32"), keras.layers.Embedding(5, 3, mask_zero=True)])
        model.compile(keras.optimizers.SGD(0.5, 0.5), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        body = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: in_a_job and reach("body"))
        with paceline.keras.distribute(model, **options) if in_a_job else nullcontext(model) as trainer:
            history = trainer.fit(tokens, tokens % 3, BATCH, EPOCHS, shuffle=False, verbose=0, callbacks=[body])
        return [torch.tensor(values) for values in (*model.get_weights(), np.array(history.history["loss"]))]

    return train(in_a_job=True), train(in_a_job=False)


def plain(slices):
    """Under SGD, the mean of the weights that each slice leads to is the update on the mean gradient."""
    model = build()
    for epoch in range(EPOCHS):
        for start in range(0, len(X), BATCH):
            rows, before, after = np.arange(len(X))[start : start + BATCH], model.get_weights(), []
            cuts = np.array_split(rows, min(slices, len(rows) // 2))
            for number, own in enumerate(cuts):
                model.set_weights(before)
                seed = hashed("step", SEED, epoch, start, number)
                torch.manual_seed(seed)  # On that backend, dropout uses the global generator.
                model.layers[2].seed_generator.state.assign(np.array([hashed("keras", seed, 0) % 2**30, 0]))
                model.train_on_batch(X[own], Y[own])
                after.append(model.get_weights())
            model.set_weights([np.average(values, 0, list(map(len, cuts))) for values in zip(*after, strict=True)])
    return [torch.tensor(weights) for weights in model.get_weights()]


def alone(reach, directory):
    """What needs no second worker."""
    results = {"plain 2": plain(2), "plain 4": plain(4), "four": fit(reach, slices=4)}
    fit(reach, stop=9, directory=directory)
    return results | {"whole": fit(reach)[0], "resumed": fit(reach, directory=directory)[0]}
