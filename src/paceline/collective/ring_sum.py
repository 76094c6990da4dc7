"""Sums dense gradients in the memory that the workers of one host share, a window at a time.

A window has as many parts as there are workers. Each worker starts one with its own gradient, and then adds to each
other part after its neighbour has. So all work at once, and in a fixed order. A window fits the processor's cache.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.collective.flats import Piece, elements, make_flats
from paceline.collective.ring import WINDOW_BYTES, Ring
from paceline.tensors import rules

_Shared = list[tuple[int, tuple[int, int] | None, Tensor]]
"""Parameters, each with a range of its elements or None for all, and the place of those in the shared memory."""


class _RingWindow(NamedTuple):
    """One window's layout in one of the ring's two buffers."""

    parts: list[_Shared]
    """In the order in which this worker visits them."""
    last: Tensor
    """The part that this worker completes."""
    whole: _Shared


class RingSum:
    """For one set of dense gradients. A `Reducer` owns it."""

    def __init__(self, ring: Ring, parameters: Sequence[Tensor], indices: Sequence[int]) -> None:
        self._ring = ring
        self.indices = sorted(indices)
        self.replaceable = set(indices)
        """As in `BucketSum`."""
        flats = make_flats(parameters, self.indices, has_memory=False)
        self._likes = {index: (view, view.stride()) for flat in flats for index, view in flat.views.items()}
        self._windows: list[list[_RingWindow]] = []
        for flat in flats:
            count = -(-flat.tensor.nbytes // (WINDOW_BYTES - ring.size * flat.tensor.itemsize))
            parts = [pieces for _, pieces in flat.parts(count * ring.size)] if count else []
            for at in range(0, len(parts), ring.size):
                own = parts[at : at + ring.size]
                self._windows.append([self._laid_out(own, flat.tensor.dtype, memory) for memory in ring.buffers])

    def sum(
        self, gradients: Mapping[int, Tensor], share: float, in_place: bool, is_wanted: Callable[[], bool]
    ) -> tuple[dict[int, Tensor], float]:
        """The sums by parameter, and this worker's part of their squared norm."""
        ring, own, squares = self._ring, self._usable(gradients), 0.0
        sums = {
            index: own[index] if in_place and index in own else torch.empty_like(like, device="cpu")
            for index, (like, _) in self._likes.items()
        }
        for layouts in self._windows:
            window = layouts[ring.turn]
            for number, pieces in enumerate(window.parts):
                if number:
                    ring.pass_on(is_wanted)
                for index, span, total in pieces:
                    if index in own:
                        term = elements(own[index], *span) if span else own[index]
                        total.add_(term, alpha=share) if number else torch.mul(term, share, out=total)
                    elif not number:
                        total.zero_()
            squares += rules.squared_norm([window.last])
            ring.end(is_wanted)
            for index, span, total in window.whole:
                (elements(sums[index], *span) if span else sums[index]).copy_(total)
        return sums, squares

    def _usable(self, gradients: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """With their parameters' strides, and memory of their own: autograd may give two parameters the same."""
        usable, seen = {}, set()
        for index, (like, strides) in self._likes.items():
            if (gradient := gradients.get(index)) is not None:
                if gradient.is_sparse or gradient.requires_grad or gradient.stride() != strides:
                    gradient = torch.empty_like(like, device="cpu").copy_(gradient.detach().to_dense())
                usable[index] = gradient.clone() if (address := gradient.data_ptr()) in seen else gradient
                seen.add(address)
        return usable

    def _laid_out(self, parts: list[list[Piece]], dtype: torch.dtype, memory: memoryview) -> _RingWindow:
        buffer, rank = torch.frombuffer(memory, dtype=dtype), self._ring.rank
        shared: list[_Shared] = []
        ends, spans = [0], dict[int, tuple[int, int, int]]()
        for pieces in parts:
            shared.append([])
            used = ends[-1]
            for index, start, stop in pieces:
                shared[-1].append(self._placed(index, start, stop, buffer, used))
                first, _, at = spans.get(index, (start, stop, used))
                spans[index] = (first, stop, at)
                used += stop - start
            ends.append(used)
        whole = [self._placed(index, start, stop, buffer, at) for index, (start, stop, at) in spans.items()]
        last = (rank - 1) % len(parts)
        return _RingWindow(shared[rank:] + shared[:rank], buffer[ends[last] : ends[last + 1]], whole)

    def _placed(
        self, index: int, start: int, stop: int, buffer: Tensor, at: int
    ) -> tuple[int, tuple[int, int] | None, Tensor]:
        like, strides = self._likes[index]
        if stop - start == like.numel():
            return index, None, buffer.as_strided(like.shape, strides, at)
        return index, (start, stop), buffer[at : at + stop - start]
