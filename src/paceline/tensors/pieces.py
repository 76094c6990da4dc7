"""Reads and writes a tensor's bytes a bounded piece at a time, whatever its device and strides."""

import math

import torch
import xxhash
from torch import Tensor

from paceline.tensors import tree
from paceline.tensors.codec import CHUNK


def ranges(size: int) -> list[tuple[int, int]]:
    """The starts and ends of the pieces of `size` bytes. No element is cut."""
    return [(start, min(start + CHUNK, size)) for start in range(0, size, CHUNK)]


def read(tensor: Tensor, start: int, end: int) -> memoryview:
    """These bytes, in row-major order. They are the tensor's own memory if it is contiguous and on the CPU."""
    width = tensor.element_size()
    return tree.bytes_of(tree.packed(elements(tensor, start // width, end // width))).numpy().data


def write(tensor: Tensor, start: int, data: memoryview) -> None:
    """Copies `data` into a contiguous tensor, from its byte `start` on."""
    target = tree.bytes_of(tensor)[start : start + data.nbytes]
    if target.is_cpu:
        target.numpy().data[:] = data
    else:
        target.copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8))


def digest(tensor: Tensor) -> bytes:
    """Equal for tensors with the same bytes."""
    hasher = xxhash.xxh3_128()
    is_one_block = tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes
    for start, end in [(0, tensor.nbytes)] if is_one_block else ranges(tensor.nbytes):
        hasher.update(read(tensor, start, end))
    return hasher.digest()


def elements(tensor: Tensor, start: int, end: int) -> Tensor:
    """At most the rows that these elements lie in are copied."""
    if tensor.is_contiguous() or tensor.ndim == 1:
        return tensor.view(-1)[start:end]
    row = math.prod(tensor.shape[1:])
    first, last = start // row, (end - 1) // row
    start, end = start - first * row, end - first * row
    if first == last:
        return elements(tensor[first], start, end)
    return tensor[first : last + 1].reshape(-1)[start:end]
