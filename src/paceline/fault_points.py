"""Named points at which a test can kill, freeze or delay a worker. Without a listener they do nothing.

They are "before X" and "after X" around each request X of a session and each vote or small sum X in a group, the
same around SavePieces, and "write" between a checkpoint's files and its publication.
Within a transfer of state they are "send piece", on the thread that sends, and "load piece". A worker of a cut
model reaches "write pieces" once it has begun to write its own.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

_UNHEARD = nullcontext()
listeners: list[Callable[[str], None]] = []


def reach(point: str) -> None:
    """Calls each listener with the point's name, on the calling thread."""
    for listener in listeners:
        listener(point)


def around(message: object) -> AbstractContextManager[None]:
    """The points before and after it, by the name of its class."""
    return _around(type(message).__name__) if listeners else _UNHEARD


@contextmanager
def _around(name: str) -> Iterator[None]:
    reach(f"before {name}")
    yield
    reach(f"after {name}")
