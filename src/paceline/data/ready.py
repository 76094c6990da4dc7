"""The source for iterables of ready batches, which can be read only in sequence."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import torch

from paceline.data.bags import Bag, cut_bags
from paceline.data.base import Exhausted, Slice, Source
from paceline.data.batch import copied, digest, from_tensorflow, sampled_digest, to_tensors, unpack
from paceline.data.culprits import mark
from paceline.data.examples import Examples
from paceline.data.files import without_folder
from paceline.data.layout import Cutter, size_of
from paceline.data.nesting import map_leaves
from paceline.data.randomness import derive_seed
from paceline.data.reading import END, Reading
from paceline.data.slicing import Carried, filled_parts, rows_of
from paceline.data.streams import Stream
from paceline.errors import DataError, PacelineWarning
from paceline.protocol.journal import Marks
from paceline.protocol.ledger import Span
from paceline.protocol.step import BatchSample

_KEPT = 4
"""How many batches, and how many epochs' hashes and counts, are remembered."""

_WHOLE = "it goes whole to one worker, and the others have no work"


@dataclass
class _Kept:
    """A batch that has been read."""

    batch: Any
    size: int
    obstacle: str | None
    """What keeps it from being cut."""
    whole: dict[str, str]
    """What the cutter remembered after it."""
    bags: tuple[Bag, ...]
    digest: int | None = None


@dataclass
class _EpochReader:
    """One reading of the iterable."""

    reading: Reading
    cutter: Cutter
    """It sees each batch from the epoch's first, as every worker's does, so all decide alike."""
    is_loaded_from: bool = False


def _remember(recent: dict[Any, Any], key: Any, value: Any) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > _KEPT:
        del recent[next(iter(recent))]


def _size(batch: Any) -> int:
    is_pair = isinstance(batch, (tuple, list)) and len(batch) == 2
    return size_of(*unpack(batch)) if is_pair else size_of(batch)


