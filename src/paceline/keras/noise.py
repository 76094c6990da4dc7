"""Gives each slice its own dropout masks and other noise."""

import random
from typing import Any

import numpy as np
from keras.src.backend.common.global_state import get_global_attribute, set_global_attribute
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR

import keras
from paceline.data.randomness import derive_seed
from paceline.keras import backends
from paceline.keras.backends.base import KerasBackend, Variable
from paceline.keras.steps import seeds_of
from paceline.worker.generators import FrameworkGenerators


class KerasGenerators(FrameworkGenerators):
    """The seed generators of a model's layers, and Keras's global one."""

    def __init__(self, model: Any, backend: KerasBackend) -> None:
        self._backend = backend
        before = random.getstate()
        _global_generator()  # Making it draws a seed, which the script must not miss.
        random.setstate(before)
        self._states = seeds_of(model)
        self._first = [state.numpy().tolist() for state in self._states]
        # Layers that were given one seed stay alike, as when an image and its mask are flipped together.
        self._streams = [self._first.index(first) for first in self._first]

    def first_seed(self) -> int:
        """Keras's `set_random_seed` decides these states on every backend, and PyTorch's seed only on one."""
        return derive_seed(str(self._first))

    def seed(self, seed: int) -> None:
        for stream, state in zip(self._streams, self._states, strict=True):
            self._backend.assign_integers(state, _first_state(seed, stream))
        if isinstance(generator := _global_generator(), _DeferredGenerator) and not generator.is_used:
            generator.due = _first_state(seed, -1)
        else:
            self._backend.assign_integers(generator.state, _first_state(seed, -1))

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


class _DeferredGenerator(keras.random.SeedGenerator):  # type: ignore[misc]
    """Keras's global generator. Few scripts use it, so until its first draw a slice's seed is only noted."""

    is_used = False
    """From then on a graph may draw from it without running any Python."""
    due: list[int] | None = None

    def next(self, ordered: bool = True) -> Any:
        self.is_used = True
        self.take_seed()
        return super().next(ordered)

    def take_seed(self) -> None:
        """Assigns the state that is due, if any."""
        due, self.due = self.due, None
        if due:
            backends.current().assign_integers(self.state, due)


def _first_state(seed: int, stream: int) -> list[int]:
    return [derive_seed("keras", seed, stream) % 2**30, 0]


def _global_generator() -> Any:
    """A script may have made one before, and `set_random_seed` discards it at any time."""
    if (generator := get_global_attribute(GLOBAL_SEED_GENERATOR)) is None:
        set_global_attribute(GLOBAL_SEED_GENERATOR, generator := _DeferredGenerator())
    return generator


def _global_state() -> Variable:
    if isinstance(generator := _global_generator(), _DeferredGenerator):
        generator.take_seed()
    return generator.state
