"""Hashes a worker's weights for the comparison of replicas: a rotating sample every few steps, or all of them."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate

import xxhash
from msgspec import msgpack
from torch import Tensor

from paceline.hybrid.guards import piece
from paceline.protocol.comparison import BLOCKS, ROTATION_STEPS, Hashes
from paceline.tensors import checksums
from paceline.tensors.replica import Replica

SMALL_BYTES = 1 << 18
"""A model of no more than this is hashed whole at every step."""
_STRIDE = 4
"""A larger one has a sample taken once in so many steps, since starting a sample costs more than a few more bytes."""
_PARTS = ROTATION_STEPS // _STRIDE

Replicated = Mapping[str, Sequence[int]]
"""The parameters that other workers have too, by a name for each set of such workers."""

_Sample = Callable[[], dict[int, int]]


class WeightHasher:
    """The transaction says when a step begins and ends, and the worker protocol asks for `whole`."""

    def __init__(self, replica: Replica, replicated: Callable[[], Replicated]) -> None:
        self._replica = replica
        self._replicated = replicated
        self._basis: tuple[int, Replicated] | None = None
        self._ends: dict[str, list[int]] = {}
        """For each set, the bytes up to and including each of its parameters."""
        self._model = ""
        self._is_small = False
        self._sampled_step = -1
        self._strides = (-1, -1)
        """That step's sample covers the parts of the strides after the first of these, up to the second."""
        self._sample: _Sample = dict
        self._left: tuple[tuple[int, int], _Sample] | None = None
        """A small model as the latest update left it, with the step and the count of loads."""

    def begin_step(self, step: int) -> None:
        """Takes the sample, before any pass can write into a parameter."""
        latest, stride = self._strides[1], step // _STRIDE
        if stride != latest:  # A batch may get many updates, and so its sample several parts.
            self._sampled_step = step
            self._strides = (max(latest, stride - _PARTS) if 0 <= latest < stride else stride - 1, stride)
        self._sample = self._ask(*self._strides) if self._is_small or step == self._sampled_step else dict

    def take_sample(self) -> dict[int, int]:
        """For one gradient. Workers that have the same key must have the same hash."""
        sample, self._sample = self._sample, dict
        return sample()

    def end_step(self, moment: tuple[int, int]) -> None:
        """After an applied update. If just two workers come to differ, this may show which has changed."""
        self._left = (moment, self._ask(0, 0)) if self._is_small else None

    def has_changed(self, moment: tuple[int, int]) -> bool:
        """Since the latest update, if that is known."""
        return self._left is not None and self._left[0] == moment and self._left[1]() != self._ask(0, 0)()

    def whole(self, is_detailed: bool) -> Hashes:
        """Without the parameters that this step's passes have written, which the update will bring to all."""
        replica = self._replica
        replica.follow()
        entries, written = replica.inventory.entries, replica.writes.unshared
        hashes: Hashes = {}
        for holders, indices in {} if replica.is_deferred else self._replicated().items():
            compared = (index for index in indices if entries[index].name not in written)
            blocks = BLOCKS if is_detailed else 1
            each = {entries[index].name: checksums.of_blocks(self._tensor(index), blocks) for index in compared}
            hashes[holders] = each if is_detailed else {"": [xxhash.xxh3_64_intdigest(msgpack.encode(each))]}
        return hashes

    def _tensor(self, index: int) -> Tensor:
        return piece(self._replica.inventory.parameters[index])

    def _ask(self, after: int, up_to: int) -> _Sample:
        """A GPU's checksums come to the host with the step's other numbers."""
        replica, hashes = self._replica, {}
        replicated = {} if replica.is_deferred else self._follow()
        for holders, indices in replicated.items():
            hasher, on_devices = xxhash.xxh3_64(), []
            for at, start, stop in self._ranges(self._ends[holders], after, up_to):
                tensor = self._tensor(indices[at])
                width = tensor.element_size()
                if tensor.is_cpu:
                    checksums.update(hasher, tensor, start // width, -(-stop // width))
                else:
                    on_devices.append(checksums.on_device(tensor, start // width, -(-stop // width)))
            what = (holders, self._model, len(on_devices))
            key = xxhash.xxh3_64_intdigest(msgpack.encode((what, () if self._is_small else (after, up_to))))
            hashes[key] = hasher.intdigest(), replica.readings.add(on_devices) if on_devices else None
        return lambda: {
            key: xxhash.xxh3_64_intdigest(msgpack.encode(sums.get()), own) if sums else own
            for key, (own, sums) in hashes.items()
        }

    def _follow(self) -> Replicated:
        inventory = self._replica.inventory
        basis = (inventory.version, self._replicated())
        if basis != self._basis:
            sizes = {holders: [self._tensor(index).nbytes for index in some] for holders, some in basis[1].items()}
            self._basis, self._ends = basis, {holders: list(accumulate(some)) for holders, some in sizes.items()}
            self._model = inventory.digest
            self._is_small = (
                sum(entry.nbytes for entry in inventory.entries[: len(inventory.parameters)]) <= SMALL_BYTES
            )
        return basis[1]

    def _ranges(self, ends: list[int], after: int, up_to: int) -> Iterator[tuple[int, int, int]]:
        """Places in `ends`, each with a range of its bytes."""
        total = ends[-1] if ends else 0
        parts = [stride % _PARTS for stride in range(after + 1, up_to + 1)]
        spans = [(total * part // _PARTS, total * (part + 1) // _PARTS) for part in parts]
        for start, stop in [(0, total)] if self._is_small else spans:
            at = bisect_right(ends, start)
            while start < stop:
                first, end = ends[at - 1] if at else 0, min(ends[at], stop)
                if end > start:
                    yield at, start - first, end - first
                start, at = end, at + 1