class ReadySource(Source):
    """Data that comes in batches. Every worker reads each, under the same random state, and takes its own rows."""

    def __init__(self, stream: Stream, seed: int, float_dtype: torch.dtype, training: bool, advice: str = "") -> None:
        self.length = None
        self.batch_size = 1
        self.advice = advice
        self._stream = stream
        self._training = training
        self._given: tuple[int, bytes] | None = None
        self._seed = seed
        self._float_dtype = float_dtype
        self._reader: _EpochReader | None = None
        self._batches: dict[tuple[int, int], _Kept] = {}
        self._loaded = (0, 0)
        self._cutter = Cutter(_WHOLE)
        self._hashes: dict[int, str] = {}
        self._counts: dict[int, int] = {}

    def fingerprint(self, epoch: int) -> str:
        if epoch not in self._hashes:
            self._read(epoch, 0)
        return self._hashes[epoch]

    def marks(self) -> Marks:
        if self._stream.is_stateful:  # It keeps one place for all its readings.
            self._close_reader(undo=True)
        if self._reader is None:  # Training will want this reading too.
            self._read(0, 0)
            first = self._batches[0, 0].batch
        else:
            look = self._begin(0)
            try:
                with look.random.active():
                    first = copied(look.next())
            finally:
                look.close(undo=True)
        return {"first batch": digest(map_leaves(without_folder, first))}

    def bookmark(self) -> bytes:
        epoch, position = self._loaded
        reading = self._reader.reading if self._reader else None
        found = reading.bookmark(position) if reading and reading.epoch == epoch else b""
        return found and msgspec.msgpack.encode((found, self._batches[self._loaded].whole))

    def take_bookmark(self, span: Span, bookmark: bytes) -> None:
        self._given = (span.epoch, bookmark)

    def load(
        self, span: Span, part: int, parts: int, upcoming: Sequence[Span] = (), carried: Carried | None = None
    ) -> Slice | None:
        if span.stop != span.start + 1:
            raise ValueError(f"{span} must be exactly one ready batch.")
        if (span.epoch, span.start) not in self._batches:
            self._read(span.epoch, span.start)
        self._loaded = (span.epoch, span.start)
        if self._reader and self._reader.reading.epoch == span.epoch:
            self._reader.is_loaded_from = True
        kept = self._batches[self._loaded]
        batch, size = kept.batch, kept.size
        if kept.obstacle and min(size, parts) > 1:
            self._cutter.warn(kept.obstacle)
            parts, carried = 1, None
        start, stop = rows_of(size, part, parts, carried)
        if start == stop:
            return None
        is_cut = stop - start < size
        if is_cut:
            batch = cut_bags(to_tensors(batch, self._float_dtype) if kept.bags else batch, kept.bags, start, stop, size)
        own = copied(batch)  # The loop may edit its slice in place, and the batch may be assigned again.
        return Slice(to_tensors(own, self._float_dtype), stop - start, filled_parts(size, parts), is_cut=is_cut)

    def examples(self, span: Span, numbers: Sequence[int], parts: int, carried: Carried | None = None) -> Examples:
        kept, rows = self._batches.get((span.epoch, span.start)), None
        if not numbers or (kept and kept.obstacle and numbers[0] > 0):
            rows = range(0)
        elif kept and not kept.obstacle:
            first, last = (rows_of(kept.size, part, parts, carried) for part in (numbers[0], numbers[-1]))
            rows = range(first[0], last[1]) if last[1] - first[0] < kept.size else None
        return Examples(span.epoch, batch=span.start, rows=rows)

    def samples(self, with_skipped: bool) -> list[BatchSample]:
        samples = []
        for place, kept in self._batches.items():
            if with_skipped or place == self._loaded:
                kept.digest = sampled_digest(kept.batch) if kept.digest is None else kept.digest
                samples.append(BatchSample(*place, kept.digest))
        return samples

    def close(self) -> None:
        self._batches.clear()
        self._close_reader()

    def _begin(self, epoch: int) -> Reading:
        return Reading(self._stream, epoch, derive_seed("ready", self._seed, epoch), self._training)

    def _close_reader(self, undo: bool = False) -> None:
        """Only training moves a dataset on that keeps its place from one pass to the next."""
        ended, self._reader = self._reader, None
        if ended is not None:
            ended.reading.close(undo or not (self._training and (ended.is_loaded_from or ended.reading.has_ended)))

    def _read(self, epoch: int, position: int) -> None:
        """Reads on to `position`, or starts again if that lies behind."""
        if position >= self._counts.get(epoch, position + 1):
            raise Exhausted(self._counts[epoch])
        reader = self._reader
        is_in_epoch = reader is not None and reader.reading.epoch == epoch
        given = self._given[1] if self._given and self._given[0] == epoch else None
        is_a_look = reader is not None and given is not None and not reader.is_loaded_from
        if reader is None or not is_in_epoch or is_a_look or reader.reading.position > position:
            self._close_reader(undo=is_in_epoch)
            reader = self._reader = _EpochReader(self._begin(epoch), Cutter(""))
            if given:
                bookmark, whole = msgspec.msgpack.decode(given)
                reader.cutter.whole = whole if reader.reading.jump(bookmark, position) else {}
        try:
            with reader.reading.random.active():
                self._advance(reader.reading, reader.cutter, position)
        except Exhausted:
            self._close_reader()
            raise
        except BaseException:
            self._close_reader(undo=True)  # a generator that has raised would look like the end of the epoch
            raise

    def _advance(self, reading: Reading, cutter: Cutter, position: int) -> None:
        while (at := reading.position) <= position:
            try:
                batch = reading.next()
            except Exception as error:
                mark(error, "batch", at, is_singled_out=at > 0)
                raise
            if batch is END:
                if at == 0:
                    raise DataError(
                        f"The data gave no batches in epoch {reading.epoch}. It must give at least one each "
                        "time it is iterated: check that it is not empty, and that it starts afresh."
                    )
                _remember(self._counts, reading.epoch, at)
                raise Exhausted(at)
            if at == 0:
                self._note_first(reading.epoch, digest(batch))
            is_kept = position - at < _KEPT
            batch = copied(batch) if is_kept else map_leaves(from_tensorflow, batch)  # It may refill one buffer.
            size = _size(batch)
            obstacle = cutter.obstacle(batch, size)
            if is_kept:
                kept = _Kept(batch, size, obstacle, cutter.whole.copy(), cutter.bags)
                _remember(self._batches, (reading.epoch, at), kept)

    def _note_first(self, epoch: int, hashed: str) -> None:
        if self._hashes.get(epoch, hashed) != hashed:
            warnings.warn(
                f"Epoch {epoch} of the data had to be read again and began with another batch, so some "
                "examples may be seen twice and others not at all. Shuffle with the global generators of "
                "random, NumPy or PyTorch, which Paceline seeds; in tf.data, give shuffle() a seed and "
                "reshuffle_each_iteration=False.",
                PacelineWarning,
                stacklevel=2,
            )
        _remember(self._hashes, epoch, hashed)
