"""Marks an error of loading with the example, record or ready batch that raised it.

The mark is a note, since only an error's text comes back from a DataLoader's process.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

Kind = Literal["example", "record", "batch"]
_NOTE = re.compile(r"^Raised while loading (example|record|batch) (.+?)(, and no other has loaded)?\.$", re.MULTILINE)


class Culprit(NamedTuple):
    """What a source was loading when an error came."""

    kind: str
    name: str
    """The `repr` of a data set's index, or the number of a record or a ready batch."""
    is_singled_out: bool
    """Another one has loaded without an error."""


def add_note(error: BaseException, note: str) -> None:
    """As `error.add_note`, which an immutable exception refuses."""
    if note not in getattr(error, "__notes__", ()):
        with suppress(AttributeError, TypeError):
            error.add_note(note)


def mark(error: Exception, kind: Kind, name: Any, is_singled_out: bool) -> None:
    """Where the error is caught first."""
    add_note(error, f"Raised while loading {kind} {name!r}{'' if is_singled_out else ', and no other has loaded'}.")


def mark_by_trying(error: Exception, keys: Iterable[Any], attempt: Callable[[int], Any]) -> None:
    """For an error of several examples together. `attempt` does the same to the n-th alone."""
    culprit, has_loaded = [], False
    for place, key in enumerate(keys):
        try:
            attempt(place)
            has_loaded = True
        except Exception as again:
            culprit += [key] * (type(again) is type(error))
        if culprit and has_loaded:
            mark(error, "example", culprit[0], is_singled_out=True)
            return


def take_culprit(error: BaseException) -> Culprit | None:
    """Of the error, or of the one that it wraps. The mark is removed, as the caller has a fuller note."""
    for each in filter(None, (error, error.__cause__)):
        notes = getattr(each, "__notes__", [])
        found = _NOTE.findall("\n".join([*(text for text in each.args if isinstance(text, str)), *notes]))
        if found:
            notes[:] = [note for note in notes if not _NOTE.match(note)]
            kind, name, is_like_others = found[-1]
            return Culprit(kind, name, not is_like_others)
    return None
