"""Gives each worker its own dropout masks and other noise."""

from typing import Any

import numpy as np
from keras.src.random.seed_generator import global_seed_generator

from paceline.data.randomness import derive_seed
from paceline.keras.steps import seeds_of


def reseed(model: Any, worker: int, step: int) -> None:
    """Derives new seeds from the worker and the step, except on a new run's chief.

    Scripts seed all workers alike, and a restarted one as it was at first.
    """
    if worker or step:
        for state in (*seeds_of(model), global_seed_generator().state):
            seed = derive_seed("keras", *state.numpy().tolist(), worker, step) % 2**30
            state.assign(np.array([seed, 0]))
