"""Stops one thread before it draws from the global generator of Python, NumPy or PyTorch.

The script shares those, so a draw cannot be undone afterwards: the script may have drawn meanwhile.
"""

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch.overrides import TorchFunctionMode

_RANDOM_FUNCTIONS = frozenset(
    name + suffix
    for name in (
        *("rand", "randn", "randint", "randperm", "random", "uniform", "normal", "log_normal", "bernoulli"),
        *("binomial", "multinomial", "poisson", "cauchy", "exponential", "geometric", "gumbel_softmax"),
        *("dropout", "dropout1d", "dropout2d", "dropout3d", "_standard_gamma", "_sample_dirichlet"),
    )
    for suffix in ("", "_", "_like")
)
_PYTHON_GENERATOR: Any = getattr(random.random, "__self__", random)
_SECONDS_FOR_AN_EVENT = 0.15e-6
_MAX_REFUSALS = 100
"""After so many, draws are let through, since a dataset that catches everything and retries would hang."""


class GlobalDraw(BaseException):
    """The thread tried to draw from a global generator. Not an Exception, which the dataset might catch."""


class _ThisThread(threading.local):
    """How many draws this thread has been refused."""

    refusals: int | None = None
    """None outside `no_draws`."""


_thread = _ThisThread()


@contextmanager
def no_draws() -> Iterator[Callable[[], float]]:
    """Raises `GlobalDraw` in place of a draw by this thread. NumPy's are seen only after `watch_numpy`.

    It looks at each Python call, and gives a function that estimates how many seconds that has taken.
    """
    events = 0

    def watch_python(frame: Any, event: str, function: Any) -> None:
        nonlocal events
        events += 1
        if event == "c_call" and getattr(function, "__self__", None) is _PYTHON_GENERATOR:
            _refuse()

    profiler = sys.getprofile()
    _thread.refusals = 0
    try:
        with _WatchTorch():
            sys.setprofile(watch_python)
            yield lambda: events * _SECONDS_FOR_AN_EVENT
        if _thread.refusals:  # The dataset caught it, and gave something else.
            raise GlobalDraw
    finally:
        sys.setprofile(profiler)
        _thread.refusals = None


def watch_numpy() -> None:
    """Replaces NumPy's global generator with a watched one in the same state. Call it on the script's thread."""
    numpy_random: Any = np.random  # Its stubs lack two of these documented functions.
    if type(numpy_random.get_bit_generator()) is np.random.MT19937:
        state = numpy_random.get_state()
        numpy_random.set_bit_generator(MT19937(0))
        numpy_random.set_state(state)


def _refuse() -> None:
    if _thread.refusals is not None:
        _thread.refusals += 1
        if _thread.refusals <= _MAX_REFUSALS:
            raise GlobalDraw


class _WatchTorch(TorchFunctionMode):
    """Refuses PyTorch's random functions, unless they are given a generator of their own."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _RANDOM_FUNCTIONS and kwargs.get("generator") is None:
            _refuse()
        return func(*args, **kwargs)


class _WatchedLock:
    """Refuses NumPy's draws, which a profile function cannot see: NumPy takes this lock before each one."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self.release = lock.release

    def acquire(self, *arguments: Any, **options: Any) -> Any:
        _refuse()
        return self._lock.acquire(*arguments, **options)

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self.release()


class MT19937(np.random.MT19937):
    """NumPy's generator with a watched lock. It keeps the name, since a state loads only into a class of that name."""

    @property
    def lock(self) -> Any:  # type: ignore[override]
        """The lock that NumPy takes before each draw."""
        return _WatchedLock(super().lock)
