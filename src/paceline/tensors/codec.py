"""Tensors as raw bytes: laid out side by side in one block, or as a stream of chunks."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from paceline.errors import UsageError
from paceline.tensors import tree
from paceline.tensors.entry import Entry, dtype_name, dtype_named

CHUNK = 1 << 20
"""Frames of this size travel as fast as on a raw socket; one of 32 MiB is three times slower."""
_ALIGNMENT = 64
_MAX_DIMENSIONS = 64
_WRONG_SIZE = "A message's tensors are not of the size that its header states."


class Packed(Struct, array_like=True):
    """Nested state without its tensors' bytes, which follow as chunks."""

    structure: bytes
    tensors: dict[str, tuple[str, tuple[int, ...]]]


def block_size(entries: Iterable[Entry]) -> int:
    """The bytes that `views` needs for these tensors, each aligned. It is never 0."""
    return sum(_aligned(entry.nbytes) for entry in entries) or _ALIGNMENT


def views(block: Tensor | memoryview, entries: Iterable[Entry]) -> list[Tensor]:
    """Tensors for `entries` that lie side by side in `block`, and share its memory."""
    raw = block if isinstance(block, Tensor) else torch.frombuffer(block, dtype=torch.uint8)
    tensors, start = [], 0
    for entry in entries:
        tensors.append(raw[start : start + entry.nbytes].view(entry.torch_dtype).view(entry.shape))
        start += _aligned(entry.nbytes)
    return tensors


def chunks(tensor: Tensor) -> list[memoryview]:
    """The memory of a contiguous CPU tensor, in views of up to `CHUNK` bytes to read or write."""
    if not tensor.numel():
        return []
    data = tensor.detach().view(-1).view(torch.uint8).numpy().data
    return [data[start : start + CHUNK] for start in range(0, len(data), CHUNK)]


def byte_chunks(data: bytes) -> list[memoryview]:
    """`data` in views of up to `CHUNK` bytes."""
    return [memoryview(data)[start : start + CHUNK] for start in range(0, len(data), CHUNK)]


def take_bytes(frames: Iterator[Any], length: int) -> bytes:
    """Joins the frames that `byte_chunks` made of `length` bytes. If some are missing, the result is short."""
    return b"".join(islice(frames, max(-(-length // CHUNK), 0)))


def fill(targets: Iterable[memoryview], frames: Iterator[Any]) -> None:
    """Copies the next frames into `targets`. Received frames may be misaligned, so they are not used in place."""
    for target in targets:
        source = memoryview(next(frames, b""))
        if source.nbytes != target.nbytes:
            raise UsageError(_WRONG_SIZE)
        target[:] = source


def receive(dtype: torch.dtype, shape: Sequence[int], frames: Iterator[Any]) -> Tensor:
    """A tensor from the next frames. It allocates only once they have proved to be as large as `shape` says."""
    if len(shape) > _MAX_DIMENSIONS or min(shape, default=0) < 0 or math.prod(size or 1 for size in shape) >= 2**59:
        raise UsageError(f"A message states a shape that no tensor can have: {list(shape[:8])}.")
    if dtype_name(dtype).startswith("q"):
        raise UsageError(f"A message states the quantized {dtype}, which is never sent.")
    size = math.prod(shape) * dtype.itemsize
    taken = list(islice(frames, -(-size // CHUNK)))
    if sum(memoryview(frame).nbytes for frame in taken) != size:
        raise UsageError(_WRONG_SIZE)
    tensor = torch.empty(tuple(shape), dtype=dtype)
    fill(chunks(tensor), iter(taken))
    return tensor


def pack(value: Any) -> tuple[Packed, list[memoryview]]:
    """Nested state as a header and the chunks that follow it. The chunks may be `value`'s own memory."""
    structure, tensors = tree.flatten(value)
    specs = {key: (dtype_name(tensor.dtype), tuple(tensor.shape)) for key, tensor in tensors.items()}
    return Packed(structure, specs), [chunk for tensor in tensors.values() for chunk in chunks(tensor)]


def unpack(packed: Packed, frames: Iterable[Any]) -> Any:
    """The state that `pack` was given, from its header and its chunks."""
    stream = iter(frames)
    tensors = {key: receive(dtype_named(dtype), shape, stream) for key, (dtype, shape) in packed.tensors.items()}
    return tree.unflatten(packed.structure, tensors)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
