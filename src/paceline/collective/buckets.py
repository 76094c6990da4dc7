"""Scratch memory in which dense gradients are summed. The worker's own stay whole, in case it fails."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

BUCKET_BYTES = 16 << 20
"""It bounds one operation, so that each fits its timeout on a slow link."""


@dataclass
class Bucket:
    views: dict[int, Tensor]
    """Of the parameters that start in this bucket."""
    flat: Tensor
    """Complete once the views of this and all earlier buckets are filled."""


def make_buckets(parameters: Sequence[Tensor], indices: Sequence[int]) -> list[Bucket]:
    kinds: dict[tuple[torch.dtype, torch.device], list[int]] = {}
    for index in indices:
        kinds.setdefault((parameters[index].dtype, parameters[index].device), []).append(index)
    buckets = []
    for (dtype, device), members in kinds.items():
        flat = torch.empty(sum(parameters[index].numel() for index in members), dtype=dtype, device=device)
        size = BUCKET_BYTES // dtype.itemsize
        own = [Bucket({}, torch.view_as_real(part) if part.is_complex() else part) for part in flat.split(size)]
        start = 0
        for index in members:
            like = torch.empty_like(parameters[index], device="meta")  # Fused optimizers need equal strides.
            own[min(start // size, len(own) - 1)].views[index] = flat.as_strided(like.shape, like.stride(), start)
            start += like.numel()
        buckets += own
    return buckets
