"""Gives data-loading code its own state of the global random generators, and restores theirs afterwards.

Datasets draw from the global generators of Python, NumPy and PyTorch, as dropout does. Loading runs on
states of its own, so that neither shifts the other.
"""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

LOADING = threading.RLock()
"""Held while the user's data code runs in this process. That code shares the global generators and,
often, an open file: a training set and its validation split, say."""


def derive_seed(*parts: int | str) -> int:
    """A 32-bit seed from a hash of `parts`. Unlike `seed + epoch`, it is unrelated for neighbouring arguments."""
    return xxhash.xxh32_intdigest(" ".join(map(str, parts)).encode())


def run_seeds(seed: int, torch_seed: int | None) -> tuple[int, ...]:
    """What a run's draws are derived from. It has a `torch_seed` only if the script gave no `seed`."""
    return (seed,) if torch_seed is None else (seed, torch_seed)


class Seedings:
    """Counts the calls of `seed_python_and_numpy`, by which another thread tells them from a draw of its own."""

    count = 0
    """It rises before and after each call, so it is odd during one."""


def seed_python_and_numpy(seed: int) -> None:
    """Seeds both global generators."""
    Seedings.count += 1
    # They are Mersenne Twisters, as PyTorch's is: one seed would make NumPy and PyTorch draw related numbers.
    random.seed(seed)
    np.random.seed(derive_seed("numpy", seed))
    Seedings.count += 1


def seed_globals(seed: int) -> None:
    """Seeds the global generators of Python, NumPy and PyTorch's CPU."""
    seed_python_and_numpy(seed)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would reseed the accelerators too


def python_and_numpy_state() -> tuple[Any, Any]:
    """For each global generator, a value that changes whenever it is drawn from."""
    numpy_state: Any = np.random.get_state()
    return random.getstate(), (numpy_state[1].tobytes(), numpy_state[2:])


def global_state() -> tuple[Any, ...]:
    """A value that changes whenever the global generator of Python, NumPy or PyTorch is drawn from."""
    return python_and_numpy_state(), torch.get_rng_state().numpy().tobytes()


def saved_globals() -> tuple[Any, ...]:
    """The states of the three global generators."""
    numpy_state: Any = np.random.get_state()
    # NumPy restores its key word by word, which is much faster from a list than from an array.
    numpy_state = (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:])
    return random.getstate(), numpy_state, torch.get_rng_state()


def restore_globals(states: tuple[Any, ...]) -> None:
    """Puts back what `saved_globals` gave."""
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


class PrivateRandom:
    """A state of the three global generators that starts from a seed and goes on from use to use."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: tuple[Any, ...] | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        """Puts this state into the global generators for the block, with `LOADING` held, and then restores them."""
        with LOADING:
            outer = saved_globals()
            try:
                if self._states is None:
                    seed_globals(self._seed)
                else:
                    restore_globals(self._states)
                yield
                self._states = saved_globals()
            finally:
                restore_globals(outer)
