"""Touched rows in memory, with their optimizer state: a server's share of a table, or all of it without servers."""

import secrets
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, optim

from paceline.tensors.row_sums import Integers, gather
from paceline.tensors.tables.removals import Entries, removal_blocks
from paceline.tensors.tables.rows import LAST_STEP, Lineage, RowBlock, Rows, RowsWithCounts, Spec, initial_rows
from paceline.tensors.tables.slots import IdSlots
from paceline.tensors.tables.updates import RULES, GroupOptions

_lock = threading.Lock()
"""Guards a store's arrays and snapshots, between the thread that changes it and one that reads a snapshot."""


class Counts(NamedTuple):
    """A snapshot's counts of open ids that have no row, with what `Removals` knows of them."""

    blocks: Iterator[RowBlock]
    removals: Entries
    since: int


class RowStore(RowsWithCounts):
    """A table's touched rows and their optimizer state, in arrays that grow. A server's shard or a `Table` holds it."""

    def __init__(self, spec: Spec, steps: int = 0, slots: IdSlots | None = None) -> None:
        super().__init__(spec, steps)
        self._slots = slots or IdSlots()
        self._values = torch.empty(0, spec.width, dtype=self.dtype)
        self._state: dict[str, Tensor] = {}
        self._snapshots: WeakSet[_RowSnapshot] = WeakSet()
        self._renew_lineage()

    def read(self, ids: Tensor, keep: bool = False) -> Tensor:
        """The rows of distinct `ids`. With `keep`, new ones are stored, since their update is about to follow."""
        slots = self._slots_for(ids) if keep else torch.from_numpy(self._slots.index.find(ids.numpy()))
        if keep or bool((found := slots >= 0).all()):
            return gather(self._values, slots)
        values = torch.empty(len(ids), self.spec.width, dtype=self.dtype)
        values[found], values[~found] = self._values[slots[found]], initial_rows(self.spec, ids[~found])
        return values

    def write(self, piece: RowBlock) -> None:
        """Sets the piece's rows and their optimizer state, and adds those that are new."""
        self._write(self._slots_for(piece.ids, fill=False), piece.values, piece.state)

    def remove(self, ids: Tensor) -> None:
        """Takes away the rows of distinct `ids`, as far as it has them."""
        slots = self._slots.index.find(ids.numpy())
        self._renew_lineage()
        self._remove(slots[slots >= 0])

    def update(
        self, gradient: Tensor, kind: type[optim.Optimizer], options: GroupOptions, examples: Tensor | None = None
    ) -> None:
        """Takes one step of the optimizer `kind` on the rows of a coalesced sparse gradient.

        `examples` says in how many each of its ids was, for a table that counts them.
        """
        self._step(self._slots_for(gradient.indices()[0]), gradient.values(), kind, options)

    def frozen(self) -> Rows:
        return self._snapshot(Counts(iter(()), [], 0))

    def blocks(self) -> Iterator[RowBlock]:
        return self.frozen().blocks()

    def piece(self, slots: Tensor) -> RowBlock:
        """A copy of the rows in `slots`, with their ids and optimizer state."""
        state = {name: column.index_select(0, slots) for name, column in self._state.items()}
        return RowBlock(torch.from_numpy(self._slots.ids[slots.numpy()]), self._values.index_select(0, slots), state)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_snapshots": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _snapshots=WeakSet())
        self._renew_lineage()

    def _renew_lineage(self) -> None:
        self._origin = secrets.randbits(63)

    def _snapshot(self, counts: Counts) -> Rows:
        snapshot = _RowSnapshot(self, self._slots, counts, self._snapshots.discard)
        snapshot.lineage = Lineage((self._origin,), max(self._slots.removals.since, counts.since))
        with _lock:
            self._snapshots.add(snapshot)
        return snapshot

    def _write(self, slots: Tensor, values: Tensor, state: dict[str, Tensor]) -> None:
        self._renew_lineage()
        with _lock:
            self._copy_for_snapshots(slots)
            self._values[slots] = values
            self._slots.last_steps[slots.numpy()] = self.steps
            for name, some in state.items():
                self._column(name, some.shape[1])[slots] = some

    def _step(self, slots: Tensor, gradient: Tensor, kind: type[optim.Optimizer], options: GroupOptions) -> None:
        rule, full, one_a_row = RULES[kind]
        widths = dict.fromkeys(full, self.spec.width) | dict.fromkeys(one_a_row, 1)
        self.steps += 1
        with _lock:
            self._copy_for_snapshots(slots)
            state = {name: gather(self._column(name, width), slots) for name, width in widths.items()}
            moved = gather(self._values, slots)
            rule(moved, -gradient if options.get("maximize") else gradient, state, options, self.steps)
            _put_rows(self._values, slots, moved)
            for name, some in state.items():
                _put_rows(self._state[name], slots, some)
            self._slots.last_steps[slots.numpy()] = self.steps

    def _copy_for_snapshots(self, slots: Tensor) -> None:
        for snapshot in self._snapshots:
            snapshot.copy_rows(slots)

    def _column(self, name: str, width: int) -> Tensor:
        if name not in self._state:
            self._state[name] = _aligned(len(self._values), width)
            self._state[name][: self._slots.end] = 0
        return self._state[name]

    def _slots_for(self, ids: Tensor, fill: bool = True) -> Tensor:
        """The slots of distinct `ids`. A new id gets one, and with `fill` its initial row."""
        slots = self._slots.index.find(ids.numpy())
        if (new := slots < 0).any():
            slots[new] = self._add(ids[torch.from_numpy(new)], fill)
        return torch.from_numpy(slots)

    def _add(self, ids: Tensor, fill: bool) -> Integers:
        with _lock:
            used, slots = self._slots.end, self._slots.add(ids.numpy())
            self._slots.last_steps[slots] = self.steps + 1  # The update that it is added for may be turned back.
            self.touched = self._slots.index.count
            if self._slots.end > len(self._values):
                self._values = self._grown(self._values, used)
                for name in self._state:
                    self._state[name] = self._grown(self._state[name], used)
            if fill and len(ids):
                _put_rows(self._values, torch.from_numpy(slots), initial_rows(self.spec, ids).contiguous())
            for column in self._state.values():
                _put_rows(column, torch.from_numpy(slots), column.new_zeros(1, column.shape[1]))
        return slots

    def _remove(self, slots: Integers) -> None:
        with _lock:
            self._copy_for_snapshots(torch.from_numpy(slots))
            self._slots.remove(slots, self.steps)
            self.touched = self._slots.index.count

    def _grown(self, column: Tensor, used: int) -> Tensor:
        """A copy with room for twice the slots. The unused half costs nothing until it is written."""
        grown = _aligned(2 * self._slots.end, column.shape[1])
        grown[:used] = column[:used]
        return grown


