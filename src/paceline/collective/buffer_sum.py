"""Merges the workers' changed buffers by all-reduce, on their own device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.collective.group import Collective
from paceline.protocol.step import Reduce
from paceline.tensors.buffers import Buffers
from paceline.tensors.readings import Readings, Readout
from paceline.tensors.rules import as_real


@dataclass
class MergedBuffers:
    """What every worker's buffers become if the update is applied."""

    values: list[Tensor]
    """As `Buffers.values` gives them."""
    unequal: list[tuple[int, Readout]]
    """For some integer buffers: whether the workers' values differ."""


class BufferSum:
    """For one set of buffers. Floats become the weighted mean, and others the first slice's. A `Reducer` owns it.

    An element that no worker has changed keeps its exact value.
    """

    def __init__(self, collective: Collective, buffers: Buffers, indices: Sequence[int]) -> None:
        self._collective = collective
        self._buffers = buffers
        self._spans = buffers.spans_of(indices)
        self._places = [_places(spans, like) for spans, like in zip(self._spans, buffers.common, strict=True)]
        self._sums: list[Tensor | None] = []

    def others_changed(self, values: list[Tensor], readings: Readings) -> Readout:
        """For each dtype, whether a buffer outside the set has changed."""
        differences = (now != before for now, before in zip(values, self._buffers.common, strict=True))
        pairs = zip(differences, self._places, strict=True)
        return readings.add([differs.index_fill_(0, places, False).any() for differs, places in pairs])

    def start(self, values: list[Tensor], order: Reduce, is_wanted: Callable[[], bool]) -> None:
        """`values` are this worker's."""
        self._sums = []
        for now, before, places in zip(values, self._buffers.common, self._places, strict=True):
            terms = _terms(now[places], before[places], order) if len(places) else None
            if terms is not None:
                self._collective.start_sum(as_real(terms), is_wanted)
            self._sums.append(terms)

    def finish(self, readings: Readings) -> MergedBuffers:
        """Once the device's work is ordered after the sums."""
        merged = MergedBuffers([], [])
        for total, before, places, spans in zip(
            self._sums, self._buffers.common, self._places, self._spans, strict=True
        ):
            if total is None:
                merged.values.append(before)
                continue
            if _is_averaged(before):
                value = torch.where(total[1] != 0, total[0].to(before.dtype), before[places])
            else:
                value, start = total[0].to(before.dtype), 0
                first, count, plain, squares = total
                differs = (plain != count * first) | (squares != count * first * first)
                for index, low, high in spans:
                    if self._buffers.is_compared(index):
                        merged.unequal.append((index, readings.add([differs[start : start + high - low].any()])))
                    start += high - low
            merged.values.append(before.index_copy(0, places, value))
        self._sums = []
        return merged


def _places(spans: list[tuple[int, int, int]], like: Tensor) -> Tensor:
    ranges = [torch.arange(start, stop, device=like.device) for _, start, stop in spans]
    return torch.cat(ranges) if ranges else like.new_empty(0, dtype=torch.int64)


def _is_averaged(values: Tensor) -> bool:
    return values.is_floating_point() or values.is_complex()


def _terms(now: Tensor, before: Tensor, order: Reduce) -> Tensor:
    """Rows to add up. Those of integers show whether all workers have the same, even if their sums wrap around."""
    if _is_averaged(now):
        wide = torch.promote_types(now.dtype, torch.float32)
        terms = torch.stack([now.to(wide) * order.share, (now != before).to(wide)])
    else:
        now = now.long()
        terms = torch.stack([now * order.is_first, torch.ones_like(now), now, now * now])
    return terms if order.share else terms.zero_()
