"""A hash table from a row's id to its slot, which looks a whole array of ids up at once."""

import numpy as np

from paceline.tensors.row_sums import Integers

_EMPTY = -1


class Index:
    """Where a `RowStore` keeps each id's row. Slots count up from 0 and never move.

    It uses open addressing with linear probing, and is at most a third full.
    """

    def __init__(self) -> None:
        self.count = 0
        self._cells = np.full((1024, 2), _EMPTY, dtype=np.int64)  # An id beside its slot: one cache line.

    def find(self, ids: Integers) -> Integers:
        """The slots, and -1 for ids that have none."""
        slots, pending, at = np.full(len(ids), _EMPTY), np.arange(len(ids)), self._first_cell(ids)
        while len(pending):
            cells = self._cells.take(at, axis=0)
            slots[pending] = cells[:, 1]
            goes_on = np.flatnonzero((cells[:, 0] != ids) & (cells[:, 0] != _EMPTY))
            pending, ids, at = pending[goes_on], ids[goes_on], (at[goes_on] + 1) & (len(self._cells) - 1)
        return slots

    def add(self, ids: Integers) -> Integers:
        """Gives the next slots to `ids`, which must be new and distinct."""
        slots = np.arange(self.count, self.count + len(ids))
        self.count += len(ids)
        if 3 * self.count > len(self._cells):
            old = self._cells[self._cells[:, 0] != _EMPTY]
            self._cells = np.full((1 << (3 * self.count).bit_length(), 2), _EMPTY, dtype=np.int64)
            self._place(old[:, 0], old[:, 1])
        self._place(ids, slots)
        return slots

    def _place(self, ids: Integers, slots: Integers) -> None:
        at = self._first_cell(ids)
        while len(ids):
            free = self._cells[at, 0] == _EMPTY
            self._cells[at[free], 0] = ids[free]  # Of those that want one cell, any one gets it.
            won = self._cells[at, 0] == ids
            self._cells[at[won], 1] = slots[won]
            ids, slots, at = ids[~won], slots[~won], (at[~won] + 1) & (len(self._cells) - 1)

    def _first_cell(self, ids: Integers) -> Integers:
        """Where each id's probing starts, by Fibonacci hashing, which spreads runs of ids evenly."""
        shift = np.uint64(65 - len(self._cells).bit_length())
        return ((ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> shift).view(np.int64)
