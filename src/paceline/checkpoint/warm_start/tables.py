"""Fits a source's tensor or table to a table, and a table to a tensor, a piece at a time."""

from collections.abc import Iterator

import torch
from msgspec import structs
from torch import Tensor

from paceline.checkpoint.tables import FileRows
from paceline.checkpoint.warm_start.fitting import check_rows, fitted
from paceline.errors import MismatchError
from paceline.tensors.tables.rows import DenseRows, RowBlock, Rows, Spec, initial_rows
from paceline.tensors.tables.table import Table


def for_table(old: Tensor | Rows, table: Table, rows: Tensor | None, what: str) -> Rows:
    """The rows to load into `table`, without optimizer state. They stay in the source until they are read."""
    if isinstance(old, Tensor):
        if old.is_meta or not old.is_floating_point() or old.ndim != 2:
            held = "no values" if old.is_meta else f"{old.dtype}{list(old.shape)}"
            raise MismatchError(
                f"Cannot warm start {what}: a table takes a matrix of floats, and the source has {held}. Exclude it."
            )
        old = DenseRows(Spec(*old.shape), old.to_dense())
    is_dense = isinstance(old, DenseRows)
    if (old.spec.is_open or table.spec.is_open) and (rows is not None or not table.spec.is_open):
        raise _open_ids(what)
    _check_shape(old, table.weight, rows, what, may_resize=table.spec.is_open or not is_dense)
    if isinstance(old, FileRows):
        old.verify()  # Now, while the model is as it was.
    if rows is not None:
        check_rows(rows, len(old), table.weight.shape, what)
        return _Rearranged(old, rows, table.rows)
    return _Resized(old, table.spec if is_dense else structs.replace(old.spec, rows=table.spec.rows))


def for_tensor(old: Rows, fresh: Tensor, rows: Tensor | None, what: str) -> Tensor:
    """A table's rows as the value of an ordinary tensor. It reads only those taken, so the table may be huge."""
    if old.spec.is_open:
        raise _open_ids(what)
    _check_shape(old, fresh, rows, what, may_resize=False)
    if rows is None:
        return fitted(old[:], fresh, None, what, is_transposed=False)
    check_rows(rows, len(old), fresh.shape, what)
    ids, positions = rows.clamp(min=0).unique(return_inverse=True)
    return fitted(old.read(ids), fresh, positions.where(rows >= 0, -1), what, is_transposed=False)


def are_equal(first: Tensor | Rows, other: Tensor | Rows) -> bool:
    """Whether two fitted values are equal. It relies on equal sources giving their pieces in one order."""
    if isinstance(first, Tensor) or isinstance(other, Tensor):
        return isinstance(first, Tensor) and isinstance(other, Tensor) and torch.equal(first, other.to(first.dtype))
    return (first.spec, first.touched) == (other.spec, other.touched) and all(
        torch.equal(a.ids, b.ids) and torch.equal(a.values, b.values)
        for a, b in zip(first.pieces(), other.pieces(), strict=False)
    )


def _open_ids(what: str) -> MismatchError:
    return MismatchError(
        f"Cannot warm start {what}: open ids have no row numbers. They go only into a table whose num_embeddings is "
        "None, and without `rows`. Otherwise leave it out with `exclude`."
    )


def _check_shape(old: Rows, fresh: Tensor, rows: Tensor | None, what: str, may_resize: bool) -> None:
    is_as_wide = old.shape[1:] == fresh.shape[1:]
    if not is_as_wide or (rows is None and not may_resize and old.shape != fresh.shape):
        remedy = "Say with `rows` which rows to take" if is_as_wide else "Build the layer with the source's width"
        raise MismatchError(
            f"Cannot warm start {what}: the model has the shape {list(fresh.shape)} and the source "
            f"{list(old.shape)}. {remedy}, or leave it out with `exclude`."
        )


class _Resized(Rows):
    """Each id keeps its row, and ids that the new table lacks are dropped. `touched` is an upper bound."""

    def __init__(self, old: Rows, spec: Spec) -> None:
        super().__init__(spec, touched=min(old.touched, spec.rows or old.touched))
        self._old = old

    def pieces(self) -> Iterator[RowBlock]:
        for piece in self._old.pieces():
            if (kept := (piece.ids < len(self)) | self.spec.is_open).any():
                yield RowBlock(piece.ids[kept], piece.values[kept], {})


class _Rearranged(Rows):
    """Row i is the old row `rows[i]`, or the fresh row i where that is -1.

    An initial value goes with its row's number, so every row that is taken counts as touched.
    """

    def __init__(self, old: Rows, rows: Tensor, fresh: Rows) -> None:
        super().__init__(fresh.spec, touched=min(int((rows >= 0).sum()) + fresh.touched, len(rows)))
        self._old = old
        self._rows = rows
        self._fresh = fresh

    def pieces(self) -> Iterator[RowBlock]:
        wanted, targets = self._rows.sort()
        is_pending = self._rows >= 0
        step = self.spec.piece_rows
        for piece in self._old.pieces():
            # Several rows may take one: those from `first` on, in the sorted order.
            first = torch.searchsorted(wanted, piece.ids)
            counts = torch.searchsorted(wanted, piece.ids, right=True) - first
            sources = torch.repeat_interleave(counts)
            ids = targets[torch.arange(len(sources)) + (first - counts.cumsum(0) + counts)[sources]]
            is_pending[ids] = False
            for start in range(0, len(ids), step):
                yield RowBlock(ids[start : start + step], piece.values[sources[start : start + step]], {})
        for start in range(0, len(self), step):
            if len(ids := is_pending[start : start + step].nonzero()[:, 0] + start):
                yield RowBlock(ids, initial_rows(self._old.spec, self._rows[ids]), {})
        for piece in self._fresh.pieces():
            if (kept := self._rows[piece.ids] < 0).any():
                yield RowBlock(piece.ids[kept], piece.values[kept], {})
