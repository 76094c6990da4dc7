"""What every source of batches offers: any slice of any span, at any time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from paceline.data.examples import Examples
from paceline.data.slicing import Carried, filled_parts
from paceline.protocol.journal import Marks
from paceline.protocol.ledger import Span
from paceline.protocol.step import BatchSample

READY = "ready batches"
"""The `extent` of data that can be read only in sequence."""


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
    among: range | None = None
    """The records of its file that a shuffle buffer has picked it from."""


class Exhausted(Exception):
    """A span was asked for beyond the end of an epoch, which has just `count` positions."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.count = count


class Source(ABC):
    """The user's data behind one interface. `open_source` makes it, and training and inference load from it."""

    length: int | None
    """Examples per epoch, after `drop_last`; None where only reading an epoch, or drawing its order, tells."""
    batch_size: int
    """Positions behind one update; 1 where a position is a batch."""
    lookahead: int = 0
    """How many upcoming spans it can prefetch."""
    by_shards: "Callable[[], Source] | None" = None
    """Opens the same data so that each of its shards is read by one worker, if it has any."""
    advice = ""
    """What to do if workers find that they read different data."""

    @property
    def extent(self) -> str:
        """What its positions are, in words. The journal holds them, and a call that resumes must have the same."""
        return READY if self.length is None else f"{self.length} examples"

    def length_of(self, epoch: int) -> int | None:
        """The positions of an epoch that it has loaded from, if it knows."""
        return self.length

    @abstractmethod
    def fingerprint(self, epoch: int) -> str:
        """A text that differs between workers whose data differs."""

    def marks(self) -> Marks:
        """What a later launch, on any host and in any order, knows this data by. Each call reads it anew."""
        return {}

    def samples(self, with_skipped: bool) -> list[BatchSample]:
        """Of the batch last loaded, if every worker reads each for itself; `with_skipped`, of some before it too."""
        return []

    def bookmark(self) -> bytes:
        """After a load or read: what another worker, or a later launch, needs to go on in this epoch or file."""
        return b""

    def take_bookmark(self, span: Span, bookmark: bytes) -> None:  # noqa: B027
        """Before `span` is loaded or read: the ledger's latest for its epoch or file."""

    def filled_parts(self, span: Span, parts: int) -> int:
        """How many of a span's `parts` slices are not empty."""
        if self.length is not None:
            return filled_parts(span.stop - span.start, parts)
        first = self.load(span, 0, parts)
        return first.parts if first else 0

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
    def examples(self, span: Span, numbers: Sequence[int], parts: int, carried: Carried | None = None) -> Examples:
        """Names what `load` gives for the slices with these `numbers`. It reads no data."""

    @abstractmethod
    def close(self) -> None:
        """Joins threads and ends loader processes. It may be called twice."""


class FileSource(Source):
    """A source whose positions are files, `length` of them. One worker reads each, from any example on."""

    @property
    def extent(self) -> str:
        return f"{self.length} files"

    @abstractmethod
    def read(self, file: Span, offset: int, size: int) -> tuple[Slice | None, bool]:
        """Up to `size` examples from `offset` on, or None if there are none; and whether they are the file's last."""

    @abstractmethod
    def records(self, file: Span, rows: range | None, count: int | None = None) -> Examples:
        """Names these records of a file, or `count` among them. It reads no data."""

    def examples(self, span: Span, numbers: Sequence[int], parts: int, carried: Carried | None = None) -> Examples:
        return self.records(span, None)

    def load(
        self, span: Span, part: int, parts: int, upcoming: Sequence[Span] = (), carried: Carried | None = None
    ) -> Slice | None:
        raise TypeError("Files are read with `read`.")
