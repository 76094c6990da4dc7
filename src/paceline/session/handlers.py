"""Puts off the script's own signal handlers until a call of the session has returned, when they can save or exit."""

import _signal  # type: ignore[import-not-found]
import inspect
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from paceline.termination import ENDINGS, Termination

_FROM_SCHEDULERS = (*ENDINGS, signal.SIGUSR1, signal.SIGUSR2)


@contextmanager
def handlers_put_off(own: dict[int, Any], seconds: float, call: AbstractContextManager[None]) -> Iterator[None]:
    """Around `call`, for at most `seconds`, since it may be waiting for a worker that hangs. Repeats count once."""
    timers: dict[int, threading.Timer] = {}
    overdue: set[int] = set()

    def remind(number: int) -> None:
        overdue.add(number)
        signal.pthread_kill(threading.main_thread().ident or 0, number)

    def put_off(number: int, frame: object) -> None:
        if number in overdue:
            timers.pop(number, None)
            own[number](number, frame)
        elif number not in timers:
            timers[number] = timer = threading.Timer(seconds, remind, [number])
            timer.daemon = True
            timer.start()

    for number in own:
        signal.signal(number, put_off)
    try:
        with call:
            yield
    finally:
        for timer in list(timers.values()):
            timer.cancel()
        for number, handler in own.items():
            if signal.getsignal(number) is put_off:  # A hook may have set another.
                signal.signal(number, handler)
        for number in list(timers):
            own[number](number, inspect.currentframe())


def scripts_handlers() -> dict[int, Any]:
    """By signal, those that the script has set and that could interrupt this thread."""
    # This runs twice a step, and `signal.getsignal` spends three Python calls to wrap the same value in an enum.
    return {
        number: handler
        for number in _FROM_SCHEDULERS
        if callable(handler := _signal.getsignal(number))
        and not isinstance(getattr(handler, "__self__", None), Termination)
        and getattr(handler, "__module__", None) != __name__  # An outer call has put it off already.
        and threading.current_thread() is threading.main_thread()
    }
