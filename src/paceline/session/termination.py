"""Puts SIGTERM off until the next boundary between steps, where the worker can save and leave."""

import os
import signal
import threading


class Termination:
    """Leaves a handler of the script's own alone. Only the main thread can have one."""

    def __init__(self) -> None:
        self.requested = False
        self._pid = os.getpid()

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_signal)

    def remove(self) -> None:
        if (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGTERM) == self._on_signal
        ):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _on_signal(self, *_: object) -> None:
        if os.getpid() != self._pid:  # A forked child has nothing to save.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        self.requested = True
