"""Moves weights and optimizer state between workers that see whole tensors, and the holders of their pieces.

They go one tensor at a time, and whole tensors can be kept in files, so no worker needs the memory for a model.
"""

import errno
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import IO, Any

import torch
from torch import Tensor

from paceline.checkpoint.pieces import Box
from paceline.data.nesting import map_leaves
from paceline.hybrid.world import World
from paceline.storage.folder import attempt
from paceline.tensors.entry import Entry
from paceline.tensors.replica import SharedState

Boxes = dict[int, Box]
"""By rank."""
Item = tuple[Tensor, tuple[dict[str, Any] | None, ...]]
"""A tensor, and each optimizer's state for it."""
_SPOOLED_FROM = 1 << 20


def item_of(state: SharedState, name: str) -> Item:
    """One tensor with its optimizer state."""
    return dense((state.weights[name], tuple(states.get(name) for states in state.optimizers)))


def dense(item: Item) -> Item:
    """Sparse state, such as an embedding's momentum, becomes dense, to be cut."""
    return item[0], map_leaves(lambda leaf: leaf.to_dense() if isinstance(leaf, Tensor) else leaf, item[1])


def scatter(
    world: World, source: int, entries: Sequence[Entry], boxes: Sequence[Boxes], whole: Callable[[str], Item]
) -> SharedState:
    """Sends each rank its box of each tensor, and gives this worker's, on the CPU. Only the source calls `whole`."""
    own = SharedState({}, [])
    for entry, wanted in zip(entries, boxes, strict=True):
        if world.rank == source:
            item = whole(entry.name)
            for rank, box in wanted.items():
                piece = _cut(item, entry, box)
                if rank == source:
                    put(own, entry.name, _on_cpu(piece, copy=True))
                else:
                    world.send(piece, rank)
        elif world.rank in wanted:
            put(own, entry.name, _on_cpu(world.receive(source)))
    return own


def gather(
    world: World, targets: dict[int, bool], entries: Sequence[Entry], boxes: Callable[[int, int], Boxes],
    piece: Callable[[str], Item],
) -> SharedState:  # fmt: skip
    """Joins the pieces on each target, in files where `targets` says so. The others get an empty state.

    `boxes` gives, for an entry's index and a target, one holder of each piece.
    """
    state = SharedState({}, [])
    for index, entry in enumerate(entries):
        for target, in_files in targets.items():
            holders = boxes(index, target)
            if world.rank == target:
                pieces = {rank: piece(entry.name) if rank == target else world.receive(rank) for rank in holders}
                put(state, entry.name, _joined(entry, holders, pieces, in_files))
            elif world.rank in holders:
                world.send(piece(entry.name), target)
    return state


def _cut(item: Item, entry: Entry, box: Box) -> Item:
    weight, states = map_leaves(lambda leaf: leaf[box] if _has_shape(leaf, entry.shape) else leaf, item)
    return weight.detach().to(entry.torch_dtype), states


def _joined(entry: Entry, boxes: Boxes, pieces: dict[int, Item], in_files: bool) -> Item:
    first = next(iter(pieces))
    weight, states = pieces[first]

    def join(value: Any, of: Callable[[Item], Tensor]) -> Any:
        if not _has_shape(value, weight.shape):
            return _on_cpu(value, copy=True)
        parts = [(boxes[rank], of(item)) for rank, item in pieces.items()]
        if in_files:
            return joined_in_file(entry.shape, value.dtype, parts)
        return _filled(torch.empty(entry.shape, dtype=value.dtype), parts)

    return join(weight, lambda item: item[0]), tuple(
        state and {key: join(value, lambda item: item[1][number][key]) for key, value in state.items()}  # type: ignore[index]  # noqa: B023
        for number, state in enumerate(states)
    )


def joined_in_file(shape: tuple[int, ...], dtype: torch.dtype, pieces: list[tuple[Box, Tensor]]) -> Tensor:
    """A mapping of a deleted file, whose pages the system can take back."""
    count = torch.Size(shape).numel()
    if count * dtype.itemsize < _SPOOLED_FROM:
        return _filled(torch.empty(shape, dtype=dtype), pieces)
    remedy = "Free some space there, or set TMPDIR to a disk with room for the model."
    with attempt(f"gather the model in {tempfile.gettempdir()}", remedy), tempfile.NamedTemporaryFile() as file:
        _reserve(file, count * dtype.itemsize)
        _filled(torch.from_file(file.name, True, count, dtype=dtype).view(shape), pieces)
        return torch.from_file(file.name, True, count, dtype=dtype).view(shape)


def _filled(whole: Tensor, pieces: list[tuple[Box, Tensor]]) -> Tensor:
    for box, piece in pieces:
        whole[box] = piece.detach()
    return whole


def _reserve(file: IO[bytes], size: int) -> None:
    """A full disk is an error now. In a mapping it would be SIGBUS later."""
    if hasattr(os, "posix_fallocate"):  # macOS lacks it
        try:
            os.posix_fallocate(file.fileno(), 0, size)
            return
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):  # and so do some file systems
                raise
    zeros = bytes(1 << 20)
    for start in range(0, size, len(zeros)):
        file.write(zeros[: size - start])
    file.flush()


def _has_shape(value: Any, shape: Sequence[int]) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0 and tuple(value.shape) == tuple(shape)


def _on_cpu(value: Any, copy: bool = False) -> Any:
    def moved(tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", copy=copy, memory_format=torch.contiguous_format)

    return map_leaves(lambda leaf: moved(leaf) if isinstance(leaf, Tensor) else leaf, value)


def put(state: SharedState, name: str, item: Item) -> None:
    """The reverse of `item_of`."""
    state.weights[name], states = item
    state.optimizers += [{} for _ in range(len(state.optimizers), len(states))]
    for by_name, own in zip(state.optimizers, states, strict=False):
        if own is not None:
            by_name[name] = dict(own)
