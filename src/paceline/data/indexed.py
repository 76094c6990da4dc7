"""Sources whose examples can be read by index: arrays and map-style datasets."""

from abc import abstractmethod
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.data.base import Slice, Source
from paceline.data.batch import digest, from_tensorflow, to_tensors
from paceline.data.examples import Examples
from paceline.data.files import without_folder
from paceline.data.loading import Keys, SliceLoader
from paceline.data.nesting import is_column, leaves, map_leaves, rows
from paceline.data.order import Order
from paceline.data.slicing import Carried, filled_parts, rows_of
from paceline.errors import DataError
from paceline.jagged import as_jagged, is_jagged, like
from paceline.protocol.journal import Marks
from paceline.protocol.ledger import Span

_PROBED_EXAMPLES = 4
_MARKED_EXAMPLES = 8
_MARKED_RUNS, _BYTES_IN_A_RUN = 16, 1 << 18


class _Indexed(Source):
    """What arrays and datasets share: an `Order` that turns a span into indices, and a sampled fingerprint."""

    length: int

    def __init__(self, order: Order, batch_size: int, drop_last: bool) -> None:
        if order.length == 0:
            raise DataError("The data has no examples. Check the path or the filter that made it.")
        if drop_last and order.length < batch_size:
            raise DataError(
                f"drop_last=True leaves nothing of {order.length} examples in batches of {batch_size}. "
                "Lower the batch size, or keep the last batch."
            )
        self.length = order.length - (order.length % batch_size if drop_last else 0)
        self.batch_size = batch_size
        self._order = order
        self._fingerprint = ""

    def fingerprint(self, epoch: int) -> str:
        if not self._fingerprint:
            spread = np.linspace(0, self.length - 1, min(_PROBED_EXAMPLES, self.length), dtype=int)
            hashed = self._hash(torch.cat([self._order.indices(0, at, at + 1) for at in spread.tolist()]))
            self._fingerprint = f"{self.length}:{hashed}" if hashed else str(self.length)
        return self._fingerprint

    def examples(self, span: Span, numbers: Sequence[int], parts: int, carried: Carried | None = None) -> Examples:
        slices = filter(None, (self._select(span, part, parts, carried) for part in numbers))
        return Examples(span.epoch, tuple(index for indices, _ in slices for index in indices.tolist()))

    @abstractmethod
    def _hash(self, indices: Tensor) -> str | None:
        """A hash of these examples, or None if they change from one reading to the next."""

    def _select(self, span: Span, part: int, parts: int, carried: Carried | None) -> tuple[Tensor, int] | None:
        """The indices of a slice and the number of slices that have any; None for an empty slice."""
        size = max(0, min(span.stop, self.length) - span.start)
        start, stop = rows_of(size, part, parts, carried)
        if start == stop:
            return None
        indices = self._order.indices(span.epoch, span.start + start, span.start + stop)
        return indices, filled_parts(size, parts)


def read_arrays(data: Any) -> tuple[Any, int]:
    """Nested columns as tensors, NumPy arrays and lists, and the length that they share."""
    arrays = map_leaves(_as_array, data)
    for leaf in leaves(arrays):
        if rows(leaf) is None:
            raise DataError(
                f"The data holds a {type(leaf).__name__} without rows, where a tuple or dict must hold "
                "arrays with one row for each example. Pass single examples as a list or a Dataset."
            )
    lengths = [rows(leaf) or 0 for leaf in leaves(arrays)]
    if len(set(lengths)) > 1:
        raise DataError(
            f"The data's arrays have different lengths: {', '.join(map(str, lengths[:8]))}. Give each one "
            "row for each example, or pass single examples as a list or a Dataset."
        )
    return arrays, lengths[0] if lengths else 0


def _as_array(leaf: Any) -> Any:
    if hasattr(leaf, "to_numpy"):  # pandas, Polars, Arrow
        return leaf.to_numpy()
    if is_column(leaf) and isinstance(leaf[0], (int, float, np.number)):
        return np.asarray(leaf)
    return from_tensorflow(leaf)


