"""Operations that are the same under `allreduce` and under `Hybrid`."""

from collections.abc import Callable

import torch
from torch import Tensor


def gather_bytes(data: bytes, all_gather: Callable[[Tensor], list[Tensor]]) -> list[bytes]:
    """Every rank's bytes, in rank order. `all_gather` needs tensors of one size, so the sizes go first."""
    sizes = [int(size) for size in all_gather(torch.tensor([len(data)]))]
    parts = all_gather(torch.frombuffer(bytearray(data.ljust(max(*sizes, 1))), dtype=torch.uint8))
    return [part[:size].numpy().tobytes() for part, size in zip(parts, sizes, strict=True)]


def cost_of_sum(tensor: Tensor, ranks: int) -> int:
    """The bytes that each rank sends in a ring all-reduce of this tensor."""
    return 2 * (tensor.values() if tensor.is_sparse else tensor).nbytes * (ranks - 1) // ranks
