"""What every source of batches offers: any slice of any span, at any time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from paceline.data.slicing import Carried
from paceline.protocol.journal import Marks
from paceline.protocol.ledger import Span
from paceline.protocol.step import BatchSample


@dataclass
class Slice:
    """One worker's rows of a batch."""

    batch: Any
    size: int
    """The examples in this slice."""
    parts: int
    """How many slices of the batch are not empty."""
    is_random: bool = False
    """Loading draws random numbers, so an example comes out differently in another slice."""
    is_cut: bool = False
    """It was cut from a collated batch, on trust that the first axis is the examples'."""


class Exhausted(Exception):
    """A ready batch was asked for beyond the end of an epoch, which has just `count` batches."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.count = count


class Source(ABC):
    """The user's data behind one interface. `open_source` makes it, and training and inference load from it."""

    length: int | None
    """Examples per epoch, after `drop_last`; None for ready batches."""
    batch_size: int
    """Positions behind one update; 1 for ready batches, where a position is a batch."""
    lookahead: int = 0
    """How many upcoming spans it can prefetch."""

    @abstractmethod
    def fingerprint(self, epoch: int) -> str:
        """A text that differs between workers whose data differs."""

    def marks(self) -> Marks:
        """What a later launch, on any host and in any order, knows this data by. Each call reads it anew."""
        return {}

    def samples(self, with_skipped: bool) -> list[BatchSample]:
        """Of the batch last loaded, if every worker reads each for itself; `with_skipped`, of some before it too."""
        return []

    def digest(self) -> str:
        """Like a fingerprint, but of all the data if that is in memory."""
        return self.fingerprint(0)

    @abstractmethod
    def load(
        self, span: Span, part: int, parts: int, upcoming: Sequence[Span] = (), carried: Carried | None = None
    ) -> Slice | None:
        """Slice `part` of `parts` of a span, or None if it is empty.

        `upcoming` lists the spans that will probably follow, to prefetch. `carried` says which of their slices.
        """

    @abstractmethod
    def close(self) -> None:
        """Joins threads and ends loader processes. It may be called twice."""


class FileSource(Source):
    """A source whose positions are files, `length` of them. One worker reads each, from any example on."""

    @abstractmethod
    def read(self, file: Span, offset: int, size: int) -> tuple[Slice | None, bool]:
        """Up to `size` examples from `offset` on, or None if there are none; and whether they are the file's last."""

    def load(
        self, span: Span, part: int, parts: int, upcoming: Sequence[Span] = (), carried: Carried | None = None
    ) -> Slice | None:
        raise TypeError("Files are read with `read`.")
