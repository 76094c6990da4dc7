"""The rows of a table with open ids: only an applied update admits an id, and rows go by age and by number.

Every decision is about one partition, and depends only on the updates so far. So it is the same on any servers.
"""

import numpy as np
import torch
from torch import Tensor, optim

from paceline.tensors.row_sums import Integers, gather, gather_or_zeros
from paceline.tensors.tables.admission import Admission
from paceline.tensors.tables.rows import LAST_STEP, RowBlock, Rows, Spec
from paceline.tensors.tables.slots import AgingSlots
from paceline.tensors.tables.store import RowStore
from paceline.tensors.tables.updates import GroupOptions

_SWEEPS = 8
"""In each `ttl_steps`. In between, a row that has expired keeps its memory, and counts as absent."""


class OpenRowStore(RowStore):
    """`store_for` makes one for a spec with open ids."""

    _slots: AgingSlots

    def __init__(self, spec: Spec, steps: int = 0) -> None:
        super().__init__(spec, steps, AgingSlots(spec.partitions, spec.max_rows))
        self._admission = Admission(spec)

    def read(self, ids: Tensor, keep: bool = False) -> Tensor:
        slots = self._slots.index.find(ids.numpy())
        return gather_or_zeros(self._values, slots, (slots >= 0) & ~self._has_expired(slots))

    def write(self, piece: RowBlock) -> None:
        if piece.is_of_counts:
            self._renew_lineage()
            self._admission.write(piece)
            return
        state = dict(piece.state)
        last_steps = state.pop(LAST_STEP).numpy() if LAST_STEP in state else self.steps
        slots = self._slots_for(piece.ids, fill=False)
        self._write(slots, piece.values, state)
        self._slots.last_steps[slots.numpy()] = last_steps

    def update(
        self, gradient: Tensor, kind: type[optim.Optimizer], options: GroupOptions, examples: Tensor | None = None
    ) -> None:
        assert (examples is not None) == (self.spec.admit_after > 1)
        ids, oldest = gradient.indices()[0].numpy(), self._oldest
        slots = self._slots.index.find(ids)
        if (has_expired := self._has_expired(slots)).any():
            self._remove(slots[has_expired])
            slots[has_expired] = -1
        present, absent = np.flatnonzero(slots >= 0), np.flatnonzero(slots < 0)
        values = gather(gradient.values(), torch.from_numpy(present))
        self._step(torch.from_numpy(slots[present]), values, kind, options)
        if examples is not None:
            counts = examples.numpy()[absent].astype(np.int64)
            absent = absent[self._admission.count(ids[absent], counts, self.steps, oldest)]
        admitted = self._add(torch.from_numpy(ids[absent]), fill=True)
        self._slots.last_steps[admitted] = self.steps
        if len(overflow := self._slots.overflow()):
            self._remove(overflow)
        if self.spec.ttl_steps and self.steps % -(-self.spec.ttl_steps // _SWEEPS) == 0:
            self._remove(self._slots.older_than(self._oldest))

    def frozen(self) -> Rows:
        if self.spec.ttl_steps:
            self._remove(self._slots.older_than(self._oldest))
        return self._snapshot(self._admission.frozen(self.steps, self._oldest))

    def piece(self, slots: Tensor) -> RowBlock:
        block = super().piece(slots)
        block.state[LAST_STEP] = torch.from_numpy(self._slots.last_steps[slots.numpy()])
        return block

    @property
    def _oldest(self) -> int:
        """The earliest step whose rows have not expired."""
        return max(self.steps + 1 - self.spec.ttl_steps, 0) if self.spec.ttl_steps else 0

    def _has_expired(self, slots: Integers) -> np.ndarray:
        if not (self._oldest and self._slots.end):
            return np.zeros(len(slots), np.bool_)
        has_expired: np.ndarray = (slots >= 0) & (self._slots.last_steps[slots.clip(min=0)] < self._oldest)
        return has_expired


def store_for(spec: Spec, steps: int = 0) -> RowStore:
    """An empty store of the kind that `spec` needs."""
    return OpenRowStore(spec, steps) if spec.is_open else RowStore(spec, steps)


def store_of(rows: Rows) -> RowStore:
    """A store with a copy of `rows`."""
    rows = rows.frozen()
    store = store_for(rows.spec, rows.steps)
    for block in rows.blocks():
        store.write(block)
    return store
