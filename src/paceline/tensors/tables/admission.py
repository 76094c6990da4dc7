"""Counts the examples in which an open id has been seen, until it has earned a row."""

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.tensors.row_sums import Integers
from paceline.tensors.tables.rows import COUNT, LAST_STEP, RowBlock, Spec
from paceline.tensors.tables.slots import AgingSlots, with_room
from paceline.tensors.tables.store import Counts

MOST_COUNTS = 1 << 22
"""Of a whole table. One with fewer `max_rows` keeps as many counts as rows."""
_IN_A_BLOCK = 1 << 19


class Admission:
    """An `OpenRowStore`'s. Counts expire and are evicted as rows are."""

    def __init__(self, spec: Spec) -> None:
        self._needed = spec.admit_after
        self._slots = AgingSlots(spec.partitions, min(spec.max_rows or MOST_COUNTS, MOST_COUNTS))
        self._counts: Integers = np.empty(0, np.int64)

    def count(self, ids: Integers, examples: Integers, step: int, oldest: int) -> NDArray[np.bool_]:
        """For the distinct ids of an update that have no row: which get one. Counts from before `oldest` are void."""
        slots = self._slots.index.find(ids)
        known = np.flatnonzero(slots >= 0)
        known = known[self._slots.last_steps[slots[known]] >= oldest]
        counts = examples.copy()
        counts[known] += self._counts[slots[known]]
        is_admitted = counts >= self._needed
        self._slots.remove(slots[is_admitted & (slots >= 0)], step)
        waiting = np.flatnonzero(~is_admitted)
        self._set(ids[waiting], slots[waiting], counts[waiting], step)
        self._slots.remove(self._slots.overflow(), step)
        return is_admitted

    def write(self, block: RowBlock) -> None:
        """Takes in one that `frozen` gave."""
        ids, counts, last_steps = block.ids.numpy(), block.state[COUNT].numpy(), block.state[LAST_STEP].numpy()
        self._set(ids, self._slots.index.find(ids), counts, last_steps)

    def frozen(self, step: int, oldest: int) -> Counts:
        """A copy of the counts as they are now. It drops those from before `oldest`."""
        self._slots.remove(self._slots.older_than(oldest), step)
        slots = np.flatnonzero(~self._slots.is_free())
        columns = (self._slots.ids[slots], self._counts[slots], self._slots.last_steps[slots])
        parts = zip(*(torch.from_numpy(column).split(_IN_A_BLOCK) for column in columns), strict=True)
        blocks = (
            RowBlock(ids, torch.empty(len(ids), 0, dtype=torch.float32), {COUNT: counts, LAST_STEP: last_steps})
            for ids, counts, last_steps in parts
            if len(ids)
        )
        return Counts(blocks, self._slots.removals.entries(), self._slots.removals.since)

    def _set(self, ids: Integers, slots: Integers, counts: Integers, last_steps: Integers | int) -> None:
        new = np.flatnonzero(slots < 0)
        slots[new] = self._slots.add(ids[new])
        self._counts = with_room(self._counts, self._slots.end)
        self._counts[slots], self._slots.last_steps[slots] = counts, last_steps
