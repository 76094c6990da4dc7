"""Divides the data of one of Keras's calls into the epochs that Keras would."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

import keras
from paceline.data.base import Exhausted, Slice, Source
from paceline.data.nesting import map_leaves
from paceline.data.randomness import PrivateRandom, derive_seed
from paceline.data.slicing import Carried
from paceline.data.sources import PersistentLoaders, open_source
from paceline.errors import UsageError
from paceline.keras.arrays import as_arrays, from_backend, is_arrays
from paceline.protocol.ledger import Span
from paceline.protocol.step import BatchSample

_DEFAULT_BATCH_SIZE = 32


class Reader:
    """One call's data. With `steps`, an epoch goes on from where the last one stopped."""

    def __init__(
        self, x: Any, y: Any = None, sample_weight: Any = None, *, batch_size: int | None, steps: int | None,
        shuffle: bool = False, class_weight: Any = None, seed: int = 0, first_pass: int = 0,
        training: bool = False, is_shared: bool = True, persistent: PersistentLoaders | None = None,
    ) -> None:  # fmt: skip
        if steps is not None and (not isinstance(steps, int | np.integer) or steps < 1):
            raise UsageError(f"The number of steps is {steps!r}. Use an int, 1 or more, or None for all the data.")
        self._steps = steps
        self._seed = seed
        self._class_weight = _checked(class_weight)
        self._dataset = x if isinstance(x, keras.utils.PyDataset) else None
        self.number = first_pass
        """Counts the passes over the data, and seeds the order of each."""
        self._offset = 0
        self._in_epoch = False
        self._ready_batches: int | None = None
        options: dict[str, Any] = {"seed": seed, "training": training, "float_dtype": getattr(torch, _floatx())}
        if x is None:
            raise UsageError("x is None. Pass arrays, a tf.data.Dataset, a PyDataset or a DataLoader.")
        if is_arrays(x):
            arrays, length = as_arrays(x, y, sample_weight)
            if batch_size is None:
                batch_size = math.ceil(length / steps) if steps else _DEFAULT_BATCH_SIZE
            self._source = open_source(arrays, batch_size, shuffle=bool(shuffle), **options)
        elif y is not None or sample_weight is not None:
            raise UsageError(
                f"x is a {type(x).__name__}, so y and sample_weight must be left out. Have it give "
                "(inputs, targets) or (inputs, targets, sample_weight)."
            )
        else:
            self._source = open_source(
                self._batches(x, shuffle, is_shared), None, shuffle=None, persistent=persistent, **options
            )

    @property
    def steps(self) -> int | None:
        """The number of batches in an epoch, if that is known."""
        length = self._source.length
        return self._steps or (self._ready_batches if length is None else math.ceil(length / self._source.batch_size))

    def next_epoch(self) -> "Epoch":
        """Begins an epoch, and gives its part of the data."""
        if self._in_epoch:
            self._advance()
        self._in_epoch = True
        self._notify("on_epoch_begin")
        length = self._source.length
        wanted = self._steps and self._steps * self._source.batch_size
        if length is not None:
            if wanted and wanted - (length - self._offset) >= self._source.batch_size:
                warnings.warn("The input ran out of data, so this epoch has fewer steps.", stacklevel=4)
            length = min(length - self._offset, wanted or length)
        return Epoch(self, self._source, self._offset, length, wanted)

    def end_epoch(self) -> None:
        """Tells a PyDataset that the epoch has ended."""
        self._notify("on_epoch_end")

    def close(self) -> None:
        """Releases the data source."""
        self._source.close()

    def prepared(self, batch: Any) -> Any:
        """The batch as Keras's steps take it, with `class_weight` turned into sample weights."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        if self._class_weight is not None:
            if sample_weight is not None or not isinstance(y, Tensor):
                raise UsageError("class_weight needs one output and no sample_weight. Fold it into sample_weight.")
            classes = y if y.dim() == 1 else y.squeeze(-1) if y.shape[-1] == 1 else y.float().argmax(-1)
            classes = classes.round() if classes.is_floating_point() else classes
            sample_weight = torch.ones_like(classes, dtype=getattr(torch, _floatx()))
            for label, weight in self._class_weight.items():
                sample_weight[classes == label] = weight
        if sample_weight is not None:
            return x, y, sample_weight
        return (x, y) if y is not None else (x,) if isinstance(x, tuple | list) else x

    def _advance(self) -> None:
        source = self._source
        self._offset += (self._steps or 0) * source.batch_size
        if not self._steps or self._is_at_end():
            self.number, self._offset = self.number + 1, 0

    def _is_at_end(self) -> bool:
        if (length := self._source.length or self._ready_batches) is not None:
            return self._offset >= length
        try:
            self._source.load(Span(self.number, self._offset, self._offset + 1), 0, 1)
        except Exhausted:
            return True
        return False

    def _notify(self, event: str) -> None:
        """A PyDataset often shuffles itself here, and must do so alike on every worker."""
        if self._dataset is not None:
            with PrivateRandom(derive_seed(event, self._seed, self.number, self._offset)).active():
                getattr(self._dataset, event)()

    def _batches(self, x: Any, shuffle: bool, is_shared: bool) -> Any:
        if isinstance(x, DataLoader):
            return x
        if self._dataset is not None:
            self._ready_batches = x.num_batches
            return lambda: _read_by_index(x, shuffle)
        if hasattr(x, "cardinality") and (count := int(x.cardinality())) > 0:
            self._ready_batches = count
        if isinstance(x, Iterator) and not is_shared:  # Nobody else can need a batch again.
            return lambda: (map_leaves(from_backend, batch) for batch in x)
        return x


class Epoch(Source):
    """A stretch of one pass over the data. Its batches are 1-tuples, which a Session hands on unopened."""

    def __init__(self, reader: Reader, source: Source, offset: int, length: int | None, limit: int | None) -> None:
        self._reader = reader
        self._source = source
        self._number = reader.number
        self._offset = offset
        self._limit = limit
        self.length = length
        self.batch_size = source.batch_size
        self.lookahead = source.lookahead

    def fingerprint(self, epoch: int) -> str:
        return self._source.fingerprint(self._number)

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
        return loaded and Slice((self._reader.prepared(loaded.batch),), loaded.size, loaded.parts, loaded.is_random)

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


def _read_by_index(dataset: Any, shuffle: bool) -> Iterator[Any]:
    """It runs under a random state that every worker shares."""
    count = dataset.num_batches
    index = 0
    order = np.random.permutation(count) if shuffle and count else None
    while count is None or index < count:
        yield map_leaves(from_backend, dataset[index if order is None else int(order[index])])
        index += 1


def _floatx() -> str:
    return str(keras.config.floatx())


def _checked(class_weight: Any) -> dict[int, float] | None:
    if class_weight is None:
        return None
    try:
        if isinstance(class_weight, Mapping):
            return {int(label): float(weight) for label, weight in class_weight.items()}
    except (TypeError, ValueError):
        pass
    raise UsageError(f"class_weight is {class_weight!r}. Use a dict from class numbers to weights: {{0: 1.0, 1: 5.0}}.")
