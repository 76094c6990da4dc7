"""Remembers which ids a store has lost lately, so that a delta checkpoint can name them."""

from collections import deque

import numpy as np
import torch

from paceline.tensors.row_sums import Integers
from paceline.tensors.tables.rows import COUNT, REMOVED, RowBlock

_OVERHEAD = 32
"""What an entry costs beside its ids, counted in ids."""
_LEAST_ROOM = 1 << 16
_IN_A_BLOCK = 1 << 20

Entries = list[tuple[int, Integers]]
"""Ids, each with the table's step at which they went."""


class Removals:
    """It forgets the oldest once it has more ids than the store, since a delta would then gain little."""

    def __init__(self) -> None:
        self.since = 0
        """All that went after this step are known."""
        self._entries: deque[tuple[int, Integers]] = deque()
        self._size = 0

    def add(self, step: int, ids: Integers, held: int) -> None:
        """`held` is the number of ids that the store has."""
        if len(ids):
            self._entries.append((step, ids))
            self._size += len(ids) + _OVERHEAD
        while self._size > max(held, _LEAST_ROOM):
            self.since, forgotten = self._entries.popleft()
            self._size -= len(forgotten) + _OVERHEAD

    def entries(self) -> Entries:
        """As they are now."""
        return list(self._entries)


def removal_blocks(entries: Entries, since: int, are_counts: bool) -> list[RowBlock]:
    """The ids that went after the step `since`."""
    if not (later := [ids for step, ids in entries if step > since]):
        return []
    blocks = []
    for ids in torch.from_numpy(np.unique(np.concatenate(later))).split(_IN_A_BLOCK):
        marks = {name: ids.new_empty(len(ids), 0) for name in ([REMOVED, COUNT] if are_counts else [REMOVED])}
        blocks.append(RowBlock(ids, torch.empty(len(ids), 0, dtype=torch.float32), marks))
    return blocks