class ArraySource(_Indexed):
    """Gathers batches from arrays in memory. It always copies, so editing a batch cannot change the data."""

    def __init__(self, arrays: Any, order: Order, batch_size: int, drop_last: bool, float_dtype: torch.dtype) -> None:
        super().__init__(order, batch_size, drop_last)
        self._arrays = arrays
        self._float_dtype = float_dtype

    def load(
        self, span: Span, part: int, parts: int, upcoming: Sequence[Span] = (), carried: Carried | None = None
    ) -> Slice | None:
        if (selected := self._select(span, part, parts, carried)) is None:
            return None
        indices, filled = selected
        return Slice(self._gather(indices), indices.shape[0], filled)

    def marks(self) -> Marks:
        return {"rows": digest([self._sample(column) for column in leaves(self._arrays)])}

    def digest(self) -> str:
        size, length = self.batch_size, self.length
        batches = (self._order.indices(0, at, min(at + size, length)) for at in range(0, length, size))
        return digest([self._hash(indices) for indices in batches])

    def close(self) -> None:
        pass

    def _hash(self, indices: Tensor) -> str:
        return digest(self._gather(indices))

    def _sample(self, column: Any) -> Any:
        """All of a small column. Of a large one, runs of rows, so that a memmap reads few pages."""
        is_numbers = isinstance(column, np.ndarray) and column.dtype.kind in "biufc"
        is_numbers |= isinstance(column, Tensor) and column.layout is torch.strided
        run = max(_BYTES_IN_A_RUN // max(column[:1].nbytes, 1), 1) if is_numbers else _MARKED_EXAMPLES
        indices = self._order.members(_spread(self._order.length, _MARKED_RUNS, run), len(column))
        return without_folder(self._take(column, indices, []))

    def _gather(self, indices: Tensor) -> Any:
        known: list[Tensor] = []
        return map_leaves(lambda column: self._take(column, indices, known), self._arrays)

    def _take(self, column: Any, indices: Tensor, known: list[Tensor]) -> Any:
        if is_jagged(column):
            return to_tensors(like(column, as_jagged(column)[indices], known), self._float_dtype)
        if isinstance(column, Tensor):
            return column.index_select(0, indices if column.is_cpu else indices.to(column.device))
        if isinstance(column, np.ndarray):  # np.take would first copy a strided array whole
            return to_tensors(column[indices.numpy()], self._float_dtype)
        return [column[index] for index in indices.tolist()]


def _spread(length: int, runs: int, run: int) -> Tensor:
    """So many runs of positions, from the first to the last; or all positions, if that is no more."""
    if length <= runs * run:
        return torch.arange(length, device="cpu")
    starts = torch.arange(runs, device="cpu") * (length - run) // (runs - 1)
    return (starts[:, None] + torch.arange(run, device="cpu")).flatten()


class DatasetSource(_Indexed):
    """A map-style dataset in Paceline's order."""

    def __init__(self, slices: SliceLoader, order: Order, batch_size: int, drop_last: bool) -> None:
        super().__init__(order, batch_size, drop_last)
        self._slices = slices
        self.lookahead = slices.depth

    def load(
        self, span: Span, part: int, parts: int, upcoming: Sequence[Span] = (), carried: Carried | None = None
    ) -> Slice | None:
        def select(span: Span, part: int) -> Keys:
            selected = self._select(span, part, parts, carried)
            return tuple(selected[0].tolist()) if selected else ()

        filled = filled_parts(min(span.stop, self.length) - span.start, parts)
        return self._slices.load(select, span, part, filled, upcoming, carried)

    def marks(self) -> Marks:
        dataset = self._slices.dataset
        examples = len(dataset) if isinstance(dataset, Sized) else self._order.length
        # No more at once than a batch has, since that may be all that fits, or that can be collated.
        indices = self._order.members(_spread(self._order.length, _MARKED_EXAMPLES, 1), examples).split(self.batch_size)
        mark = self._slices.mark(tuple(some.tolist()) for some in indices)
        return {f"batches of {min(self.batch_size, _MARKED_EXAMPLES)}": mark}

    def close(self) -> None:
        self._slices.close()

    def _hash(self, indices: Tensor) -> str | None:
        return self._slices.steady_hash(tuple(indices.tolist()))
