"""Tensors as raw bytes: laid out side by side in one block, or as a stream of chunks."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from paceline.errors import UsageError
from paceline.tensors import tree
from paceline.tensors.inventory import Entry, dtype_name, dtype_named

CHUNK = 1 << 20
"""Frames of this size travel as fast as on a raw socket; one of 32 MiB is three times slower."""
_ALIGNMENT = 64


class Packed(Struct, array_like=True):
    """Nested state without its tensors' bytes, which follow as chunks."""

    structure: bytes
    tensors: dict[str, tuple[str, tuple[int, ...]]]


def block_size(entries: Iterable[Entry]) -> int:
    return sum(_aligned(entry.nbytes) for entry in entries) or _ALIGNMENT


def views(block: Tensor | memoryview, entries: Iterable[Entry]) -> list[Tensor]:
    raw = block if isinstance(block, Tensor) else torch.frombuffer(block, dtype=torch.uint8)
    tensors, start = [], 0
    for entry in entries:
        tensors.append(raw[start : start + entry.nbytes].view(entry.torch_dtype).view(entry.shape))
        start += _aligned(entry.nbytes)
    return tensors


def chunks(tensor: Tensor) -> list[memoryview]:
    """The memory of a contiguous CPU tensor, for reading or writing."""
    if not tensor.numel():
        return []
    data = tensor.detach().view(-1).view(torch.uint8).numpy().data
    return [data[start : start + CHUNK] for start in range(0, len(data), CHUNK)]


def fill(targets: Iterable[memoryview], frames: Iterator[Any]) -> None:
    """Copies the next frames into `targets`. Received frames may be misaligned, so they are not used in place."""
    for target in targets:
        source = memoryview(next(frames, b""))
        if source.nbytes != target.nbytes:
            raise UsageError("A message's tensors are not of the size that its header states.")
        target[:] = source


def receive(dtype: torch.dtype, shape: Sequence[int], frames: Iterator[Any]) -> Tensor:
    tensor = torch.empty(tuple(shape), dtype=dtype)
    fill(chunks(tensor), frames)
    return tensor


def pack(value: Any) -> tuple[Packed, list[memoryview]]:
    structure, tensors = tree.flatten(value)
    specs = {key: (dtype_name(tensor.dtype), tuple(tensor.shape)) for key, tensor in tensors.items()}
    return Packed(structure, specs), [chunk for tensor in tensors.values() for chunk in chunks(tensor)]


def unpack(packed: Packed, frames: Iterable[Any]) -> Any:
    stream = iter(frames)
    tensors = {key: receive(dtype_named(dtype), shape, stream) for key, (dtype, shape) in packed.tensors.items()}
    return tree.unflatten(packed.structure, tensors)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
