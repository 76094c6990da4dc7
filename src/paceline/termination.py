"""Catches the signals that end a job, so that a process can save before it exits."""

import os
import signal
import threading
from collections.abc import Callable

ENDINGS = (signal.SIGTERM, signal.SIGHUP)


class Termination:
    """Records the first SIGTERM or SIGHUP in `received`, and calls `on_first`, instead of dying of it.

    It leaves alone a signal that the program handles or ignores, as under nohup.
    """

    def __init__(self, on_first: Callable[[], None] = lambda: None) -> None:
        self.received: signal.Signals | None = None
        self._on_first = on_first
        self._pid = os.getpid()

    def install(self) -> None:
        """Handles each signal that has its default action. Outside the main thread it does nothing."""
        self._replace(signal.SIG_DFL, self._on_signal)

    def remove(self) -> None:
        """Gives the signals that it handles their default action back."""
        self._replace(self._on_signal, signal.SIG_DFL)

    def _replace(self, old: object, new: Callable[[int, object], None] | signal.Handlers) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in ENDINGS:
                if signal.getsignal(number) == old:
                    signal.signal(number, new)

    def _on_signal(self, number: int, _: object) -> None:
        if os.getpid() != self._pid:  # A forked child has nothing to save.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if self.received is None:
            self.received = signal.Signals(number)
            self._on_first()
