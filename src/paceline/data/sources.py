"""Recognizes what the user passed as data, and opens the source that reads it."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, TensorDataset, default_collate

from paceline.data.base import Exhausted, Slice, Source
from paceline.data.batch import from_tensorflow
from paceline.data.indexed import ArraySource, DatasetSource, read_arrays
from paceline.data.iterables import open_iterable
from paceline.data.loading import SliceLoader
from paceline.data.nesting import leaves, rows
from paceline.data.order import behaves_as, plain_order, sampler_order
from paceline.data.pipelines import pipeline_of
from paceline.data.prefetch import PersistentLoaders
from paceline.data.ready import ReadySource
from paceline.data.sampled import SampledSource
from paceline.data.shards import Shards, ShardSource
from paceline.data.streams import Stream
from paceline.errors import UsageError
from paceline.jagged import Jagged

__all__ = ["Exhausted", "PersistentLoaders", "Slice", "Source", "open_source"]

_KINDS = "Pass a Dataset, a DataLoader, a tuple or dict of arrays, or a function that yields batches."


def open_source(
    data: Any,
    batch_size: int | None,
    *,
    shuffle: bool | None,
    seed: int,
    training: bool,
    float_dtype: torch.dtype = torch.float32,
    persistent: PersistentLoaders | None = None,
) -> Source:
    """The source for `data`. Unless `training`, it gives each example once and in order."""
    if isinstance(data, Source):
        return data
    batch_size = _checked(batch_size)
    if shuffle not in (None, True, False):
        raise UsageError(f"shuffle is {shuffle!r}. Use True, False, or None for the data's own default.")
    if isinstance(data, Shards):
        if batch_size is None:
            raise _no_batch_size("Shards")
        return ShardSource(data, batch_size, training, training and shuffle is not False, seed, float_dtype)
    if batch_size and isinstance(data, IterableDataset) and pipeline_of(data).yields_examples:
        data = DataLoader(data, batch_size)
    if _is_ready_batches(data, batch_size):
        if shuffle and training:
            raise UsageError(
                "shuffle=True cannot be honoured for ready batches, which are read in the order they come. "
                "Shuffle where they are made, or pass a dataset or arrays with a batch_size."
            )
        if isinstance(data, DataLoader | IterableDataset):
            return open_iterable(data, seed, training, float_dtype)
        stream = Stream(lambda epoch: data if isinstance(data, Iterable) else data())
        return ReadySource(stream, seed, float_dtype, training)

    if isinstance(data, DataLoader):
        loader = data
        sampler, batch_size, drop_last = _batching(data, batch_size)
        order = sampler_order(sampler, shuffle, seed, training) if batch_size else None
        if order is None or batch_size is None:
            _refuse_shuffle(sampler, shuffle if training else None)
            slices = SliceLoader(loader, float_dtype, seed, persistent)
            return SampledSource(slices, sampler, batch_size, drop_last, seed, training)
        drop_last = drop_last and training
    else:
        if batch_size is None:
            raise _no_batch_size(f"a {type(data).__name__}")
        shuffled = training and (shuffle is None or bool(shuffle))
        if _is_arrays(data):
            arrays, length = read_arrays(data)
            return ArraySource(arrays, plain_order(length, shuffled, seed), batch_size, False, float_dtype)
        _refuse_list_of_columns(data)
        loader = DataLoader(data)
        order = plain_order(len(data), shuffled, seed)
        drop_last = False

    plain = loader.collate_fn is default_collate and not loader.num_workers and not loader.pin_memory
    if plain and type(loader.dataset) is TensorDataset:
        return ArraySource(list(loader.dataset.tensors), order, batch_size, drop_last, float_dtype)
    return DatasetSource(SliceLoader(loader, float_dtype, seed, persistent), order, batch_size, drop_last)


def _checked(batch_size: Any) -> int | None:
    if batch_size is None:
        return None
    if isinstance(batch_size, bool) or not isinstance(batch_size, (int, np.integer)) or batch_size < 1:
        raise UsageError(f"batch_size is {batch_size!r}. Use an int, 1 or more.")
    return int(batch_size)


def _no_batch_size(what: str) -> UsageError:
    return UsageError(
        f"The data is {what}, which needs a batch_size. Pass the number of examples in a batch, over all "
        "workers: session.batches(data, 64)."
    )


def _is_arrays(data: Any) -> bool:
    kinds = (tuple, Mapping, Tensor, np.ndarray, Jagged)
    return isinstance(from_tensorflow(data), kinds) or hasattr(data, "to_numpy")


def _is_ready_batches(data: Any, batch_size: int | None) -> bool:
    """False if it has examples by index."""
    kind = type(data).__name__
    if isinstance(data, (str, bytes, os.PathLike)):
        raise UsageError(f"The data is the {kind} {data!r}, but Paceline opens no files by name. {_KINDS}")
    if isinstance(data, DataLoader):
        if not isinstance(data.dataset, IterableDataset) and data.batch_sampler is not None:
            return False
        _refuse_conflict(data.batch_size, batch_size)
        return True
    if isinstance(data, list) and batch_size is None:
        if data and _is_one_example(data[0]):
            raise _no_batch_size("a list of single examples")
        return True
    if not isinstance(data, IterableDataset):
        if _is_arrays(data) or (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
            return False
        if isinstance(data, Iterator):
            raise UsageError(
                f"The data is a {kind} object, an iterator that can be read only once; epochs and recovery "
                "read it again. Pass the function that makes it: `make_batches`, not `make_batches()`."
            )
        if not isinstance(data, Iterable) and not callable(data):
            raise UsageError(f"The data is a {kind}, which has neither a length nor batches. {_KINDS}")
    if batch_size is not None:
        raise UsageError(
            f"batch_size={batch_size} was given, but a {kind} is read as ready batches. Leave batch_size "
            "out. If it yields single examples, batch them first: DataLoader(dataset, batch_size) for an "
            "IterableDataset, or dataset.batch(batch_size) in tf.data."
        )
    return True


def _is_one_example(item: Any) -> bool:
    """Whether it has a lone label, or no rows at all. Its features would be taken for examples."""
    if isinstance(item, (tuple, list)) and len(item) == 2 and item[1] is not None:
        item = item[1]
    return all(rows(from_tensorflow(leaf)) is None for leaf in leaves(item))


def _refuse_list_of_columns(data: Any) -> None:
    if not isinstance(data, list) or len(data) > 8:
        return
    shapes = {tuple(item.shape) if isinstance(item, (Tensor, np.ndarray)) else () for item in data}
    if len(shapes) > 1 and len({shape[:1] for shape in shapes}) == 1:
        raise UsageError(
            f"The data is a list of {len(data)} arrays of one length, and a list is read as examples. "
            "Pass the arrays as a tuple: (inputs, targets)."
        )


def _batching(loader: DataLoader[Any], batch_size: int | None) -> tuple[Any, int | None, bool]:
    """The sampler, the batch size and `drop_last` of a DataLoader over a map-style dataset. Or its batch sampler."""
    batching: Any = loader.batch_sampler
    if not behaves_as(batching, BatchSampler):
        if batch_size is not None:
            raise UsageError(
                f"batch_size={batch_size} was given, but the DataLoader's batch_sampler makes the batches. Omit it."
            )
        return batching, None, False
    _refuse_conflict(batching.batch_size, batch_size)
    return batching.sampler, batching.batch_size, batching.drop_last


def _refuse_shuffle(sampler: Any, shuffle: bool | None) -> None:
    if shuffle is not None:
        raise UsageError(
            f"shuffle={shuffle} cannot be honoured, as the DataLoader's {type(sampler).__name__} gives the order. "
            "Leave out one of them."
        )


def _refuse_conflict(own: int | None, given: int | None) -> None:
    if given is not None and given != own:
        raise UsageError(
            f"batch_size={given} was given, but the DataLoader has batch_size={own}. Set it on the "
            "DataLoader alone, where it counts the examples of all workers together."
        )
