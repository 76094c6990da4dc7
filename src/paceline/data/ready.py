"""The source for iterables of ready batches, which can be read only from the start."""

import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.data.base import Exhausted, Slice, Source
from paceline.data.batch import cut, digest, from_tensorflow, sampled_digest, to_tensors, unpack
from paceline.data.files import without_folder
from paceline.data.layout import Cutter, size_of
from paceline.data.nesting import map_leaves
from paceline.data.randomness import PrivateRandom, derive_seed
from paceline.data.slicing import Carried, filled_parts, rows_of
from paceline.errors import DataError, PacelineWarning, UsageError
from paceline.protocol.journal import Marks
from paceline.protocol.ledger import Span
from paceline.protocol.step import BatchSample

_KEPT = 4
"""How many batches, and how many epochs' hashes and counts, are remembered."""

_END = object()
_WHOLE = "it goes whole to one worker, and the others have no work"


@dataclass
class _Kept:
    """A batch that has been read."""

    batch: Any
    size: int
    obstacle: str | None
    """What keeps it from being cut."""
    digest: int | None = None


@dataclass
class _EpochReader:
    """One reading of the iterable."""

    epoch: int
    batches: Generator[Any, None, None]
    random: PrivateRandom
    cutter: Cutter
    """It sees each batch from the epoch's first, as every worker's does, so all decide alike."""
    position: int = 0


def _remember(recent: dict[Any, Any], key: Any, value: Any) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > _KEPT:
        del recent[next(iter(recent))]


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.clone()
    return leaf.copy() if isinstance(leaf, (np.ndarray, list)) else from_tensorflow(leaf)


def _size(batch: Any) -> int:
    is_pair = isinstance(batch, (tuple, list)) and len(batch) == 2
    return size_of(*unpack(batch)) if is_pair else size_of(batch)


class ReadySource(Source):
    """Data that comes in batches. Every worker reads each, under the same random state, and takes its own rows."""

    def __init__(self, start: Callable[[], Iterable[Any]], seed: int, float_dtype: torch.dtype) -> None:
        self.length = None
        self.batch_size = 1
        self._start = start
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
        if self._reader is None:  # Training will want this reading too.
            self._read(0, 0)
            first = self._batches[0, 0].batch
        else:
            with PrivateRandom(derive_seed("ready", self._seed, 0)).active(), closing(self._iterate()) as batches:
                first = map_leaves(_copy, next(batches, None))
        return {"first batch": digest(map_leaves(without_folder, first))}

    def load(
        self, span: Span, part: int, parts: int, upcoming: Sequence[Span] = (), carried: Carried | None = None
    ) -> Slice | None:
        if span.stop != span.start + 1:
            raise ValueError(f"{span} must be exactly one ready batch.")
        if (span.epoch, span.start) not in self._batches:
            self._read(span.epoch, span.start)
        self._loaded = (span.epoch, span.start)
        kept = self._batches[self._loaded]
        batch, size = kept.batch, kept.size
        if kept.obstacle and filled_parts(size, parts) > 1:
            self._cutter.warn(kept.obstacle)
            parts, carried = 1, None
        start, stop = rows_of(size, part, parts, carried)
        if start == stop:
            return None
        is_cut = stop - start < size
        # The loop may edit its slice in place, and the batch may be assigned again.
        own = map_leaves(_copy, cut(batch, start, stop, size) if is_cut else batch)
        return Slice(to_tensors(own, self._float_dtype), stop - start, filled_parts(size, parts), is_cut=is_cut)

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

    def _iterate(self) -> Generator[Any, None, None]:
        batches = self._start()
        if not hasattr(batches, "__iter__") and not hasattr(batches, "__getitem__"):
            raise UsageError(
                f"The function given as data returned a {type(batches).__name__}. "
                "It must yield batches, or return an iterable of them."
            )
        yield from batches

    def _close_reader(self) -> None:
        ended, self._reader = self._reader, None
        if ended is not None:
            with ended.random.active():
                ended.batches.close()

    def _read(self, epoch: int, position: int) -> None:
        """Reads on to `position`, or starts again if that lies behind."""
        if position >= self._counts.get(epoch, position + 1):
            raise Exhausted(self._counts[epoch])
        if self._reader is None or self._reader.epoch != epoch or self._reader.position > position:
            self._close_reader()
            random = PrivateRandom(derive_seed("ready", self._seed, epoch))
            self._reader = _EpochReader(epoch, self._iterate(), random, Cutter(""))
        try:
            with self._reader.random.active():
                self._advance(self._reader, position)
        except BaseException:
            self._close_reader()  # a generator that has raised would look like the end of the epoch
            raise

    def _advance(self, reader: _EpochReader, position: int) -> None:
        while reader.position <= position:
            batch = next(reader.batches, _END)
            if batch is _END:
                if reader.position == 0:
                    raise DataError(
                        f"The data gave no batches in epoch {reader.epoch}. It must give at least one each "
                        "time it is iterated: check that it is not empty, and that it starts afresh."
                    )
                _remember(self._counts, reader.epoch, reader.position)
                raise Exhausted(reader.position)
            if reader.position == 0:
                self._note_first(reader.epoch, digest(batch))
            is_kept = position - reader.position < _KEPT
            batch = map_leaves(_copy if is_kept else from_tensorflow, batch)  # The iterable may refill one buffer.
            size = _size(batch)
            obstacle = reader.cutter.obstacle(batch, size)
            if is_kept:
                _remember(self._batches, (reader.epoch, reader.position), _Kept(batch, size, obstacle))
            reader.position += 1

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
