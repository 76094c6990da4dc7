"""Sums dense gradients over the network, bucket by bucket. The worker's own are not changed, in case it fails."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.collective.compressed import compressed_sum
from paceline.collective.flats import make_flats
from paceline.collective.group import Collective
from paceline.tensors import rules
from paceline.tensors.compression import Compressor

BUCKET_BYTES = 16 << 20
"""The largest bucket, so that each operation fits its timeout on a slow network."""
_LEAST_BYTES = 2 << 20
_BUCKETS = 8


@dataclass
class _Bucket:
    """Gradients that are all-reduced in one operation."""

    flat: Tensor
    needs: set[int]
    """The parameters that have elements in it."""


class BucketSum:
    """Scratch memory for one set of dense gradients, in buckets that are all-reduced one by one. A `Reducer` owns it.

    Buckets go in the order in which a backward pass tends to fill them, which is the same on every rank.
    """

    def __init__(
        self,
        collective: Collective,
        parameters: Sequence[Tensor],
        indices: Sequence[int],
        compressor: Compressor | None,
        key: Hashable,
    ) -> None:
        self._collective = collective
        self._compressor = compressor
        self._key = key
        flats = make_flats(parameters, indices[::-1])
        self.views = {index: view for flat in flats for index, view in flat.views.items()}
        even = sum(flat.tensor.nbytes for flat in flats) // _BUCKETS
        size = BUCKET_BYTES if compressor else min(max(even, _LEAST_BYTES), BUCKET_BYTES)
        self._buckets = [
            _Bucket(torch.view_as_real(part) if part.is_complex() else part, {index for index, _, _ in pieces})
            for flat in flats
            for part, pieces in flat.parts(-(-flat.tensor.nbytes // size))
        ]
        self.added: dict[int, Tensor | None] = {}
        """The gradients of the sum that is under way."""
        self._started = 0

    @property
    def can_overlap(self) -> bool:
        """Whether a bucket can be sent before the backward pass has ended."""
        return len(self._buckets) > 1

    def add(self, index: int, gradient: Tensor | None, share: float, is_wanted: Callable[[], bool]) -> None:
        """Copies one gradient in, times `share`, and starts the sum of every bucket that this completes."""
        self.added[index] = gradient
        if gradient is None:
            self.views[index].zero_()
        else:
            torch.mul(gradient.detach().to_dense(), share, out=self.views[index])
        while self._started < len(self._buckets) and self._buckets[self._started].needs <= self.added.keys():
            flat = self._buckets[self._started].flat
            if self._compressor:
                compressed_sum(self._collective, self._compressor, (self._key, self._started), flat.view(-1), is_wanted)
            else:
                self._collective.start_sum(flat, is_wanted)
            self._started += 1

    def finish(self, gradients: Mapping[int, Tensor], share: float, is_wanted: Callable[[], bool]) -> float:
        """Leaves the sums in `views`, and gives their squared norm."""
        for index in self.views:
            if index not in self.added:
                self.add(index, gradients.get(index), share, is_wanted)
        self._collective.finish(is_wanted)
        self.added = {}
        self._started = 0
        return rules.squared_norm(bucket.flat for bucket in self._buckets)

    def take(self, own: Mapping[int, Tensor], scale: float) -> dict[int, Tensor]:
        """The sums times `scale`, by parameter. They are views of the buckets, valid until the next sum."""
        for bucket in self._buckets if scale != 1 else ():
            bucket.flat.mul_(scale)
        return dict(self.views)
