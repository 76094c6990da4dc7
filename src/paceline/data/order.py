"""Says which example stands at each position of an epoch, from the seed and the epoch alone."""

import functools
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

AS_READY_BATCHES = "pass `lambda: iter(loader)`, which makes every worker read the loader's batches as they are"


def _generator(seed: int, epoch: int) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed("order", seed, epoch))


def order(seed: int, epoch: int, length: int) -> Tensor:
    """The shuffled order of one epoch: a permutation of 0 to `length` - 1."""
    return torch.randperm(length, generator=_generator(seed, epoch), device="cpu")


class Order:
    """The `length` dataset indices of each epoch: those that `draw(epoch)` gives, or else 0, 1, 2, ..."""

    def __init__(self, length: int, draw: Callable[[int], Tensor] | None = None) -> None:
        self.length = length
        # Guesses reach into the next epoch while a returned span may belong to the last.
        self._draw = draw and functools.lru_cache(maxsize=3)(draw)

    def indices(self, epoch: int, start: int, stop: int) -> Tensor:
        if self._draw is None:
            return torch.arange(start, stop, device="cpu")
        return self._draw(epoch)[start:stop]


def plain_order(length: int, shuffle: bool, seed: int) -> Order:
    return Order(length, (lambda epoch: order(seed, epoch, length)) if shuffle else None)


def behaves_as(sampler: Any, stock: Any) -> bool:
    """Whether it is a `stock` sampler, or a subclass that has left the sampling alone."""
    return getattr(type(sampler), "__iter__", None) is stock.__iter__


def sampler_order(sampler: Any, shuffle: bool | None, seed: int, training: bool) -> Order:
    """What a DataLoader's sampler means, free of its generator and its rank. `shuffle` overrules it."""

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
        pool = len(sampler.data_source)
        if pool == 0 or (not sampler.replacement and sampler.num_samples == pool):
            return plain_order(pool, shuffles(True), seed)
    elif behaves_as(sampler, WeightedRandomSampler):
        pool = len(sampler.weights)
    else:
        raise UsageError(
            f"The DataLoader's sampler, a {type(sampler).__name__}, may give each worker another order. "
            f"Use shuffle=True or a sampler of torch.utils.data, or {AS_READY_BATCHES}."
        )
    if not training:
        return Order(pool)
    if not shuffles(True):
        raise UsageError(
            f"shuffle=False contradicts the DataLoader's {type(sampler).__name__}, which draws examples at "
            "random. Leave out one of them."
        )
    return Order(sampler.num_samples, lambda epoch: _sample(sampler, pool, _generator(seed, epoch)))


def _subset_order(indices: Sequence[int] | Any, shuffle: bool, seed: int) -> Order:
    try:
        chosen = torch.tensor([index.__index__() for index in indices], dtype=torch.int64, device="cpu")
    except (AttributeError, TypeError):
        raise UsageError(
            "The DataLoader's sampler holds indices that are not whole numbers. "
            f"Wrap the dataset in a torch.utils.data.Subset of those keys, or {AS_READY_BATCHES}."
        ) from None
    length = len(chosen)
    return Order(length, lambda epoch: chosen[order(seed, epoch, length)] if shuffle else chosen)


def _sample(sampler: Any, pool: int, generator: torch.Generator) -> Tensor:
    wanted = sampler.num_samples
    if isinstance(sampler, WeightedRandomSampler):
        return torch.multinomial(sampler.weights.cpu(), wanted, sampler.replacement, generator=generator)
    if sampler.replacement:
        return torch.randint(pool, (wanted,), generator=generator, device="cpu")
    passes = [torch.randperm(pool, generator=generator, device="cpu") for _ in range(0, wanted, pool)]
    return torch.cat(passes)[:wanted]
