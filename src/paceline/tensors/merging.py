"""The arithmetic of what passes write into parameters and late buffers, apart from how the writes travel."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.errors import PacelineWarning
from paceline.tensors import tree

OVERRULED = 1e-200
"""The weight of a write that counts only for the elements that no slice of this update has written."""
FIRST = math.inf
"""The weight of a new parameter's values: the first worker's are taken as they are."""


class Write(NamedTuple):
    """What one slice has written into one tensor, on the CPU."""

    where: Tensor | None
    """Positions in the flattened tensor. With None, `values` is the whole tensor."""
    values: Tensor
    weight: float
    is_exact: bool = True
    """False if there was no copy to tell the written elements by, or to start the slice from."""


Writes = dict[str, list[Write]]
"""By the tensor's name, in the order of the slices."""


def on_host(tensor: Tensor) -> Tensor:
    """A contiguous copy on the CPU."""
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def difference(before: Tensor | None, now: Tensor, weight: float) -> Write | None:
    """The write that has turned `before` into `now`; None if they are the same."""
    if before is None:
        return Write(None, on_host(now), weight)
    if torch.equal(before := before.to(now.device), now):
        return None
    where = ((now != before) & ~(now.isnan() & before.isnan())).reshape(-1).nonzero()[:, 0]
    if len(where) == now.numel():
        return Write(None, on_host(now), weight)
    return Write(where.cpu(), now.take(where).cpu(), weight) if len(where) else None


def joined(workers: Iterable[Writes]) -> Writes:
    """One after another. It takes the plain tuples that come from another process too."""
    writes: Writes = {}
    for own in workers:
        for name, some in own.items():
            writes.setdefault(name, []).extend(Write(*write) for write in some)
    return writes


def merge_into(tensor: Tensor, writes: Sequence[Write]) -> None:
    """Each written element becomes the weighted mean over the slices that wrote it; an integer, the first's value."""
    writes = [write for write in writes if write.weight == FIRST][:1] or writes
    if len(writes) == 1 and writes[0].where is None:
        tensor.copy_(writes[0].values)
        return
    writes = sorted(writes, key=lambda write: write.weight == OVERRULED)
    places = [torch.arange(write.values.numel()) if write.where is None else write.where for write in writes]
    values = torch.cat([write.values.reshape(-1) for write in writes])
    where, slots = torch.cat(places).unique(return_inverse=True)
    firsts = torch.full_like(where, len(values)).scatter_reduce_(0, slots, torch.arange(len(values)), "amin")
    merged = values[firsts]
    if values.is_floating_point() or values.is_complex():
        weights = torch.cat(
            [torch.full((write.values.numel(),), write.weight, dtype=torch.float64) for write in writes]
        )
        shares = weights / _sums(weights, slots, len(where))[slots]
        mean = _sums(values.to(torch.promote_types(values.dtype, torch.float64)) * shares, slots, len(where))
        differ = _sums((values != merged[slots]).long(), slots, len(where)) > 0
        merged = torch.where(differ, mean.to(merged.dtype), merged)  # Equal values stay exact.
    tensor.put_(where.to(tensor.device), merged.to(tensor.device))


def merged_whole(writes: Sequence[Write]) -> Tensor:
    """A late buffer's new value. Where slices have given it different shapes, as to a cache, the largest stands."""
    writes = [write for write in writes if write.weight != OVERRULED] or writes
    value = max((write.values for write in writes), key=Tensor.numel).clone(memory_format=torch.contiguous_format)
    merge_into(value, [w for w in writes if (w.values.shape, w.values.dtype) == (value.shape, value.dtype)])
    return value


def warn_unless_exact(writes: Writes) -> None:
    """Slices that have all written the same need no copy."""
    for name, some in writes.items():
        if not all(w.is_exact for w in some) and not all(tree.same(w[:2], some[0][:2]) for w in some):
            warnings.warn(
                f"A pass has written {name} for the first time, and there was no copy of it from before. All workers "
                "get the same values, but in this one update they depend on the number of workers. Write a parameter "
                "through `.data`, and give a buffer its shape before the Session opens.",
                PacelineWarning,
                stacklevel=2,
            )


def of_rows(write: Write, rows: tuple[int, int] | None, row_size: int) -> Write:
    """The part of a write that falls into a range of rows, counted from its start."""
    if rows is None:
        return write
    if write.where is None:
        return write._replace(values=write.values[rows[0] : rows[1]])
    is_inside = (write.where >= rows[0] * row_size) & (write.where < rows[1] * row_size)
    return Write(write.where[is_inside] - rows[0] * row_size, write.values[is_inside], write.weight)


def _sums(values: Tensor, slots: Tensor, count: int) -> Tensor:
    return values.new_zeros(count).index_add_(0, slots, values)
