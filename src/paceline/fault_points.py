"""Named points at which a test can kill, freeze or delay a worker. Without a listener they do nothing.

They are "before X" and "after X" around each request X of a session, and "write" between a checkpoint's files
and its publication.
"""

from collections.abc import Callable

listeners: list[Callable[[str], None]] = []


def reach(point: str) -> None:
    """Calls each listener with the point's name, on the calling thread."""
    for listener in listeners:
        listener(point)
