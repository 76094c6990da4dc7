"""Spreads a model over shards by bytes, and cuts and joins the tensors that are too large for one."""

from collections.abc import Container, Sequence
from typing import Any

import torch
from msgspec import Struct, structs
from torch import Tensor

from paceline.tensors import rules
from paceline.tensors.entry import Entry


class TensorPart(Struct, frozen=True, array_like=True):
    """What a shard holds of one tensor: all of it, or a range of rows. `entry` has the part's own shape."""

    index: int
    entry: Entry
    rows: tuple[int, int] | None = None

    def of(self, tensor: Tensor) -> Tensor:
        """This part of a tensor that has the shape of the whole; a view, if the tensor is dense."""
        if self.rows is None:
            return tensor
        start, stop = self.rows
        if not tensor.is_sparse:
            return tensor[start:stop]
        tensor = tensor.coalesce()
        first, last = torch.searchsorted(tensor.indices()[0], torch.tensor(self.rows, device=tensor.device)).tolist()
        indices = tensor.indices()[:, first:last].clone()
        indices[0] -= start
        return rules.sparse(indices, tensor.values()[first:last], self.entry.shape)

    def of_state(self, state: dict[str, Any], whole: Entry) -> dict[str, Any]:
        """An optimizer's state for this part. Values without the tensor's shape, such as counts, pass whole."""
        return {key: self.of(value) if _has_shape(value, whole) else value for key, value in state.items()}


def place(entries: Sequence[Entry], shards: int, cuttable: Container[int]) -> list[list[TensorPart]]:
    """Each shard's parts. It cuts what exceeds half a fair share, then gives the largest left to the lightest shard."""
    limit = sum(entry.nbytes for entry in entries) / shards / 2
    pieces = []
    for index, entry in enumerate(entries):
        parts = min(shards, entry.shape[0]) if entry.shape and index in cuttable and entry.nbytes > limit else 1
        if parts <= 1:
            pieces.append(TensorPart(index, entry))
            continue
        for part in range(parts):
            start, stop = entry.shape[0] * part // parts, entry.shape[0] * (part + 1) // parts
            pieces.append(
                TensorPart(index, structs.replace(entry, shape=(stop - start, *entry.shape[1:])), (start, stop))
            )
    placed: list[list[TensorPart]] = [[] for _ in range(shards)]
    loads = [0] * shards
    for piece in sorted(pieces, key=lambda piece: -piece.entry.nbytes):
        free = [
            shard for shard in range(shards) if piece.rows is None or all(p.index != piece.index for p in placed[shard])
        ]
        lightest = min(free, key=loads.__getitem__)
        placed[lightest].append(piece)
        loads[lightest] += piece.entry.nbytes
    return [sorted(shard, key=lambda piece: piece.index) for shard in placed]


def join(parts: list[tuple[TensorPart, Tensor]]) -> Tensor:
    """The whole tensor, from its parts in any order."""
    if len(parts) == 1:
        return parts[0][1]
    return torch.cat([tensor for _, tensor in sorted(parts, key=lambda part: part[0].rows or (0, 0))])


def join_state(parts: list[tuple[TensorPart, dict[str, Any]]]) -> dict[str, Any]:
    """An optimizer's state for the whole tensor, from that of its parts. Counts come from the first."""
    piece, first = parts[0]
    return {
        key: join([(piece, state[key]) for piece, state in parts]) if _has_shape(value, piece.entry) else value
        for key, value in first.items()
    }


def _has_shape(value: object, entry: Entry) -> bool:
    return isinstance(value, Tensor) and value.shape == entry.shape
