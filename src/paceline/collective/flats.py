"""Lays the gradients of many parameters end to end, so that they can be summed in parts of any size."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

Piece = tuple[int, int, int]
"""A parameter, and a range of its elements in the order of its memory."""


@dataclass
class Flat:
    """One buffer that holds the gradients of all parameters of one dtype and device."""

    tensor: Tensor
    views: dict[int, Tensor]
    """By parameter, with its strides, which fused optimizers need."""

    def parts(self, count: int) -> list[tuple[Tensor, list[Piece]]]:
        """Cuts the buffer into `count` even parts, each with the ranges of the parameters that lie in it."""
        indices, ends = list(self.views), [0, *accumulate(view.numel() for view in self.views.values())]
        parts = []
        for start, stop in pairwise(len(self.tensor) * part // max(count, 1) for part in range(count + 1)):
            pieces = [
                (indices[at], max(start - ends[at], 0), min(stop, ends[at + 1]) - ends[at])
                for at in range(bisect_right(ends, start) - 1, min(bisect_right(ends, stop - 1), len(indices)))
            ]
            parts.append((self.tensor[start:stop], pieces))
        return parts


def make_flats(parameters: Sequence[Tensor], indices: Sequence[int], has_memory: bool = True) -> list[Flat]:
    """Uninitialized buffers for the parameters at `indices`; or only their layout, on the meta device."""
    kinds: dict[tuple[torch.dtype, torch.device], list[int]] = {}
    for index in indices:
        kinds.setdefault((parameters[index].dtype, parameters[index].device), []).append(index)
    flats = []
    for (dtype, device), members in kinds.items():
        count = sum(parameters[index].numel() for index in members)
        tensor = torch.empty(count, dtype=dtype, device=device if has_memory else "meta")
        views = {}
        start = 0
        for index in members:
            like = torch.empty_like(parameters[index], device="meta")
            views[index] = tensor.as_strided(like.shape, like.stride(), start)
            start += like.numel()
        flats.append(Flat(tensor, views))
    return flats


def elements(tensor: Tensor, start: int, stop: int) -> Tensor:
    """A range of a dense tensor's elements, in the order of its memory."""
    return tensor.as_strided((stop - start,), (1,), tensor.storage_offset() + start)
