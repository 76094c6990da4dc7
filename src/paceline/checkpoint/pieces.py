"""Tensors that several writers save, each its own boxes, and the outline by which the saver knows of them.

A writer takes its state `apart`: the pieces go into its own files, and the outline, which is small, to the saver.
The saver joins the outlines into a state in which a `PiecedTensor` stands for each such tensor.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from paceline.errors import CheckpointError
from paceline.storage.folder import Folder
from paceline.storage.manifest import File
from paceline.tensors.entry import dtype_name
from paceline.tensors.replica import SharedState

TAG = "paceline.pieces"
Box = tuple[slice, ...]
Bounds = list[tuple[int, int]]
"""Where a box starts and stops, on every axis."""


@dataclass(frozen=True)
class Piece:
    """The `values` of `whole[box]`, where `whole` has this `shape`. The box `()` is all of it."""

    values: Tensor
    shape: Sequence[int]
    box: Box = ()

    @property
    def bounds(self) -> Bounds:
        """Raises unless the values fill the box."""
        slices = [*self.box, *[slice(None)] * (len(self.shape) - len(self.box))]
        ranges = [range(size)[part] for part, size in zip(slices, self.shape, strict=True)]
        if any(axis.step != 1 for axis in ranges) or tuple(map(len, ranges)) != self.values.shape:
            raise ValueError(f"Values of {list(self.values.shape)} do not fill {self.box} of {list(self.shape)}.")
        return [(axis.start, axis.start + len(axis)) for axis in ranges]


@dataclass
class Part:
    """One writer's pieces, by their keys in its files."""

    weights: dict[str, Piece]
    state: dict[str, Piece]


class PieceWriters(ABC):
    """The writers of one checkpoint's pieces, as `write` sees them."""

    folder_name: str | None = None
    """Of the checkpoint's folder, if they have begun to write there."""

    @abstractmethod
    def save_to(self, folder: Folder) -> dict[str, File]:
        """Their files, once all are in `folder`."""


@dataclass(frozen=True, eq=False)
class PiecedTensor:
    """Stands for a tensor in what is saved. Its values are with `writers`, and cannot be read through it."""

    key: str
    writers: PieceWriters


def map_values(value: Any, change: Callable[[Any, str], Any], path: str = "") -> Any:
    """A copy of nested dicts, lists and tuples, in which `change` has been given each other value and its path."""
    prefix = f"{path}/" if path else ""
    if type(value) is dict and TAG not in value:
        return {key: map_values(item, change, f"{prefix}{key}") for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_values(item, change, f"{prefix}{at}") for at, item in enumerate(value))
    return change(value, path)


def is_reference(value: Any) -> bool:
    """Whether it takes the place of a tensor that is in pieces, in an outline or a checkpoint."""
    return type(value) is dict and TAG in value


def apart(state: SharedState) -> tuple[Any, Part]:
    """The outline, which has all values but the pieces, and the pieces. Nothing is copied."""
    part = Part({}, {})

    def outline(value: Any, pieces: dict[str, Piece]) -> Any:
        def refer(piece: Any, key: str) -> Any:
            if not isinstance(piece, Piece):
                return piece
            pieces[key] = piece
            return {TAG: key, "whole": (dtype_name(piece.values.dtype), list(piece.shape)), "boxes": [piece.bounds]}

        return map_values(value, refer)

    return [outline(state.weights, part.weights), outline(state.optimizers, part.state)], part


def with_values(pieces: dict[str, Piece], values: Iterable[Tensor]) -> dict[str, Piece]:
    """The same boxes with other values, such as copies."""
    return {key: replace(piece, values=new) for (key, piece), new in zip(pieces.items(), values, strict=True)}


def joined(outlines: Sequence[Any], writers: PieceWriters) -> SharedState:
    """The state of all writers. Of a value that is no piece, the first writer's counts."""

    def stand_in(value: Any, _: str) -> Any:
        if not is_reference(value):
            return value
        if flaw := flaw_in(value["whole"][1], value["boxes"]):
            raise CheckpointError(f"The pieces of {value[TAG]} {flaw}, so no checkpoint can hold them. Use allreduce.")
        return PiecedTensor(value[TAG], writers)

    return SharedState(*map_values(_merged(list(outlines)), stand_in))


def writers_of(value: Any) -> PieceWriters | None:
    """Those of the `PiecedTensor`s in nested `value`, if it has any."""
    items: list[Any] = []
    map_values(value, lambda item, _: items.append(item))
    return next((item.writers for item in items if isinstance(item, PiecedTensor)), None)


def with_references(value: Any) -> Any:
    """Nested `value` as a checkpoint stores it."""
    return map_values(value, lambda item, _: {TAG: item.key} if isinstance(item, PiecedTensor) else item)


def flaw_in(shape: Sequence[int], boxes: Sequence[Bounds]) -> str:
    """Why the boxes do not make up a tensor of this shape; empty if they do."""
    if not all(0 <= a <= b <= size for box in boxes for (a, b), size in zip(box, shape, strict=True)):
        return "reach beyond it"
    if len(boxes) > 1:
        starts, stops = torch.tensor(boxes, device="cpu").view(len(boxes), len(shape), 2).unbind(2)
        meet = (starts[:, None].maximum(starts) < stops[:, None].minimum(stops)).all(2)
        if meet.triu(1).any():
            return "overlap"
    return "" if sum(math.prod(b - a for a, b in box) for box in boxes) == math.prod(shape) else "are incomplete"


def _merged(values: list[Any]) -> Any:
    first = values[0]
    if references := [value for value in values if is_reference(value)]:
        if len(references) < len(values) or any(value["whole"] != first["whole"] for value in values):
            raise CheckpointError(f"The writers disagree on what {references[0][TAG]} is. Use allreduce.")
        return first | {"boxes": [box for value in values for box in value["boxes"]]}
    if all(type(value) is dict for value in values):
        by_key: dict[Any, list[Any]] = {}
        for key, item in (pair for value in values for pair in value.items()):
            by_key.setdefault(key, []).append(item)
        return {key: _merged(items) for key, items in by_key.items()}
    if type(first) in (list, tuple) and all(type(value) is type(first) for value in values):
        length = max(map(len, values))
        return type(first)(_merged([value[at] for value in values if at < len(value)]) for at in range(length))
    return first
