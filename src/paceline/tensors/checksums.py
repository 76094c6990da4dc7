"""Hashes of a part of a tensor, by which replicas are compared."""

import ctypes

import torch
import xxhash
from torch import Tensor, nn

from paceline.tensors import pieces, tree

_PRIME = 16_777_213
"""The largest below 2**24, so float32 holds a remainder. It divides no power of two, so any flipped bit shows."""
_WORDS = {1: torch.uint8, 2: torch.int16}
_AT_ONCE = 1 << 18


def update(hasher: xxhash.xxh3_64, tensor: Tensor, start: int, stop: int) -> None:
    """Adds these elements, in row-major order."""
    width, stop = tensor.element_size(), min(stop, tensor.numel())
    is_plain = type(tensor) in (nn.Parameter, Tensor) and tensor.is_cpu and tensor.is_contiguous()
    for at in range(start * width, stop * width, _AT_ONCE):
        end = min(at + _AT_ONCE, stop * width)
        # A NumPy view would take longer for a small tensor, and its storage could never be resized again.
        hasher.update(ctypes.string_at(tensor.data_ptr() + at, end - at) if is_plain else pieces.read(tensor, at, end))


def of_blocks(tensor: Tensor, blocks: int) -> list[int]:
    """One hash for each of so many runs of elements; fewer if it has fewer elements."""
    count, hashes = tensor.numel(), []
    blocks = min(blocks, count)
    for block in range(blocks):
        update(hasher := xxhash.xxh3_64(), tensor, count * block // blocks, count * (block + 1) // blocks)
        hashes.append(hasher.intdigest())
    return hashes


def on_device(tensor: Tensor, start: int, stop: int) -> Tensor:
    """A checksum of these elements that the host need not wait for, as a number for `Readings`."""
    part = tree.bytes_of(pieces.elements(tensor.detach(), start, min(stop, tensor.numel())).contiguous())
    words = part.view(_WORDS.get(tensor.element_size(), torch.int32))
    return (words.sum(dtype=torch.int64) % _PRIME).float()
