"""A lock for many readers or one writer, which Python's library lacks."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Depth(threading.local):
    """How many reads a thread is inside."""

    value = 0


class ReadWriteLock:
    """A thread's reads may nest. New readers wait behind a writer, so it gets its turn. Only one thread may write."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._depth = _Depth()
        self._readers = 0
        self._has_writer = False

    @property
    def is_reading(self) -> bool:
        """Whether this thread is."""
        return self._depth.value > 0

    def begin_read(self) -> None:
        """Waits while there is a writer."""
        if not self.is_reading:
            with self._changed:
                self._changed.wait_for(lambda: not self._has_writer)
                self._readers += 1
        self._depth.value += 1

    def end_read(self) -> None:
        """Once for each `begin_read`."""
        if not self.is_reading:
            return
        self._depth.value -= 1
        if not self.is_reading:
            with self._changed:
                self._readers -= 1
                self._changed.notify_all()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Waits for the reads that are under way."""
        with self._changed:
            self._has_writer = True
            try:
                self._changed.wait_for(lambda: not self._readers)
                yield
            finally:
                self._has_writer = False
                self._changed.notify_all()
