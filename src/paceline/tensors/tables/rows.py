"""A table as the rows that were touched, wherever those are kept, and a rule that gives all the others."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from paceline.errors import CheckpointError

SMALL = 256 << 20
"""Up to so many bytes, a table is given whole where a tensor is expected."""
PIECE_BYTES = 16 << 20
"""A table is sent, saved and copied in pieces of about so many bytes of values."""


class Spec(Struct, frozen=True):
    """A table's shape, and what decides its initial values. Part of the checkpoint format, as is `initial_rows`."""

    rows: int
    width: int
    std: float = 1.0
    padding: int | None = None
    key: int = 0
    """With the row's number, it decides the row's initial value."""

    @property
    def piece_rows(self) -> int:
        """How many rows' values fit in `PIECE_BYTES`, and at least one."""
        return max(PIECE_BYTES // (4 * self.width), 1)


class RowBlock(NamedTuple):
    """One piece of a table, as it is sent and saved: some ids, their rows, and their optimizer state."""

    ids: Tensor
    values: Tensor
    state: dict[str, Tensor]
    """The optimizer's state, with a row for each id."""


class RowsLost(CheckpointError):
    """A table's rows cannot be read, since the server that had them is gone."""


class Rows(ABC):
    """A table's values, wherever they are: in memory, on servers or in files. It takes a tensor's place in state.

    Index it like a tensor, by ids or a slice; or go through `pieces`, which leave out untouched rows.
    `touched` counts the rows that are stored, and `steps` the optimizer's updates.
    """

    dtype = torch.float32

    def __init__(self, spec: Spec, steps: int = 0, touched: int = 0) -> None:
        self.spec = spec
        self.steps = steps
        self.touched = touched

    @property
    def shape(self) -> torch.Size:
        """The shape of the whole table, with its untouched rows."""
        return torch.Size((self.spec.rows, self.spec.width))

    @abstractmethod
    def pieces(self) -> Iterator[RowBlock]:
        """Each touched row once, in no order."""

    def frozen(self) -> "Rows":
        """A snapshot of these rows, which can be read once, whatever training does to them meanwhile."""
        return self

    def read(self, ids: Tensor) -> Tensor:
        """The rows of `ids`, which must be distinct and sorted. An untouched row has its initial value."""
        values = initial_rows(self.spec, ids)
        for piece in self.pieces() if len(ids) else ():
            at = torch.searchsorted(ids, piece.ids).clamp_(max=len(ids) - 1)
            found = ids[at] == piece.ids
            values[at[found]] = piece.values[found]
        return values

    def whole_if_small(self) -> "Tensor | Rows":
        """The table as one tensor if it has at most `SMALL` bytes, or else these rows themselves."""
        return self[:] if 4 * self.shape.numel() <= SMALL else self

    def __getitem__(self, which: Any) -> Tensor:
        ids = torch.arange(*which.indices(len(self))) if isinstance(which, slice) else torch.as_tensor(which).cpu()
        if ids.is_floating_point() or (ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < len(self)):
            raise IndexError(f"A table of {len(self)} rows takes a slice, or ids from 0 to {len(self) - 1}.")
        distinct, inverse = ids.long().unique(return_inverse=True)
        return self.read(distinct)[inverse]

    def __len__(self) -> int:
        return self.spec.rows

    def __repr__(self) -> str:
        return f"Rows({self.spec.rows} x {self.spec.width})"


class DenseRows(Rows):
    """Every row, from anything that can be sliced by rows: a tensor, or a part of a file."""

    def __init__(self, spec: Spec, source: Any) -> None:
        super().__init__(spec, touched=spec.rows)
        self._source = source

    def pieces(self) -> Iterator[RowBlock]:
        for start in range(0, len(self), self.spec.piece_rows):
            stop = min(start + self.spec.piece_rows, len(self))
            yield RowBlock(torch.arange(start, stop), self._source[start:stop].detach().to("cpu", torch.float32), {})


def initial_rows(spec: Spec, ids: Tensor) -> Tensor:
    """The values of untouched rows: normal, from a hash of the key, the row and the column.

    Each hash picks four of 65,536 quantiles.
    """
    words = -(-spec.width // 4)
    rows = mixed(ids.numpy().astype(np.uint64) + np.uint64(spec.key))
    hashes = mixed(rows[:, None] + np.arange(1, words + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    values = torch.from_numpy(_quantiles().take(hashes.view("<u2")[:, : spec.width])).mul_(spec.std)
    if spec.padding is not None:
        values[ids == spec.padding] = 0
    return values


def shard_of(ids: Tensor, shards: int) -> Tensor:
    """Each id's shard, by a hash, so that neither hot low ids nor ids with a stride all land on one server."""
    return torch.from_numpy(
        ((mixed(ids.numpy().astype(np.uint64)) >> np.uint64(33)) % np.uint64(shards)).astype(np.int64)
    )


def mixed(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer, in place."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers ^= numbers >> np.uint64(shift)
        numbers *= np.uint64(factor)
    numbers ^= numbers >> np.uint64(31)
    return numbers


@cache
def _quantiles() -> NDArray[np.float32]:
    middles = (torch.arange(2**16, dtype=torch.float64, device="cpu") + 0.5) / 2**16
    quantiles: NDArray[np.float32] = torch.special.ndtri(middles).float().numpy()
    return quantiles
