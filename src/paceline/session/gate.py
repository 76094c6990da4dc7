"""Lets one call at a time into a session. A second, from a thread or a signal handler, would meet half a step."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

from paceline.errors import UsageError


class Gate:
    def __init__(self, on_entry: Callable[[], None]) -> None:
        self._on_entry = on_entry
        self._lock, self._opener = threading.RLock(), threading.current_thread()
        self._is_busy = False
        """Paceline's own code is running, as opposed to the script or one of its hooks."""
        self._readers: list[threading.Thread] = []
        """The threads that are in a loop over the session's batches, epochs or predictions."""
        self.caller: threading.Thread | None = None
        """Of the latest call since the session opened."""

    @property
    def is_free(self) -> bool:
        """Whether a call from here would neither be refused nor get in the way of the script's next one."""
        return not self._is_busy and (self.caller or self._opener) is threading.current_thread()

    @contextmanager
    def entered(self, *, beside_a_loop: bool = False) -> Iterator[None]:
        """Only with `beside_a_loop` may it be called while another thread is in the body of a loop."""
        thread = threading.current_thread()
        if not self._lock.acquire(blocking=False):
            raise _refusal("another thread is in a call of it")
        try:
            if self._is_busy:
                raise _refusal("it is in the middle of another call, as it may be when a signal arrives")
            if not beside_a_loop and self.caller is not thread and any(map(is_other, self._readers)):
                raise _refusal("another thread is in a loop over it")
            try:
                self._is_busy, self.caller = True, thread
                self._on_entry()
                yield
            finally:
                self._is_busy = False
        finally:
            self._lock.release()

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Around the script's own code within a call, which may call the session in turn."""
        was_busy, self._is_busy = self._is_busy, False
        try:
            yield
        finally:
            self._is_busy = was_busy

    def each(self, items: Generator[Any, None, None]) -> Iterator[Any]:
        """Makes a call of each turn of a loop."""
        self._readers.append(reader := threading.current_thread())
        try:
            with closing(items):
                while True:
                    with self.entered(beside_a_loop=True):
                        turn = [next(items, self)]
                    if turn[0] is self:
                        return
                    yield turn.pop()  # No reference stays here, so the script can free a batch.
        finally:
            self._readers.remove(reader)


def is_other(thread: threading.Thread) -> bool:
    return thread is not threading.current_thread() and thread.is_alive()


def _refusal(why: str) -> UsageError:
    return UsageError(
        f"The Session cannot take this call: {why}. From a signal handler or another thread, call only "
        "request_stop() and request_save(), which take effect at the next step."
    )
