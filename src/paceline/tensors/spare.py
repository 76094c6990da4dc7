"""Memory for a copy that is about to be made, faulted in beforehand: that takes far longer than the copy."""

import mmap
import threading
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

LEAST = 1 << 20
"""The fewest bytes worth preparing. Smaller tensors come from memory that the allocator has at hand."""


class Spare:
    """Memory that a thread allocates before a snapshot. A replica and a shard each hold one, for `tree.detach`."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._blocks: dict[int, list[Tensor]] = {}
        """By size in bytes. Only the thread touches them until it is joined."""

    def prepare(self, tensors: Iterable[object]) -> None:
        """Starts to allocate a block for each large dense tensor, unless it has started since the last `drop`."""
        sizes = [
            t.nbytes for t in tensors if isinstance(t, Tensor) and not (t.is_sparse or t.is_meta) and t.nbytes >= LEAST
        ]
        if sizes and self._thread is None:
            self._thread = threading.Thread(target=self._fault_in, args=(sizes,), name="paceline-spare")
            self._thread.start()

    def like(self, tensor: Tensor) -> Tensor:
        """An uninitialized, contiguous CPU tensor like this one, in a prepared block if there is one."""
        if self._thread:
            self._thread.join()
        ready = self._blocks.get(tensor.nbytes)
        block = ready.pop() if ready else _block(tensor.nbytes)
        return block.view(tensor.dtype).view(tensor.shape).detach()

    def drop(self) -> None:
        """Joins the thread, and frees the blocks that were not used."""
        if self._thread:
            self._thread.join()
        self._thread, self._blocks = None, {}

    def _fault_in(self, sizes: list[int]) -> None:
        for size in sizes:
            block = _block(size)
            block.numpy()[:: mmap.PAGESIZE] = 0
            self._blocks.setdefault(size, []).append(block)


def _block(size: int) -> Tensor:
    return torch.from_numpy(np.empty(size, np.uint8))  # NumPy asks for huge pages, and torch does not.
