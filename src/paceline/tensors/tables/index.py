"""A hash table from a row's id to its slot, which looks a whole array of ids up at once."""

import numpy as np

from paceline.tensors.row_sums import Integers

_EMPTY, _REMOVED = -1, -2
"""In place of a slot. Any number may be an id, so none can mark a cell."""


class Index:
    """It uses open addressing with linear probing. At most a third of its cells have an id, or a half have had one."""

    def __init__(self) -> None:
        self.count = 0
        self._removed = 0
        self._cells = np.full((1024, 2), _EMPTY, dtype=np.int64)  # An id beside its slot: one cache line.

    def find(self, ids: Integers) -> Integers:
        """The slots, and -1 for ids that have none."""
        return self._search(ids, removes=False)

    def add(self, ids: Integers, slots: Integers) -> None:
        """The ids must be new, and both ids and slots distinct."""
        self.count += len(ids)
        if 3 * self.count > len(self._cells) or 2 * (self.count + self._removed) > len(self._cells):
            old = self._cells.compress(self._cells[:, 1] >= 0, axis=0)
            size = max(1 << (3 * self.count).bit_length(), len(self._cells))
            self._cells, self._removed = np.full((size, 2), _EMPTY, dtype=np.int64), 0
            self._place(old[:, 0], old[:, 1])
        self._place(ids, slots)

    def remove(self, ids: Integers) -> None:
        """They must be there, and distinct."""
        self._search(ids, removes=True)
        self.count, self._removed = self.count - len(ids), self._removed + len(ids)

    def _search(self, ids: Integers, removes: bool) -> Integers:
        slots, pending, at = np.full(len(ids), _EMPTY), np.arange(len(ids)), self._first_cell(ids)
        while len(pending):
            cells = self._cells.take(at, axis=0)
            slots[pending] = found = cells[:, 1]
            is_other = (cells[:, 0] != ids) & (found != _EMPTY)
            if self._removed:
                is_other |= found == _REMOVED
            if removes:
                self._cells[at[~is_other], 1] = _REMOVED
            goes_on = np.flatnonzero(is_other)
            pending, ids, at = pending[goes_on], ids[goes_on], (at[goes_on] + 1) & (len(self._cells) - 1)
        return slots

    def _place(self, ids: Integers, slots: Integers) -> None:
        at, (cell_ids, cell_slots) = self._first_cell(ids), self._cells.T
        while len(ids):
            before = self._cells.take(at, axis=0)[:, 1]
            cell_slots[at] = np.where(before < 0, slots, before)  # Of those that want one cell, any one gets it.
            has_won = cell_slots[at] == slots
            won, lost = np.flatnonzero(has_won), np.flatnonzero(~has_won)
            cell_ids[at[won]] = ids[won]
            self._removed -= int(np.count_nonzero(before[won] == _REMOVED))
            ids, slots, at = ids[lost], slots[lost], (at[lost] + 1) & (len(self._cells) - 1)

    def _first_cell(self, ids: Integers) -> Integers:
        """Where each id's probing starts, by Fibonacci hashing, which spreads runs of ids evenly."""
        shift = np.uint64(65 - len(self._cells).bit_length())
        return ((ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> shift).view(np.int64)
