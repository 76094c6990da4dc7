"""Sums dense gradients over the network, operation by operation, in an order that is the same on every rank."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.collective.compressed import compressed_sum
from paceline.collective.flats import elements, make_flats
from paceline.collective.group import Collective
from paceline.tensors.compression import Compressor
from paceline.tensors.rules import as_real

BUCKET_BYTES = 16 << 20
"""The largest operation, so that each fits its timeout on a slow network."""
_LEAST_BYTES = 2 << 20
"""The smallest bucket. A gradient of this size needs none."""
_BUCKETS = 8


@dataclass
class _Operation:
    """Some of the gradients, which are all-reduced together."""

    needs: set[int]
    """The parameters that have elements in it."""
    bucket: Tensor | None = None
    """Without one it is a single large gradient."""


class BucketSum:
    """For one set of dense gradients. A `Reducer` owns it.

    Small gradients are copied into buckets that it keeps. A large one is summed in a scaled copy, which can replace
    it, so a worker never holds two of all. The order is the one in which a backward pass tends to make them.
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
        self._parameters = parameters
        self._compressor = compressor
        self._key = key
        self.indices = sorted(indices)
        self.members = set(indices)
        self.replaceable = set() if compressor else {i for i in indices if parameters[i].nbytes >= _LEAST_BYTES}
        """Those whose own gradient is not worth keeping beside the sum."""
        flats = make_flats(parameters, [index for index in reversed(self.indices) if index not in self.replaceable])
        self._views = {index: view for flat in flats for index, view in flat.views.items()}
        even = sum(flat.tensor.nbytes for flat in flats) // _BUCKETS
        size = BUCKET_BYTES if compressor else min(max(even, _LEAST_BYTES), BUCKET_BYTES)
        self._operations = [_Operation({index}) for index in self.replaceable] + [
            _Operation({index for index, _, _ in pieces}, as_real(part))
            for flat in flats
            for part, pieces in flat.parts(_count(flat.tensor.nbytes, size))
        ]
        if not compressor:
            self._operations.sort(key=lambda operation: -min(operation.needs))
        self.sums: dict[int, Tensor] = {}
        """Of the gradients that have been added so far. Small ones are valid until the next sum."""
        self._flats: list[Tensor] = []
        self._started = 0

    @property
    def can_overlap(self) -> bool:
        """Whether something can be sent before the backward pass has ended."""
        return len(self._operations) > 1 and not self._compressor

    def add(self, index: int, gradient: Tensor | None, share: float, is_wanted: Callable[[], bool]) -> None:
        """Takes one gradient times `share`, without changing it, and starts every operation that this completes."""
        own = self._views.get(index)
        own = self.sums[index] = torch.empty_like(self._parameters[index], requires_grad=False) if own is None else own
        if gradient is None:
            own.zero_()
        else:
            torch.mul(gradient.detach().to_dense(), share, out=own)
        while self._started < len(self._operations) and self._operations[self._started].needs <= self.sums.keys():
            self._start(self._operations[self._started], is_wanted)
            self._started += 1

    def finish(self) -> tuple[dict[int, Tensor], list[Tensor]]:
        """After all have been added: the sums by parameter, and the same elements in few tensors."""
        done = self.sums, self._flats
        self.sums, self._flats, self._started = {}, [], 0
        return done

    def _start(self, operation: _Operation, is_wanted: Callable[[], bool]) -> None:
        flat = operation.bucket
        if flat is None:
            whole = self.sums[next(iter(operation.needs))]
            flat = as_real(elements(whole, 0, whole.numel()))
        self._flats.append(flat)
        if self._compressor:
            compressed_sum(self._collective, self._compressor, (self._key, self._started), flat.view(-1), is_wanted)
        else:
            for part in flat.tensor_split(_count(flat.nbytes, BUCKET_BYTES)) if flat.nbytes > BUCKET_BYTES else [flat]:
                self._collective.start_sum(part, is_wanted)


def _count(total: int, size: int) -> int:
    """Of buckets that have at least `size` bytes if they can, since each operation costs CPU time."""
    return max(total // size, -(-total // BUCKET_BYTES))
