"""The list of what becomes of each block: a function runs it, or a reason says why none can."""

from collections.abc import Callable
from dataclasses import dataclass

from manual.pages import find


@dataclass(frozen=True)
class Entry:
    page: str
    fragment: str
    """Text that only this block of the page has."""
    function: Callable | None = None
    slow: bool = False
    reason: str = ""

    @property
    def block(self):
        return find(self.page, self.fragment)


ENTRIES: list[Entry] = []


def runs(page, fragment, *, slow=False):
    """For a function that takes fixtures by name, such as `python` or `shell`. `slow` if it starts a job."""

    def register(function):
        ENTRIES.append(Entry(page, fragment, function, slow))
        return function

    return register


def cannot_run(page, fragment, reason):
    ENTRIES.append(Entry(page, fragment, reason=reason))
