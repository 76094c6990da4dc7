"""Opens the source for an IterableDataset, or for a DataLoader that Paceline has to iterate over."""

import warnings
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from paceline.data.pipelines import Pipeline, pipeline_of
from paceline.data.ready import ReadySource
from paceline.data.stream_shards import EXAMPLES_IN_A_BLOCK, StreamShardSource
from paceline.data.streams import StatefulProcesses, StatefulStream, Stream
from paceline.errors import PacelineWarning


def open_iterable(data: Any, seed: int, training: bool, float_dtype: torch.dtype) -> ReadySource:
    """As ready batches. Where it has shards, the source offers to read it by those."""
    if not isinstance(data, DataLoader):
        pipeline = pipeline_of(data)
        stream = StatefulStream(data, data) if pipeline.is_resumable else Stream(pipeline.for_epoch)
        return ReadySource(stream, seed, float_dtype, training, pipeline.advice)
    if data.persistent_workers:
        warnings.warn(
            "persistent_workers=True cannot be honoured for a DataLoader of ready batches: its processes start anew "
            "each epoch, so that an epoch which is read again is the same. Leave it out, or use a map-style dataset "
            "with a batch_size.",
            PacelineWarning,
            stacklevel=2,
        )
    if not isinstance(data.dataset, IterableDataset):
        batches = _like(data, data.dataset, sampler=data.sampler)
        return ReadySource(Stream(lambda epoch: batches), seed, float_dtype, training)
    pipeline = pipeline_of(data.dataset)
    stream = _through(data, pipeline, drop_last=data.drop_last and training)
    source = ReadySource(stream, seed, float_dtype, training, pipeline.advice)
    # A shard's last batch is short, which drop_last rules out.
    sharding = pipeline.sharding() if training and data.batch_size and not data.drop_last else None
    if sharding and sharding.count > 1 and data.batch_size:
        source.by_shards = partial(
            StreamShardSource, sharding, partial(_blocks_of, data), data.collate_fn, data.batch_size, seed, float_dtype,
            data.num_workers,
        )  # fmt: skip
    return source


def _blocks_of(loader: DataLoader[Any], shard: Any) -> Stream:
    processes = min(loader.num_workers, 1)
    ahead = max(2, 2 * (loader.batch_size or 1) // EXAMPLES_IN_A_BLOCK) if processes else None
    options = {"batch_size": EXAMPLES_IN_A_BLOCK, "collate_fn": list, "num_workers": processes}
    return _through(loader, pipeline_of(shard), prefetch_factor=ahead, **options)


def _through(loader: DataLoader[Any], pipeline: Pipeline, **options: Any) -> Stream:
    if not pipeline.is_resumable:
        return Stream(lambda epoch: _like(loader, pipeline.for_epoch(epoch), **options))
    items = _like(loader, pipeline.dataset, **options)
    return StatefulProcesses(items) if items.num_workers else StatefulStream(pipeline.dataset, items)


def _like(loader: DataLoader[Any], dataset: Any, **options: Any) -> DataLoader[Any]:
    """A copy without the generator and the persistent processes, whose state would depend on earlier readings."""
    kept = ("batch_size", "collate_fn", "worker_init_fn", "num_workers", "prefetch_factor", "timeout")
    return DataLoader(dataset, **{name: getattr(loader, name) for name in (*kept, "multiprocessing_context")} | options)
