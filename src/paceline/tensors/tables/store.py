"""Touched rows in memory, with their optimizer state: a server's share of a table, or all of it without servers."""

import threading
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, optim

from paceline.tensors.row_sums import gather
from paceline.tensors.tables.index import Index
from paceline.tensors.tables.rows import RowBlock, Rows, Spec, initial_rows
from paceline.tensors.tables.updates import RULES, GroupOptions

_lock = threading.Lock()
"""Guards a store's arrays and snapshots, between the thread that changes it and one that reads a snapshot."""


class RowStore(Rows):
    """A table's touched rows and their optimizer state, in arrays that grow. A server's shard or a `Table` holds it."""

    def __init__(self, spec: Spec, steps: int = 0) -> None:
        super().__init__(spec, steps)
        self._index = Index()
        self._ids = torch.empty(0, dtype=torch.int64)
        self._values = torch.empty(0, spec.width, dtype=self.dtype)
        self._state: dict[str, Tensor] = {}
        self._snapshots: WeakSet[_RowSnapshot] = WeakSet()

    @classmethod
    def of(cls, rows: Rows) -> "RowStore":
        """A store with a copy of `rows`."""
        rows = rows.frozen()
        store = cls(rows.spec, rows.steps)
        for piece in rows.pieces():
            store.write(piece)
        return store

    def read(self, ids: Tensor, keep: bool = False) -> Tensor:
        """The rows of distinct `ids`. With `keep`, new ones are stored, since their update is about to follow."""
        slots = self._slots(ids) if keep else torch.from_numpy(self._index.find(ids.numpy()))
        if keep or bool((found := slots >= 0).all()):
            return gather(self._values, slots)
        values = torch.empty(len(ids), self.spec.width, dtype=self.dtype)
        values[found], values[~found] = self._values[slots[found]], initial_rows(self.spec, ids[~found])
        return values

    def write(self, piece: RowBlock) -> None:
        """Sets the piece's rows and their optimizer state, and adds those that are new."""
        slots = self._slots(piece.ids, fill=False)
        with _lock:
            self._copy_for_snapshots(slots)
            self._values[slots] = piece.values
            for name, values in piece.state.items():
                self._column(name)[slots] = values

    def update(self, gradient: Tensor, kind: type[optim.Optimizer], options: GroupOptions) -> None:
        """Takes one step of the optimizer `kind` on the rows of a coalesced sparse gradient."""
        rule, names = RULES[kind]
        slots = self._slots(gradient.indices()[0])
        values = -gradient.values() if options.get("maximize") else gradient.values()
        self.steps += 1
        with _lock:
            self._copy_for_snapshots(slots)
            state = {name: gather(self._column(name), slots) for name in names}
            moved = gather(self._values, slots)
            rule(moved, values, state, options, self.steps)
            _put_rows(self._values, slots, moved)
            for name, some in state.items():
                _put_rows(self._state[name], slots, some)

    def frozen(self) -> Rows:
        snapshot = _RowSnapshot(self)
        with _lock:
            self._snapshots.add(snapshot)
        return snapshot

    def pieces(self) -> Iterator[RowBlock]:
        return self.frozen().pieces()

    def piece(self, slots: Tensor) -> RowBlock:
        """A copy of the rows in `slots`, with their ids and optimizer state."""
        state = {name: column.index_select(0, slots) for name, column in self._state.items()}
        return RowBlock(self._ids[slots], self._values.index_select(0, slots), state)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_snapshots": WeakSet()}

    def _copy_for_snapshots(self, slots: Tensor) -> None:
        for snapshot in self._snapshots:
            snapshot.copy_rows(slots)

    def _column(self, name: str) -> Tensor:
        if name not in self._state:
            self._state[name] = _aligned(self._values, len(self._values))
            self._state[name][: self.touched] = 0
        return self._state[name]

    def _slots(self, ids: Tensor, fill: bool = True) -> Tensor:
        """The slots of distinct `ids`. A new id gets the next one, and with `fill` its initial row."""
        slots = self._index.find(ids.numpy())
        if (new := slots < 0).any():
            fresh, first = ids[torch.from_numpy(new)], self.touched
            slots[new] = self._index.add(fresh.numpy())
            with _lock:
                self.touched = self._index.count
                if self.touched > len(self._ids):
                    self._ids, self._values = self._grown(self._ids, first), self._grown(self._values, first)
                    for name in self._state:
                        self._state[name] = self._grown(self._state[name], first)
                self._ids[first : self.touched] = fresh
                if fill:
                    self._values[first : self.touched] = initial_rows(self.spec, fresh)
                for column in self._state.values():
                    column[first : self.touched] = 0
        return torch.from_numpy(slots)

    def _grown(self, column: Tensor, used: int) -> Tensor:
        """A copy with room for twice the touched rows. The unused half costs nothing until it is written."""
        grown = _aligned(column, 2 * self.touched)
        grown[:used] = column[:used]
        return grown


class _RowSnapshot(Rows):
    """A store at one moment, by copy on write: a row that is still unread is copied just before it changes."""

    def __init__(self, store: RowStore) -> None:
        super().__init__(store.spec, store.steps, store.touched)
        self._store = store
        self._is_copied = torch.zeros(self.touched, dtype=torch.bool)
        self._copies: list[RowBlock] = []

    def copy_rows(self, slots: Tensor) -> None:
        """Copies those rows in `slots` that are in the snapshot and not yet copied. Call it with `_lock` held."""
        slots = slots[slots < self.touched]
        if len(slots := slots[~self._is_copied[slots]]):
            self._is_copied[slots] = True
            self._copies.append(self._store.piece(slots))

    def pieces(self) -> Iterator[RowBlock]:
        for start in range(0, self.touched, self.spec.piece_rows):
            with _lock:
                self.copy_rows(torch.arange(start, min(start + self.spec.piece_rows, self.touched)))
                copies, self._copies = self._copies, []
            if copies:
                yield _joined(copies)


def _joined(pieces: list[RowBlock]) -> RowBlock:
    if len(pieces) == 1:
        return pieces[0]
    state = {  # The optimizer's first step may have come between two of them.
        name: torch.cat([p.state[name] if name in p.state else torch.zeros_like(p.values) for p in pieces])
        for name in pieces[-1].state
    }
    return RowBlock(torch.cat([p.ids for p in pieces]), torch.cat([p.values for p in pieces]), state)


def _put_rows(column: Tensor, slots: Tensor, rows: Tensor) -> None:
    """`column[slots] = rows`, with each row as one item: several times quicker than `index_copy_` on narrow rows."""
    item = f"V{4 * column.shape[1]}"
    column.numpy().view(item).put(slots.numpy(), rows.numpy().view(item))


def _aligned(like: Tensor, count: int) -> Tensor:
    """`count` uninitialized rows like those of `like`, aligned to a cache line. NumPy asks for huge pages."""
    size = count * like.shape[1:].numel() * like.element_size()
    memory = np.empty(size + 128, dtype=np.uint8)
    start = -memory.ctypes.data % 128
    return torch.from_numpy(memory[start : start + size].view(like.numpy().dtype).reshape(count, *like.shape[1:]))
