"""Runs a sampler of the user's own so that an epoch's order depends on the seed and the epoch alone.

A worker may be the first or the tenth to draw an epoch, or draw it twice. So it iterates over a copy, whose generators
are seeded, and the user's sampler is never advanced.
"""

import copy
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, Dataset, DistributedSampler, Sampler

from paceline.data.grouped import Grouped
from paceline.data.order import behaves_as
from paceline.data.randomness import PrivateRandom, derive_seed
from paceline.errors import UsageError

_RANK_COUNTS = ("num_replicas", "world_size", "num_processes", "dp_size", "data_parallel_size")
_MOST_KEYS, _MOST_PASSES = 1 << 22, 16
"""A sampler that gives more than both, and more than its `__len__`, is taken to be endless."""
_SCALARS = frozenset((int, float, bool, str, type(None)))


class SeededSampler:
    """A `sampler` or a `batch_sampler` over `dataset`. A `SampledSource` holds one."""

    def __init__(self, sampler: Iterable[Any], dataset: Any, seed: int, training: bool) -> None:
        self._sampler = sampler
        self._dataset = dataset
        self._seed = seed
        self._training = training
        for each in self._nested(sampler):
            _check(each)
        self.name = type(next((each for each in self._nested(sampler) if not _only_batches(each)), sampler)).__name__

    def announce(self, epoch: int) -> None:
        """Calls `set_epoch` on the user's own objects, as a plain loop would before an epoch."""
        with PrivateRandom(derive_seed("set_epoch", self._seed, epoch)).active():
            self._set_epoch(self._sampler, epoch)

    def draw(self, epoch: int) -> list[Any]:
        """All that it yields in that epoch."""
        seed = derive_seed("sampler", self._seed, epoch)
        with PrivateRandom(seed).active():
            sampler = self._copied(self._sampler, random.Random(seed), {})
            nested = list(self._nested(sampler))
            self._set_epoch(sampler, epoch)  # If that seeds a generator, its seed stands.
            counting = [each for each in nested if not hasattr(each, "set_epoch")]
            for _ in range(epoch + 1):  # One that counts its own passes has to make them all.
                before = _counters(counting)
                drawn = self._one_pass(sampler)
                if _counters(counting) == before or len(counting) < len(nested):
                    break
            return drawn

    def _one_pass(self, sampler: Any) -> list[Any]:
        most = max(_MOST_KEYS, _MOST_PASSES * _length(self._dataset))
        declared, keys, drawn = _length(sampler), 0, []
        for item in sampler:
            if type(item) is list or (type(item) is not int and isinstance(item, Iterator)):
                item = list(item)  # It may refill one list for each batch.
                keys += len(item)
            drawn.append(item)
            if max(keys, len(drawn)) > most and len(drawn) > declared:
                raise UsageError(
                    f"The DataLoader's {self.name} seems to have no end: it has given more than {most} indices in one "
                    "epoch. Let it end after a pass over the data, and train on with batches(loader, epochs=None)."
                )
        return drawn

    def _set_epoch(self, sampler: Any, epoch: int) -> None:
        for each in reversed(list(self._nested(sampler))):  # An outer one may pass on a number of its own.
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)

    def _nested(self, sampler: Any, outer: Sequence[Any] = ()) -> Iterator[Any]:
        """It, and then the samplers that it holds."""
        yield sampler
        outer = [*outer, sampler]
        for name, value in getattr(sampler, "__dict__", {}).items():
            for inner in value if type(value) in (list, tuple) and "sampler" in name else [value]:
                if self._is_sampler(inner, name) and not any(inner is each for each in outer):
                    yield from self._nested(inner, outer)

    def _is_sampler(self, value: Any, name: str) -> bool:
        if value is self._dataset or isinstance(value, Dataset):
            return False
        return isinstance(value, Sampler) or (
            "sampler" in name and isinstance(value, Iterable) and hasattr(value, "__dict__")
        )

    def _copied(self, value: Any, seeds: random.Random, made: dict[int, Any], name: str = "sampler") -> Any:
        """Of samplers, and of what they may shuffle in place. Data and models stay shared."""
        kind = type(value)
        if kind in _SCALARS or value is self._dataset:
            return value
        if id(value) in made:
            return made[id(value)]
        if kind in (list, tuple):
            is_flat = not value or type(value[0]) in _SCALARS
            return kind([*value] if is_flat else [self._copied(item, seeds, made, name) for item in value])
        if isinstance(value, dict):
            own = copy.copy(value)
            own.update({key: self._copied(item, seeds, made, name) for key, item in value.items()})
            return own
        if kind is np.ndarray and value.dtype.kind in "iu":
            return value.copy()
        if kind is Tensor and not value.is_floating_point():
            return value.clone()
        if self._is_sampler(value, name):
            own = made[id(value)] = copy.copy(value)
            vars(own).update({key: self._copied(item, seeds, made, key) for key, item in vars(value).items()})
            if behaves_as(own, DistributedSampler):
                own.num_replicas, own.rank, own.drop_last = 1, 0, False
                own.num_samples = own.total_size = len(own.dataset)
            if not self._training and _only_batches(own):
                own.drop_last = False
            return own
        return made.setdefault(id(value), _seeded_like(value, seeds))


def _seeded_like(value: Any, seeds: random.Random) -> Any:
    """A new generator of the same kind. Anything else is left as it is."""
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).manual_seed(seeds.getrandbits(32))
    if isinstance(value, np.random.Generator):
        return np.random.default_rng(seeds.getrandbits(32))
    if isinstance(value, np.random.RandomState):
        return np.random.RandomState(seeds.getrandbits(32))
    return random.Random(seeds.getrandbits(32)) if isinstance(value, random.Random) else value


def _length(sized: Any) -> int:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return 0


def _only_batches(sampler: Any) -> bool:
    """Whether it groups what another sampler gives."""
    return behaves_as(sampler, BatchSampler) or isinstance(sampler, Grouped)


def _counters(samplers: list[Any]) -> list[Any]:
    held = (getattr(sampler, "__dict__", {}).items() for sampler in samplers)
    return [(name, value) for items in held for name, value in items if type(value) in (int, bool)]


def _check(sampler: Any) -> None:
    kind = type(sampler).__name__
    if isinstance(sampler, Iterator) and not isinstance(sampler, Sampler):
        raise UsageError(
            f"The DataLoader's sampler is a {kind} object, an iterator that can be read only once; epochs and "
            "recovery read it again. Pass a list, or an object whose `__iter__` starts afresh."
        )
    for name in () if behaves_as(sampler, DistributedSampler) else _RANK_COUNTS:
        count = getattr(sampler, name, None) or getattr(sampler, f"_{name}", None)
        if isinstance(count, int) and count > 1:
            raise UsageError(
                f"The DataLoader's {kind} has {name}={count}, so it gives only one rank's share of the data. Paceline "
                f"does the sharing: build it with {name}=1 and rank 0, and with the batch size of all workers together."
            )
