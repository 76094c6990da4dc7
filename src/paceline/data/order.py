"""Says which example stands at each position of an epoch, from the seed and the epoch alone."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from paceline.data.randomness import derive_seed
from paceline.errors import UsageError

_SHORTEST_TAIL = 1 << 20


def _generator(seed: int, epoch: int) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed("order", seed, epoch))


def _dtype(population: int) -> torch.dtype:
    """The narrowest dtype for indices below `population`. PyTorch draws the same numbers in either."""
    return torch.int32 if population < 2**31 else torch.int64


def _permutation(length: int, generator: torch.Generator) -> Tensor:
    return torch.randperm(length, generator=generator, dtype=_dtype(length), device="cpu")


def order(seed: int, epoch: int, length: int) -> Tensor:
    """The shuffled order of one epoch: a permutation of 0 to `length` - 1."""
    return _permutation(length, _generator(seed, epoch)).long()


class Order:
    """The `length` dataset indices of each epoch: those that `draw(epoch)` gives, or else 0, 1, 2, ...

    With `subset`, those are positions in it. Sources that read by index each hold one.
    """

    def __init__(self, length: int, draw: Callable[[int], Tensor] | None = None, subset: Tensor | None = None) -> None:
        self.length = length
        self._draw = draw
        self._subset = subset
        self._kept: dict[int, Tensor] = {}
        """By epoch: the whole order that was drawn last, and the ends of the two before."""

    def indices(self, epoch: int, start: int, stop: int) -> Tensor:
        """The dataset indices at positions `start` to `stop` of an epoch, as int64. It may be a view."""
        positions = self._drawn(epoch, start, stop) if self._draw else torch.arange(start, stop, device="cpu")
        return (positions if self._subset is None else self._subset[positions]).long()

    def members(self, positions: Tensor, examples: int) -> Tensor:
        """The dataset indices at these positions of the unshuffled data, which has so many `examples`."""
        return positions % examples if self._subset is None else self._subset[positions].long()

    def _drawn(self, epoch: int, start: int, stop: int) -> Tensor:
        assert self._draw is not None
        if epoch not in self._kept or start < self.length - self._kept[epoch].numel():
            # Prefetching reaches into the next epoch while the last spans of this one are still to be loaded.
            tail = max(self.length // 16, _SHORTEST_TAIL)
            others = [other for other in self._kept if other != epoch][-2:]
            self._kept = {other: self._kept[other][-tail:].clone() for other in others}
            drawn = self._draw(epoch)  # A short order is widened once, not for each batch.
            self._kept[epoch] = drawn.long() if self.length <= _SHORTEST_TAIL else drawn
        kept = self._kept[epoch]
        dropped = self.length - kept.numel()
        return kept[start - dropped : stop - dropped]


def plain_order(length: int, shuffle: bool, seed: int, subset: Tensor | None = None) -> Order:
    """An order with each example once an epoch: in sequence, or shuffled anew each epoch."""
    return Order(length, (lambda epoch: _permutation(length, _generator(seed, epoch))) if shuffle else None, subset)


def behaves_as(sampler: Any, stock: Any) -> bool:
    """Whether it is a `stock` sampler, or a subclass that has left the sampling alone."""
    return getattr(type(sampler), "__iter__", None) is stock.__iter__


def sampler_order(sampler: Any, shuffle: bool | None, seed: int, training: bool) -> Order | None:
    """The order of a stock sampler, ignoring its generator and rank; None for any other. `shuffle` overrules it."""

    def shuffles(default: bool) -> bool:
        return training and (default if shuffle is None else shuffle)

    if behaves_as(sampler, SequentialSampler):
        return plain_order(len(sampler.data_source), shuffles(False), seed)
    if behaves_as(sampler, DistributedSampler):
        return plain_order(len(sampler.dataset), shuffles(sampler.shuffle), seed)
    if behaves_as(sampler, SubsetRandomSampler):
        return _subset_order(sampler.indices, shuffles(True), seed)
    if isinstance(sampler, (list, tuple, range, np.ndarray, Tensor)):
        return _subset_order(sampler, shuffles(False), seed)
    if behaves_as(sampler, RandomSampler):
        population = len(sampler.data_source)
        if population == 0 or (not sampler.replacement and sampler.num_samples == population):
            return plain_order(population, shuffles(True), seed)
    elif behaves_as(sampler, WeightedRandomSampler):
        population = len(sampler.weights)
    else:
        return None
    if not training:
        return Order(population)
    if not shuffles(True):
        raise UsageError(
            f"shuffle=False contradicts the DataLoader's {type(sampler).__name__}, which draws examples at "
            "random. Leave out one of them."
        )
    return Order(sampler.num_samples, lambda epoch: _sample(sampler, population, _generator(seed, epoch)))


def _subset_order(indices: Sequence[int] | Any, shuffle: bool, seed: int) -> Order | None:
    try:
        chosen = torch.from_numpy(np.fromiter(map(operator.index, indices), np.int64, len(indices)))
    except TypeError:
        return None
    widest = max(int(chosen.max()), -int(chosen.min())) if len(chosen) else 0
    return plain_order(len(chosen), shuffle, seed, chosen.to(_dtype(widest + 1)))


def _sample(sampler: Any, population: int, generator: torch.Generator) -> Tensor:
    wanted = sampler.num_samples
    if isinstance(sampler, WeightedRandomSampler):
        return torch.multinomial(sampler.weights.cpu(), wanted, sampler.replacement, generator=generator)
    if sampler.replacement:
        return torch.randint(population, (wanted,), generator=generator, dtype=_dtype(population), device="cpu")
    return torch.cat([_permutation(population, generator)[: wanted - done] for done in range(0, wanted, population)])
