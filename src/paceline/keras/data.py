"""Divides the data of one of Keras's calls into the epochs that Keras would."""

import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import keras
from paceline.data.base import Exhausted, FileSource, Slice
from paceline.data.batch import digest
from paceline.data.nesting import leaves, map_leaves
from paceline.data.randomness import derive_seed
from paceline.data.shards import Shards
from paceline.data.sources import PersistentLoaders, open_source
from paceline.errors import UsageError
from paceline.keras.arrays import as_arrays, from_backend, is_arrays, refuse_ragged
from paceline.keras.datasets import Dataset, IndexedDataset, TensorFlowDataset, is_tensorflow_dataset
from paceline.keras.epochs import DataPass, Epoch, FileEpoch
from paceline.protocol.journal import ANY_LENGTH_MARK, VERSION_MARK, Marks
from paceline.protocol.ledger import Span

_DEFAULT_BATCH_SIZE = 32


class Reader:
    """One call's data. With `steps`, an epoch goes on from where the last one stopped."""

    def __init__(
        self, x: Any, y: Any = None, sample_weight: Any = None, *, batch_size: int | None, steps: int | None,
        shuffle: bool = False, class_weight: Any = None, seed: int = 0, first_pass: int = 0,
        training: bool = False, is_shared: bool = True, persistent: PersistentLoaders | None = None,
        version: str | None = None,
    ) -> None:  # fmt: skip
        if steps is not None and (not isinstance(steps, int | np.integer) or steps < 1):
            raise UsageError(f"The number of steps is {steps!r}. Use an int, 1 or more, or None for all the data.")
        self._steps = steps
        self._seed = seed
        self.version = None if version is None else str(version)
        self._looks = 0
        self._class_weight = _checked(class_weight)
        self._dataset = Dataset()
        self.number = first_pass
        """Counts the passes over the data, and seeds the order of each."""
        self._offset = 0
        self._in_epoch = False
        options: dict[str, Any] = {"seed": seed, "training": training, "float_dtype": getattr(torch, _floatx())}
        if x is None:
            raise UsageError("x is None. Pass arrays, a tf.data.Dataset, a PyDataset, a DataLoader or Shards.")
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
        elif isinstance(x, Shards):
            if steps:
                raise UsageError(
                    "Shards are read file by file, so an epoch of them cannot have a number of steps. Leave it out, "
                    "and pass fewer files; or end the training with hooks=[StopAtStep(...)]."
                )
            size = _DEFAULT_BATCH_SIZE if batch_size is None else batch_size
            self._source = open_source(x, size, shuffle=bool(shuffle), **options)
        else:
            batches = self._batches(x, shuffle, is_shared)
            self._open_again = partial(open_source, batches, None, shuffle=None, persistent=persistent, **options)
            self._source = self._open_again()

    @property
    def steps(self) -> int | None:
        """The number of batches in an epoch, if that is known."""
        length = self._source.length
        if isinstance(self._source, FileSource):
            return None
        return self._steps or (self._dataset.batches if length is None else math.ceil(length / self._source.batch_size))

    def begin_fit(self, builds: Callable[[], bool]) -> None:
        """Does to the data what Keras does before its first epoch. See `Dataset.begin_fit`."""
        self._dataset.begin_fit(builds, self._seed_for("fit"))

    def next_epoch(self) -> Epoch | FileEpoch:
        """Begins an epoch, and gives its part of the data."""
        if self._in_epoch:
            self._advance()
        self._in_epoch = True
        over = DataPass(self.number, self.prepared, self.marks)
        if isinstance(self._source, FileSource):
            return FileEpoch(over, self._source)
        self._dataset.begin_epoch(not self._offset, self._seed_for("on_epoch_begin"))
        length = self._source.length
        wanted = self._steps and self._steps * self._source.batch_size
        if length is not None:
            if wanted and wanted - (length - self._offset) >= self._source.batch_size:
                warnings.warn("The input ran out of data, so this epoch has fewer steps.", stacklevel=4)
            length = min(length - self._offset, wanted or length)
        return Epoch(over, self._source, self._offset, length, wanted)

    def end_epoch(self, may_be_cut: bool = False) -> None:
        """Tells the data that the epoch has ended. If it `may_be_cut` short, the data may have no end."""
        if self._dataset.batches or self._steps or not may_be_cut:
            self.read_on()
        if self._dataset.batches and not self._steps:
            self._dataset.open_in_vain()
        self._dataset.end_epoch(self._seed_for("on_epoch_end"))

    def end_fit(self) -> None:
        """After the last epoch."""
        if self._steps and self._dataset.batches and self._offset + self._steps >= self._dataset.batches:
            self._dataset.open_in_vain()

    def read_on(self) -> None:
        """Reads what this worker has skipped of the epoch, as in a replay, if later epochs depend on that."""
        if self._dataset.remembers_reading:
            last = self._offset + self._steps - 1 if self._steps else sys.maxsize
            with suppress(Exhausted):
                self._source.load(Span(self.number, last, last + 1), 0, 1)

    def marks(self) -> Marks:
        """What a later launch knows the data by. See `Source.marks`."""
        if self.version is not None:
            marks = {VERSION_MARK: self.version}
        elif self._source.length is not None:
            marks = self._source.marks()
        else:
            marks = {"batches": str(self._dataset.batches), "first batch": self._first_batch()}
        return marks | {ANY_LENGTH_MARK: ""}

    def close(self) -> None:
        """Releases the data source."""
        self._source.close()

    def prepared(self, batch: Any) -> Any:
        """The batch as Keras's steps take it, with `class_weight` turned into sample weights."""
        for leaf in leaves(batch):
            if not isinstance(leaf, Tensor):
                refuse_ragged(leaf)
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

    def _first_batch(self) -> str:
        """A further look moves a dataset's shuffles on. It is taken only if the first has found unknown data."""
        self._looks += 1
        first = Span(self.number, 0, 1)
        if self._looks == 1 or self._dataset.is_repeatable:
            return _digest_of(self._source.load(first, 0, 1))
        self._dataset.reshuffle(self._seed_for(f"look {self._looks}"))
        with closing(self._open_again()) as again:
            return _digest_of(again.load(first, 0, 1))

    def _advance(self) -> None:
        source = self._source
        self._offset += (self._steps or 0) * source.batch_size
        if not self._steps or self._is_at_end():
            self.number, self._offset = self.number + 1, 0

    def _is_at_end(self) -> bool:
        if (length := self._source.length or self._dataset.batches) is not None:
            return self._offset >= length
        try:
            self._source.load(Span(self.number, self._offset, self._offset + 1), 0, 1)
        except Exhausted:
            return True
        return False

    def _seed_for(self, event: str) -> int:
        """A PyDataset often shuffles itself between epochs, and must do so alike on every worker."""
        return derive_seed(event, self._seed, self.number, self._offset)

    def _batches(self, x: Any, shuffle: bool, is_shared: bool) -> Any:
        if isinstance(x, keras.utils.PyDataset):
            self._dataset = indexed = IndexedDataset(x, shuffle, self.number)
            return indexed.read
        if is_tensorflow_dataset(x):
            self._dataset = streamed = TensorFlowDataset(x)
            return streamed.read
        if isinstance(x, Iterator) and not is_shared:  # Nobody else can need a batch again.
            return lambda: (map_leaves(from_backend, batch) for batch in x)
        return x


def _digest_of(loaded: Slice | None) -> str:
    return digest(loaded and loaded.batch)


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
