"""Gives ids their places in a store's arrays, and for open ids says which have to go."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.tensors.row_sums import Integers, sort
from paceline.tensors.tables.index import Index
from paceline.tensors.tables.removals import Removals
from paceline.tensors.tables.rows import partition_of

_FREE = -1
"""As the last step of a slot that has no id."""


class IdSlots:
    """A slot never moves. Those that were given up are used again first, so arrays grow only with the ids held."""

    def __init__(self) -> None:
        self.index = Index()
        self.ids: Integers = np.empty(0, np.int64)
        self.last_steps: Integers = np.empty(0, np.int64)
        """For each slot, the table's step that last used it. The caller of `add` sets it."""
        self.removals = Removals()
        self.end = 0
        """No slot from here on has been used."""
        self._free: Integers = np.empty(0, np.int64)

    def add(self, ids: Integers) -> Integers:
        """Gives slots to ids that are new and distinct."""
        kept = max(len(self._free) - len(ids), 0)
        self._free, reused = self._free[:kept], self._free[kept:]
        start, self.end = self.end, self.end + len(ids) - len(reused)
        slots = np.concatenate([reused, np.arange(start, self.end)])
        self.ids, self.last_steps = with_room(self.ids, self.end), with_room(self.last_steps, self.end)
        self.ids[slots] = ids
        self.index.add(ids, slots)
        return slots

    def remove(self, slots: Integers, step: int) -> None:
        """Their ids are forgotten, at that step of the table."""
        self.removals.add(step, ids := self.ids[slots], self.index.count)
        self.index.remove(ids)
        self.last_steps[slots] = _FREE
        self._free = np.concatenate([self._free, slots])

    def is_free(self) -> NDArray[np.bool_]:
        """For each slot up to `end`."""
        mask = np.zeros(self.end, np.bool_)
        mask[self._free] = True
        return mask


class AgingSlots(IdSlots):
    """Each partition keeps its share of `capacity` ids: those used last, and among equals the greatest."""

    def __init__(self, partitions: int, capacity: int | None) -> None:
        super().__init__()
        self._partitions = np.empty(0, np.int16)
        self._sizes = np.zeros(partitions, np.int64)
        each, extra = divmod(capacity or 2**62, partitions)
        self._shares = each + (np.arange(partitions) < extra)
        self._queued = self._queued_steps = np.empty(0, np.int64)
        """The oldest slots of each partition in order, and their last steps then. One that was used since is passed."""
        self._heads, self._tails = np.zeros(partitions, np.int64), np.zeros(partitions, np.int64)

    def add(self, ids: Integers) -> Integers:
        """The caller sets their `last_steps`, to a later step than that of any `overflow` so far."""
        slots, partitions = super().add(ids), partition_of(ids, len(self._sizes))
        self._partitions = with_room(self._partitions, self.end)
        self._partitions[slots] = partitions
        self._sizes += np.bincount(partitions, minlength=len(self._sizes))
        return slots

    def remove(self, slots: Integers, step: int) -> None:
        """Their partitions gain room."""
        super().remove(slots, step)
        self._sizes -= np.bincount(self._partitions[slots], minlength=len(self._sizes))

    def older_than(self, step: int) -> Integers:
        """The slots that were last used before it."""
        last_steps = self.last_steps[: self.end]
        return np.flatnonzero((last_steps < step) & (last_steps != _FREE))

    def overflow(self) -> Integers:
        """The slots that have to go. The caller removes them."""
        excess = np.maximum(self._sizes - self._shares, 0)
        if (slots := self._take(excess)) is None:
            self._fill_queues(excess)
            slots = self._take(excess)
        assert slots is not None
        return slots

    def _take(self, wanted: Integers) -> Integers | None:
        """So many from each partition's queue, or None if one is too short."""
        taken = [np.empty(0, np.int64)]
        while wanted.any():
            if (self._heads + wanted > self._tails).any():
                return None
            partitions = np.repeat(np.arange(len(wanted)), wanted)
            places = np.arange(len(partitions)) + (self._heads - wanted.cumsum() + wanted)[partitions]
            self._heads += wanted
            slots = self._queued[places]
            was_used = self.last_steps[slots] != self._queued_steps[places]
            taken.append(slots[~was_used])
            wanted = np.bincount(partitions[was_used], minlength=len(wanted))
        return np.concatenate(taken)

    def _fill_queues(self, wanted: Integers) -> None:
        """With the slots that are older than the mean, if they are enough. They last for many steps."""
        slots = np.flatnonzero(self.last_steps[: self.end] != _FREE)
        last_steps = self.last_steps[slots]
        older = slots.compress(last_steps <= last_steps.mean())
        if (np.bincount(self._partitions[older], minlength=len(wanted)) >= wanted).all():
            slots = older
        slots = slots[self.ids[slots].argsort()]
        partitions, last_steps = self._partitions[slots].astype(np.int64), self.last_steps[slots]
        _, order = sort(partitions * (last_steps.max() + 1) + last_steps)
        self._queued, self._queued_steps = slots[order], last_steps[order]
        lengths = np.bincount(partitions, minlength=len(wanted))
        self._heads, self._tails = lengths.cumsum() - lengths, lengths.cumsum()


def with_room(array: NDArray[Any], count: int) -> NDArray[Any]:
    """The array itself, or a copy with room for twice `count`. The unused half costs nothing until it is written."""
    if count <= len(array):
        return array
    grown = np.empty(2 * count, array.dtype)
    grown[: len(array)] = array
    return grown
