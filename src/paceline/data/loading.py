"""Reads and collates slices of a map-style dataset as its DataLoader would, each under a seed of its own."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain, islice, product
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from paceline.data.base import Slice
from paceline.data.batch import digest, from_tensorflow, to_tensors
from paceline.data.culprits import mark, mark_by_trying
from paceline.data.files import without_folder
from paceline.data.nesting import leaves, map_leaves
from paceline.data.prefetch import LoadRequest, PersistentLoaders, Prefetcher, ProcessPrefetcher, ThreadPrefetcher
from paceline.data.randomness import derive_seed, run_seeds
from paceline.data.slicing import Carried
from paceline.protocol.ledger import Span

Keys = tuple[Any, ...]
"""What a dataset is indexed with, for each example of a slice."""
_PROBES = 4  # with two, a dataset that flips its own coin for each example would look deterministic 1 time in 16


class SliceLoader:
    """Holds the prefetcher of a source over `loader`'s dataset. The source says which keys a slice has."""

    def __init__(
        self, loader: DataLoader[Any], float_dtype: torch.dtype, seed: int, persistent: PersistentLoaders | None
    ) -> None:
        self.dataset: Any = loader.dataset
        self._seed = seed
        self._prefetcher: Prefetcher
        self._owns_prefetcher = True
        collate = functools.partial(_collate, collate_fn=loader.collate_fn, float_dtype=float_dtype)
        if loader.num_workers:
            self._prefetcher = ProcessPrefetcher(loader, collate, derive_seed("processes", seed))
            if persistent and loader.persistent_workers:
                self._prefetcher = persistent.keep(loader, self._prefetcher)
                self._owns_prefetcher = False
        else:
            fetch = functools.partial(collate, loader.dataset)
            pin = loader.pin_memory and torch.cuda.is_available()
            self._prefetcher = ThreadPrefetcher(functools.partial(_pinned, fetch) if pin else fetch)
        self.depth = self._prefetcher.depth

    def load(
        self, select: Callable[[Span, int], Keys], span: Span, part: int, filled: int, upcoming: Sequence[Span],
        carried: Carried | None,
    ) -> Slice | None:  # fmt: skip
        """As `Source.load`. `select` gives the keys of a span's numbered slice, and `filled` slices have any."""
        if not (keys := select(span, part)):
            return None
        numbers = carried.numbers if carried and not carried.is_joined else range(part, part + 1)
        following = chain(product([span], range(part + 1, numbers.stop)), product(upcoming, numbers))
        requests = [
            self._request(later, number, later_keys, carried)
            for later, number in islice(following, self._prefetcher.depth)
            if (later_keys := select(later, number))
        ]
        batch = self._prefetcher.get(self._request(span, part, keys, carried), requests)
        return Slice(batch, len(keys), filled, self._prefetcher.has_drawn)

    def mark(self, batches: Iterable[Keys]) -> str:
        """A hash of these batches that does not depend on the folders of their files."""
        return digest(map_leaves(without_folder, [self._probe(keys) for keys in batches]))

    def steady_hash(self, keys: Keys) -> str | None:
        """A hash of these examples, or None if they change from one reading to the next."""
        hashes = (digest(self._probe(keys)) for _ in range(_PROBES))
        first = next(hashes)
        return first if all(again == first for again in hashes) else None

    def close(self) -> None:
        """Ends the thread, or the processes unless they are persistent."""
        if self._owns_prefetcher:
            self._prefetcher.close()

    def _probe(self, keys: Keys) -> Any:
        # Through the prefetcher, since a dataset may open its files only inside a loader process.
        return self._prefetcher.get(LoadRequest(keys, seed=0), ())

    def _request(self, span: Span, part: int, keys: Keys, carried: Carried | None) -> LoadRequest:
        seeds = run_seeds(self._seed, carried.torch_seed if carried else None)
        return LoadRequest(keys, derive_seed("slice", *seeds, span.epoch, span.start, span.stop, part))


def _collate(dataset: Any, indices: list[int], *, collate_fn: Callable[[Any], Any], float_dtype: torch.dtype) -> Any:
    examples = _read(dataset, indices)
    # Once collated, NumPy's float64 could no longer be told from a tensor's.
    if collate_fn is default_collate and any(map(_is_numpy, leaves(examples[0]))):
        examples = [to_tensors(example, float_dtype) for example in examples]
    try:
        return to_tensors(collate_fn(examples), float_dtype)
    except Exception as error:
        if isinstance(examples, list):
            mark_by_trying(error, indices, lambda place: collate_fn(examples[place : place + 1]))
        raise


def _read(dataset: Any, indices: list[int]) -> Any:
    read_many = getattr(dataset, "__getitems__", None)
    examples: list[Any] = []
    try:
        if read_many:
            return read_many(indices)
        for index in indices:
            examples.append(dataset[index])
    except Exception as error:
        if read_many:
            mark_by_trying(error, indices, lambda place: read_many([indices[place]]))
        else:
            mark(error, "example", indices[len(examples)], bool(examples) or _loads(dataset, indices[1:2]))
        raise
    return examples


def _loads(dataset: Any, indices: list[int]) -> bool:
    with suppress(Exception):
        return bool([dataset[index] for index in indices])
    return False


def _is_numpy(leaf: Any) -> bool:
    return isinstance(from_tensorflow(leaf), (np.ndarray, np.generic))


def _pinned(fetch: Callable[[list[int]], Any], indices: list[int]) -> Any:
    return map_leaves(lambda leaf: leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf, fetch(indices))
