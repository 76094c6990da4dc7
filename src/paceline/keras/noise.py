"""Gives each slice its own dropout masks and other noise."""

import random
from typing import Any

import numpy as np
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR, global_seed_generator

from paceline.data.randomness import derive_seed
from paceline.keras.backends.base import KerasBackend, Variable
from paceline.keras.steps import seeds_of
from paceline.worker.generators import FrameworkGenerators


class KerasGenerators(FrameworkGenerators):
    """The seed generators of a model's layers, and Keras's global one."""

    def __init__(self, model: Any, backend: KerasBackend) -> None:
        self._backend = backend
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
        for stream, state in [*zip(self._streams, self._states, strict=True), (-1, _global_state())]:
            self._backend.assign_integers(state, [derive_seed("keras", seed, stream) % 2**30, 0])

    def have_drawn(self) -> bool:
        return bool(self._states) or bool(_global_state().numpy()[1])

    def state(self) -> list[list[int]]:
        return [state.numpy().tolist() for state in (*self._states, _global_state())]

    def load(self, state: list[list[int]] | None) -> None:
        states = (*self._states, _global_state())
        if state is None or len(state) != len(states):  # At least it must not repeat the run's first masks.
            self.seed(self.first_seed())
            return
        for variable, value in zip(states, state, strict=True):
            variable.assign(np.array(value))


def _global_state() -> Variable:
    """A script may replace the generator at any time. On JAX, `global_seed_generator` runs an operation first."""
    return (get_global_attribute(GLOBAL_SEED_GENERATOR) or global_seed_generator()).state
