"""Gives each slice its own dropout masks and other noise."""

import random
from typing import Any

import numpy as np
from keras.src.random.seed_generator import global_seed_generator

from paceline.data.randomness import derive_seed
from paceline.keras.steps import seeds_of
from paceline.worker.generators import FrameworkGenerators


class KerasGenerators(FrameworkGenerators):
    """The seed generators of a model's layers, and Keras's global one."""

    def __init__(self, model: Any) -> None:
        before = random.getstate()
        global_seed_generator()  # Making it draws a seed, which the script must not miss.
        random.setstate(before)
        self._states = seeds_of(model)
        self._first = [state.numpy().tolist() for state in self._states]
        # Layers that were given one seed stay alike, as when an image and its mask are flipped together.
        self._streams = [self._first.index(first) for first in self._first]

    def first_seed(self) -> int:
        """Keras's `set_random_seed` decides these states on every backend, and PyTorch's seed only on one."""
        return derive_seed(str(self._first))

    def seed(self, seed: int) -> None:
        for stream, state in [*zip(self._streams, self._states, strict=True), (-1, global_seed_generator().state)]:
            state.assign(np.array([derive_seed("keras", seed, stream) % 2**30, 0]))

    def have_drawn(self) -> bool:
        return bool(self._states) or bool(global_seed_generator().state.numpy()[1])

    def state(self) -> list[list[int]]:
        return [state.numpy().tolist() for state in (*self._states, global_seed_generator().state)]

    def load(self, state: list[list[int]] | None) -> None:
        states = (*self._states, global_seed_generator().state)
        if state is None or len(state) != len(states):  # At least it must not repeat the run's first masks.
            self.seed(self.first_seed())
            return
        for variable, value in zip(states, state, strict=True):
            variable.assign(np.array(value))
