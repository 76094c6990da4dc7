"""A workload's model and its turns, for Keras 3 and for legacy Keras alike."""

import os
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.timeline import Recorder
from benchmarks.workloads import LEARNING_RATE, MOMENTUM, Workload

EPOCHS = 1_000_000


def build(keras: ModuleType, sgd: type, workload: Workload) -> Any:
    keras.utils.set_random_seed(0)
    inputs, *hidden, classes = workload.widths
    model = keras.Sequential(
        [keras.Input((inputs,)), *(keras.layers.Dense(width, "relu") for width in hidden), keras.layers.Dense(classes)]
    )
    model.compile(sgd(LEARNING_RATE, MOMENTUM), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def turns(keras: ModuleType, workload: Workload, folder: Path, index: int) -> Any:
    """A callback that holds each epoch until the harness lets it begin."""
    path = folder / f"{index}.turns"
    os.mkfifo(path)
    pipe, recorder = os.open(path, os.O_RDWR), Recorder(folder, index)

    class Turns(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
            recorder.step(epoch * workload.examples)
            os.read(pipe, 1)

    return Turns()
