"""A table as the rows that were touched, wherever those are kept, and a rule that gives all the others."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import Struct, structs
from numpy.typing import NDArray
from torch import Tensor

from paceline.errors import CheckpointError

SMALL = 256 << 20
"""Up to so many bytes, a table is given whole where a tensor is expected."""
PIECE_BYTES = 16 << 20
"""A table is sent, saved and copied in pieces of about so many bytes of values."""
LAST_STEP, COUNT = "last_step", "count"
"""Beside the optimizer's state, for open ids: the table's step that last used an id, and its examples so far."""
REMOVED = "removed"
"""In place of state, without columns: the block is of a delta, and its ids have gone."""
_MOST_PARTITIONS, _ROWS_A_PARTITION = 256, 1024


class Spec(Struct, frozen=True):
    """A table's shape, and what decides its initial values. Part of the checkpoint format, as is `initial_rows`."""

    rows: int
    """0 for open ids: any int64."""
    width: int
    std: float = 1.0
    padding: int | None = None
    key: int = 0
    """With the row's number, it decides the row's initial value."""
    admit_after: int = 1
    ttl_steps: int | None = None
    max_rows: int | None = None

    @property
    def is_open(self) -> bool:
        """An id that has no row then reads as zeros, and not as its initial value."""
        return not self.rows

    @property
    def partitions(self) -> int:
        """Into which open ids hash. Each has its share of `max_rows`, and is on one server."""
        return min(max(self.max_rows // _ROWS_A_PARTITION, 1), _MOST_PARTITIONS) if self.max_rows else _MOST_PARTITIONS

    def with_limits_of(self, other: "Spec") -> "Spec":
        """Saved rows keep their initial values, and follow the present script's rules."""
        return structs.replace(self, admit_after=other.admit_after, ttl_steps=other.ttl_steps, max_rows=other.max_rows)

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

    @property
    def is_of_counts(self) -> bool:
        """Its ids are open ones that have yet to get a row."""
        return COUNT in self.state

    @property
    def is_of_removals(self) -> bool:
        """Its ids have lost their rows, or their counts."""
        return REMOVED in self.state

    def only(self, pick: Tensor | slice) -> "RowBlock":
        """Some of its rows."""
        return RowBlock(self.ids[pick], self.values[pick], {name: state[pick] for name, state in self.state.items()})


class Lineage(Struct, frozen=True, array_like=True):
    """Where a snapshot comes from. Of two from the same stores, only updates have made the later one differ."""

    stores: tuple[int, ...]
    """For each shard, a random number that is drawn anew whenever anything but an update changes its rows."""
    since: int
    """The earliest step of the table from which on the changes are known."""


class RowsLost(CheckpointError):
    """A table's rows cannot be read, since the server that had them is gone."""


class Rows(ABC):
    """A table's values, wherever they are: in memory, on servers or in files. It takes a tensor's place in state.

    Index it like a tensor, by ids or a slice; or go through `pieces`, which leave out untouched rows.
    `touched` counts the rows that are stored, and `steps` the optimizer's updates.
    """

    dtype = torch.float32
    lineage: Lineage | None = None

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

    def blocks(self) -> Iterator[RowBlock]:
        """All that training needs to go on: the pieces, and for open ids any counts."""
        return self.pieces()

    def has_changes_since(self, lineage: Lineage | None, steps: int) -> bool:
        """Whether this snapshot can be saved as its differences from one with that `lineage` and those `steps`."""
        own = self.lineage
        return bool(own and lineage and own.stores == lineage.stores and own.since <= steps <= self.steps)

    def changes(self, since: int) -> Iterator[RowBlock]:
        """In place of `blocks`, for a snapshot with a `lineage`: removals after that step, and then newer rows."""
        raise NotImplementedError

    def frozen(self) -> "Rows":
        """A snapshot of these rows, which can be read once, whatever training does to them meanwhile."""
        return self

    def read(self, ids: Tensor) -> Tensor:
        """The rows of `ids`, which must be distinct and sorted. Others than the touched are initial, or zeros."""
        is_open = self.spec.is_open
        values = torch.zeros(len(ids), self.spec.width, dtype=self.dtype) if is_open else initial_rows(self.spec, ids)
        for piece in self.pieces() if len(ids) else ():
            at = torch.searchsorted(ids, piece.ids).clamp_(max=len(ids) - 1)
            found = ids[at] == piece.ids
            values[at[found]] = piece.values[found]
        return values

    def whole_if_small(self) -> "Tensor | Rows":
        """The table as one tensor if it has at most `SMALL` bytes, or else these rows themselves."""
        return self[:] if 4 * self.shape.numel() <= SMALL and not self.spec.is_open else self

    def __getitem__(self, which: Any) -> Tensor:
        if self.spec.is_open:
            ids = None if isinstance(which, slice) else torch.as_tensor(which).cpu()
            if ids is None or (ids.is_floating_point() and ids.numel()):
                raise IndexError("A table with open ids takes whole numbers, and no slice. For all rows, use pieces().")
            distinct, inverse = ids.long().unique(return_inverse=True)
            return self.read(distinct)[inverse]
        ids = torch.arange(*which.indices(len(self))) if isinstance(which, slice) else torch.as_tensor(which).cpu()
        if ids.is_floating_point() or (ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < len(self)):
            raise IndexError(f"A table of {len(self)} rows takes a slice, or ids from 0 to {len(self) - 1}.")
        distinct, inverse = ids.long().unique(return_inverse=True)
        return self.read(distinct)[inverse]

    def __iter__(self) -> Iterator[Tensor]:
        """Open ids have no end at which Python's own way would stop."""
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return self.spec.rows

    def __repr__(self) -> str:
        return f"Rows({self.spec.rows or None} x {self.spec.width})"


class RowsWithCounts(Rows):
    """Rows that are kept as blocks, among which there may be counts."""

    @abstractmethod
    def blocks(self) -> Iterator[RowBlock]: ...

    def pieces(self) -> Iterator[RowBlock]:
        return (block for block in self.blocks() if not block.is_of_counts)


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


def shard_of(ids: Tensor, shards: int, spec: Spec | None = None) -> Tensor:
    """Each id's shard. A shard has whole partitions of open ids."""
    if spec and spec.is_open:
        return torch.from_numpy(partition_of(ids.numpy(), spec.partitions) % shards)
    return torch.from_numpy(partition_of(ids.numpy(), shards))


def partition_of(ids: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """By a hash, so that neither hot low ids nor ids with a stride all land in one."""
    return ((mixed(ids.astype(np.uint64)) >> np.uint64(33)) % np.uint64(count)).astype(np.int64)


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
