"""Reduces a session's state to sketches, under names that a user knows."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from paceline.check.way import Sketch
from paceline.tensors.rules import as_real

_STRETCHES = 64
_LONGEST_LIST = 256
_CHUNK = 1 << 16


def sketches(value: Any, name: str = "") -> dict[str, Sketch]:
    """One for each tensor, number and text in nested state."""
    return {path: sketch for path, leaf in _named_leaves(value, name) if (sketch := _sketch(leaf))}


def _named_leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        value = dict(enumerate(value[:_LONGEST_LIST]))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named_leaves(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, value


def _sketch(leaf: Any) -> Sketch | None:
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biuf":
        leaf = torch.tensor(leaf.astype(np.float32 if leaf.dtype.kind == "f" else np.int64))
    if isinstance(leaf, float):
        leaf = torch.tensor(leaf)  # It may have been computed in single precision.
    if isinstance(leaf, int | str | None):
        return Sketch([float(xxhash.xxh32_intdigest(repr(leaf).encode()))], 1, 0.0, 0.0)
    if not isinstance(leaf, Tensor) or leaf.is_meta or not leaf.numel():
        return None
    leaf = leaf.detach().to_dense()
    leaf = as_real(leaf)
    epsilon = torch.finfo(leaf.dtype).eps if leaf.is_floating_point() else 0.0
    flat = leaf.flatten().cpu().double().nan_to_num(0.0, 0.0, 0.0)
    stretch = -(-len(flat) // _STRETCHES)
    rows = F.pad(flat, (0, -len(flat) % stretch)).view(-1, stretch)
    sums = torch.stack([chunk @ _signs()[: chunk.shape[1]] for chunk in rows.split(_CHUNK, 1)]).sum(0)
    return Sketch(sums.tolist(), stretch, float(flat.square().mean().sqrt()), epsilon)


@cache
def _signs() -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).choice([-1.0, 1.0], _CHUNK))
