"""Lets one call at a time into a session. A second, from a thread or a signal handler, would meet half a step."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any

from paceline.errors import UsageError
from paceline.session.handlers import handlers_put_off, scripts_handlers

_CALL_SECONDS, _SAVE_SECONDS = 2.0, 60.0


class Gate:
    """A lock that refuses in place of waiting. `on_entry` runs at the start of each call, `on_loop` of each loop."""

    def __init__(self, on_entry: Callable[[], None], on_loop: Callable[[Generator[Any, None, None]], None]) -> None:
        self._on_entry = on_entry
        self._on_loop = on_loop
        self._lock = threading.RLock()
        self._opener = threading.current_thread()
        self._is_busy = False
        """Paceline's own code is running, as opposed to the script or one of its hooks."""
        self._readers: list[threading.Thread] = []
        """The threads that are in a loop over the session's batches or predictions."""
        self.caller: threading.Thread | None = None
        """Of the latest call since the session opened."""

    @property
    def thread(self) -> threading.Thread:
        """The script's: the one that has used the session last."""
        return self.caller or self._opener

    @property
    def is_free(self) -> bool:
        """Whether a call from here would neither be refused nor get in the way of the script's next one."""
        return not self._is_busy and self.thread is threading.current_thread()

    @property
    def is_inside(self) -> bool:
        """Whether this thread is in a call already, as when that runs the model or the loss."""
        return self._is_busy and self.caller is threading.current_thread()

    def forget_caller(self) -> None:
        """Opening the session does not count as a use of it."""
        self.caller = None

    def entered(
        self, *, beside_a_loop: bool = False, saves: bool = False, first: Callable[[], None] | None = None
    ) -> AbstractContextManager[None]:
        """Only with `beside_a_loop` may it be called while another thread is in the body of a loop.

        `first` runs once it is inside.
        """
        alone, handlers = self._alone(beside_a_loop, first), scripts_handlers()
        return handlers_put_off(handlers, _SAVE_SECONDS if saves else _CALL_SECONDS, alone) if handlers else alone

    @contextmanager
    def _alone(self, beside_a_loop: bool, first: Callable[[], None] | None) -> Iterator[None]:
        thread = threading.current_thread()
        if not self._lock.acquire(blocking=False):
            raise _refusal("another thread is in a call of it")
        try:
            if self._is_busy:
                raise _refusal("it is in the middle of another call, such as the one that runs the model and the loss")
            if not beside_a_loop and self.caller is not thread and any(map(is_other, self._readers)):
                raise _refusal("another thread is in a loop over it")
            try:
                self._is_busy, self.caller = True, thread
                self._on_entry()
                if first:
                    first()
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

    def each(self, items: Generator[Any, None, None], *, of_data: bool = True) -> Iterator[Any]:
        """Makes a call of each turn of a loop."""
        self._on_loop(items)
        if of_data:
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
            if of_data:
                self._readers.remove(reader)


def is_other(thread: threading.Thread) -> bool:
    """Whether it is not the calling thread, and still runs."""
    return thread is not threading.current_thread() and thread.is_alive()


def _refusal(why: str) -> UsageError:
    return UsageError(
        f"The Session cannot take this call: {why}. From there, a signal handler or another thread, call only "
        "request_stop() and request_save(), which take effect at the next step."
    )
