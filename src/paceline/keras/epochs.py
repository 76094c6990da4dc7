"""One epoch of a Keras call's data, as the source that a Session's `batches`, `evaluate` or `predict` reads."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from paceline.data.base import Exhausted, FileSource, Slice, Source
from paceline.data.examples import Examples
from paceline.data.slicing import Carried
from paceline.errors import DataError
from paceline.protocol.journal import Marks
from paceline.protocol.ledger import Span
from paceline.protocol.step import BatchSample


@dataclass(frozen=True)
class DataPass:
    """What an epoch needs of its `Reader`: the number of the pass, and the methods of these names."""

    number: int
    prepared: Callable[[Any], Any]
    marks: Callable[[], Marks]


class Epoch(Source):
    """A stretch of one pass over the data. Its batches are 1-tuples, which a Session hands on unopened."""

    def __init__(self, over: DataPass, source: Source, offset: int, length: int | None, limit: int | None) -> None:
        self._pass = over
        self._source = source
        self._number = over.number
        self._offset = offset
        self._limit = limit
        self.length = length
        self.batch_size = source.batch_size
        self.lookahead = source.lookahead

    def fingerprint(self, epoch: int) -> str:
        return self._source.fingerprint(self._number)

    def marks(self) -> Marks:
        return self._pass.marks()

    def samples(self, with_skipped: bool) -> list[BatchSample]:
        return self._source.samples(with_skipped)

    def load(
        self, span: Span, part: int, parts: int, upcoming: Sequence[Span] = (), carried: Carried | None = None
    ) -> Slice | None:
        if self._limit and span.start >= self._limit:
            raise Exhausted(self._limit)
        try:
            loaded = self._source.load(self._moved(span), part, parts, list(map(self._moved, upcoming)), carried)
        except Exhausted as end:
            raise Exhausted(end.count - self._offset) from None
        return loaded and Slice((self._pass.prepared(loaded.batch),), loaded.size, loaded.parts, loaded.is_random)

    def examples(self, span: Span, numbers: Sequence[int], parts: int, carried: Carried | None = None) -> Examples:
        return self._source.examples(self._moved(span), numbers, parts, carried)

    def close(self) -> None:
        """The reader outlasts its epochs."""

    def first(self) -> Any:
        """The first batch, as a sample to build the model's loss and metrics with."""
        return next(iter(self))

    def __iter__(self) -> Iterator[Any]:
        """Every batch, whole."""
        start = 0
        size = self.batch_size
        while self.length is None or start < self.length:
            try:
                loaded = self.load(self._span(start), 0, 1, self._upcoming(start))
            except Exhausted:
                return
            if loaded:
                yield loaded.batch[0]
            start += size

    def _span(self, start: int) -> Span:
        stop = start + self.batch_size
        return Span(0, start, stop if self.length is None else min(stop, self.length))

    def _upcoming(self, start: int) -> list[Span]:
        starts = range(start + self.batch_size, self.length or 0, self.batch_size)
        return [self._span(later) for later in starts[: self.lookahead]]

    def _moved(self, span: Span) -> Span:
        return Span(self._number, span.start + self._offset, span.stop + self._offset)


class FileEpoch(FileSource):
    """One pass over `Shards`, with batches as an `Epoch` has them."""

    def __init__(self, over: DataPass, source: FileSource) -> None:
        self._pass = over
        self._source = source
        self._number = over.number
        self.length = source.length
        self.batch_size = source.batch_size

    def fingerprint(self, epoch: int) -> str:
        return self._source.fingerprint(self._number)

    def marks(self) -> Marks:
        return self._pass.marks()

    def read(self, file: Span, offset: int, size: int) -> tuple[Slice | None, bool]:
        loaded, ended = self._source.read(Span(self._number, file.start, file.stop), offset, size)
        return loaded and replace(loaded, batch=(self._pass.prepared(loaded.batch),), is_cut=False), ended

    def records(self, file: Span, rows: range | None, count: int | None = None) -> Examples:
        return self._source.records(Span(self._number, file.start, file.stop), rows, count)

    def close(self) -> None:
        """The reader outlasts its epochs."""

    def first(self) -> Any:
        """The first batch, as a sample to build the model's loss and metrics with."""
        for batch in self:
            return batch
        raise DataError("Every file of the Shards is empty. Check the files, and that `read` yields their examples.")

    def __iter__(self) -> Iterator[Any]:
        """Every batch of every file."""
        for number in range(self.length or 0):
            offset, ended = 0, False
            while not ended:
                loaded, ended = self.read(Span(0, number, number + 1), offset, self.batch_size)
                if loaded:
                    offset += loaded.size
                    yield loaded.batch[0]
