"""What a worker tells the coordinator of an error that came from some examples."""

from typing import Literal

from msgspec import Struct

from paceline.protocol.ledger import Span

Evidence = Literal["example", "batch"]
"""That an error depends on the data: the examples beside this one have loaded, or an earlier batch has passed."""
POISON = "Poison example:"
"""Begins the text that ends a job for one. The launcher restarts no worker that prints it."""


class SliceFailure(Struct):
    """An error of the script's that came from some examples."""

    examples: str
    """In words."""
    step: int
    call: int
    place: str
    """The ready batch or the file, in any epoch of that `batches` call. Empty for a data set with indices."""
    keys: list[int] = []
    """A hash of each example's index or row. Empty for all of the place."""
    span: Span | None = None
    offset: int = 0
    """These two are as in the Assignment. There is no span if the call had yet to begin."""
    evidence: Evidence | None = None
    error: str = ""
    site: str = ""
    """The exception's class, and where it was raised."""
    checkpoint: str | None = None
    """Of the last good step. None if it has not been saved, and empty if it cannot be."""