class _RowSnapshot(RowsWithCounts):
    """A store at one moment, by copy on write: a row that is still unread is copied just before it changes."""

    def __init__(self, store: RowStore, slots: IdSlots, counts: Counts, end: Callable[["_RowSnapshot"], None]) -> None:
        super().__init__(store.spec, store.steps, store.touched)
        self._store = store
        self._slots = slots
        self._is_copied = torch.from_numpy(slots.is_free())
        self._removals = slots.removals.entries()
        self._counts = counts
        self._end = end
        self._copies: list[RowBlock] = []

    def copy_rows(self, slots: Tensor) -> None:
        """Copies those rows in `slots` that are in the snapshot and not yet copied. Call it with `_lock` held."""
        slots = slots[slots < len(self._is_copied)]
        if len(slots := slots[~self._is_copied[slots]]):
            self._is_copied[slots] = True
            self._copies.append(self._store.piece(slots))

    def blocks(self) -> Iterator[RowBlock]:
        yield from self._rows(since=None)
        yield from self._counts.blocks

    def changes(self, since: int) -> Iterator[RowBlock]:
        yield from removal_blocks(self._removals, since, are_counts=False)
        yield from removal_blocks(self._counts.removals, since, are_counts=True)
        yield from self._rows(since)
        newer = (block.only(block.state[LAST_STEP] > since) for block in self._counts.blocks)
        yield from (block for block in newer if len(block.ids))

    def _rows(self, since: int | None) -> Iterator[RowBlock]:
        """With `since`, a row that has changed only after the snapshot may be among them too."""
        end, ready = len(self._is_copied), []
        for start in range(0, end, self.spec.piece_rows):
            stop = min(start + self.spec.piece_rows, end)
            with _lock:
                if since is not None:
                    self._is_copied[start:stop] |= torch.from_numpy(self._slots.last_steps[start:stop] <= since)
                self.copy_rows(torch.arange(start, stop))
                ready += self._copies
                self._copies = []
            if ready and (stop == end or 2 * sum(len(block.ids) for block in ready) >= self.spec.piece_rows):
                block, ready = _joined(ready), []
                yield block
        with _lock:
            self._end(self)


def _joined(pieces: list[RowBlock]) -> RowBlock:
    if len(pieces) == 1:
        return pieces[0]
    state = {  # The optimizer's first step may have come between two of them.
        name: torch.cat(
            [p.state[name] if name in p.state else last.new_zeros(len(p.ids), last.shape[1]) for p in pieces]
        )
        for name, last in pieces[-1].state.items()
    }
    return RowBlock(torch.cat([p.ids for p in pieces]), torch.cat([p.values for p in pieces]), state)


def _put_rows(column: Tensor, slots: Tensor, rows: Tensor) -> None:
    """`column[slots] = rows`, or one row for all. As one item each, narrow rows go quicker than by `index_copy_`."""
    item = f"V{4 * column.shape[1]}"
    column.numpy().view(item).put(slots.numpy(), rows.numpy().view(item))


def _aligned(count: int, width: int) -> Tensor:
    """Uninitialized rows, aligned to a cache line. NumPy asks for huge pages."""
    memory = np.empty(4 * count * width + 128, dtype=np.uint8)
    start = -memory.ctypes.data % 128
    return torch.from_numpy(memory[start : start + 4 * count * width].view(np.float32).reshape(count, width))
