"""Finds values that tie a batch's rows together, although its shapes would let it be cut."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.data.nesting import rows
from paceline.jagged import as_jagged, is_jagged

_PADDING = (0, 1, -1, -100)
_SEGMENTS = "what may be the graph or sequence that each row belongs to"


def find_tie(fields: Iterable[Any], size: int, earlier: str | None) -> str:
    """What ties the rows of a batch with these leaves, in words; empty if nothing does.

    Values can look so by chance. So the first batch of a form decides, whose answer the next gets as `earlier`, and
    segment ids count only as long as every batch has them.
    """
    if earlier is not None and earlier != _SEGMENTS:
        return earlier
    fields = list(fields)
    own = [leaf for leaf in fields if rows(leaf) == size and not is_jagged(leaf)]
    # Of only two, the sorted one is the labels.
    runs = [ids for ids in map(_integers, own) if ids is not None and _are_runs(ids)] if len(own) > 2 else []
    if earlier:
        return _SEGMENTS if runs else ""
    totals = [len(as_jagged(leaf).values) for leaf in fields if is_jagged(leaf)]
    numbers = filter(None, map(_integer, fields))
    if counts := [number for number in numbers if number in totals or _is_count(number, own, size)]:
        return f"the number {counts[0]}, which may be a count over the whole batch"
    return _SEGMENTS if size > 3 and any(0 < ids[-1] < size - 1 for ids in runs) else ""


def _integers(leaf: Any) -> np.ndarray | None:
    if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_floating_point():
        leaf = leaf.detach().cpu().numpy()
    elif type(leaf) is list and all(type(item) is int for item in leaf):
        leaf = np.asarray(leaf)
    return leaf if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biu" else None


def _integer(leaf: Any) -> int | None:
    if isinstance(leaf, Tensor | np.ndarray | np.generic) and not leaf.ndim:
        leaf = leaf.item()
    return int(leaf) if type(leaf) in (int, float) and float(leaf).is_integer() else None


def _are_runs(ids: np.ndarray) -> bool:
    """0, 0, 1, 2, 2 and the like."""
    return ids.ndim == 1 and ids.dtype.kind != "b" and ids[0] == 0 and bool(np.isin(np.diff(ids), (0, 1)).all())


def _is_count(number: int, own: list[Any], size: int) -> bool:
    """Whether it is that of the examples, or of a leaf's elements or tokens, and not the length of another axis."""
    shapes = [tuple(leaf.shape) for leaf in own if hasattr(leaf, "shape")]
    if number < size or any(number in shape[1:] for shape in shapes):
        return False
    counts = {size, *(int(np.prod(shape[:axes])) for shape in shapes for axes in range(2, len(shape) + 1))}
    for values in (values for values in map(_integers, own) if values is not None):
        tokens = {int((values != padding).sum()) for padding in (*_PADDING, values.max(initial=0))}
        counts |= {int(values.sum()), *tokens, *(count - size for count in tokens)}  # Shifted labels lack one each.
    return number in counts
