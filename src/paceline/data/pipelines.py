"""What Paceline knows of the streaming datasets of Hugging Face and webdataset, neither of which it imports.

What it does not recognize in one counts as a reason to read it whole, as any other IterableDataset.
"""

import copy
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from paceline.data.batch import digest
from paceline.data.files import without_folder
from paceline.data.nesting import map_leaves
from paceline.data.streams import has_state
from paceline.errors import UsageError

_SHUFFLE_BUFFER = "BufferShuffledExamplesIterable"
_HUGGING_FACE_STEPS_WITHIN_A_SHARD = frozenset((
    "ExamplesIterable", "ArrowExamplesIterable", "RebatchedArrowExamplesIterable", "SelectColumnsIterable",
    "MappedExamplesIterable", "FilteredExamplesIterable", "FormattedExamplesIterable", _SHUFFLE_BUFFER,
    "InterleavedShardsExamplesIterable", "VerticallyConcatenatedMultiSourcesExamplesIterable",
))  # fmt: skip
_NODE_SPLITTERS = frozenset(("single_node_only", "split_by_node"))
_SHUFFLES = frozenset(("_shuffle", "detshuffle"))
_WEBDATASET_STAGES_WITHIN_A_SHARD = _NODE_SPLITTERS | _SHUFFLES | frozenset((
    "split_by_worker", "StreamingOpen", "FileCache", "tar_file_expander", "group_by_keys", "tarfile_samples",
    "check_empty", "_decode", "_xdecode", "_map", "_map_dict", "_map_tuple", "_to_tuple", "_select", "_rename",
    "_rename_keys", "_extract_keys", "_associate",
))  # fmt: skip
_AS_SHARDS = (
    "A webdataset pipeline that every worker reads needs the same `seed` on all, and cannot be resampled. Or let each "
    "worker read files of its own: session.batches(paceline.Shards(urls, lambda url: wds.WebDataset(url, "
    "shardshuffle=False, nodesplitter=None).decode().to_tuple(...), shuffle_buffer=1000), batch_size)."
)


@dataclass(frozen=True)
class StreamShards:
    """A dataset as `count` datasets, which together have each of its examples once."""

    count: int
    shard: Callable[[int, int], Any]
    """From its number and the epoch."""
    is_shuffled: bool
    names: str
    """A hash of what the shards are, in their order."""


class Pipeline:
    """An IterableDataset of no library that is known here. It has shards if it has `num_shards` and `shard`."""

    advice = ""
    """For workers that read different batches from it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    @property
    def yields_examples(self) -> bool:
        """Whether `batches` may take it with a batch_size."""
        return has_state(self.dataset)

    @property
    def is_resumable(self) -> bool:
        """Whether its `state_dict` is worth a try."""
        return has_state(self.dataset)

    def for_epoch(self, epoch: int) -> Any:
        """The dataset that every worker is to read."""
        return self.dataset

    def sharding(self) -> StreamShards | None:
        """None if it has to be read whole."""
        count = getattr(self.dataset, "num_shards", None)
        if not (isinstance(count, int) and has_state(self.dataset) and callable(getattr(self.dataset, "shard", None))):
            return None
        return StreamShards(count, lambda number, epoch: self.dataset.shard(count, number), False, "")


class _HuggingFace(Pipeline):
    """A `datasets.IterableDataset`. Its steps are private, but nothing else tells whether it shuffles or skips."""

    advice = "Give the dataset's `shuffle` and `interleave_datasets` a seed."

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        if getattr(getattr(dataset, "_distributed", None), "world_size", 1) > 1:
            raise UsageError(
                "The dataset has been through split_dataset_by_node, so it has only one rank's share of the data. "
                "Pass the whole dataset: Paceline does the sharing."
            )
        self._steps = list(_steps_of(getattr(dataset, "_ex_iterable", None)))
        self._is_shuffled = any(type(step).__name__ == _SHUFFLE_BUFFER for step in self._steps)

    @property
    def is_resumable(self) -> bool:
        return not self._is_shuffled  # Its state leaves out the examples in the buffer.

    def sharding(self) -> StreamShards | None:
        if getattr(self.dataset, "_starting_state_dict", None):  # The script has loaded a place in the whole.
            return None
        for step in self._steps:
            if type(step).__name__ not in _HUGGING_FACE_STEPS_WITHIN_A_SHARD or getattr(step, "with_indices", False):
                return None
        files = [v for step in self._steps for v in getattr(step, "kwargs", {}).values() if isinstance(v, list)]
        seeds = [repr(step.generator.bit_generator.state) for step in self._steps if hasattr(step, "generator")]
        names = digest([map_leaves(without_folder, [list(each) for each in files]), seeds])
        return StreamShards(self.dataset.num_shards, self._shard, self._is_shuffled, names)

    def _shard(self, number: int, epoch: int) -> Any:
        shard = self.dataset.shard(self.dataset.num_shards, number)
        shard.set_epoch(epoch if self._is_shuffled else 0)
        return shard


def _steps_of(step: Any) -> Iterator[Any]:
    yield step
    for inner in [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", ()):
        yield from _steps_of(inner)


class _WebDataset(Pipeline):
    """A `webdataset.DataPipeline`, which as it comes splits by rank, and seeds its shuffles from the clock."""

    advice = _AS_SHARDS

    @property
    def yields_examples(self) -> bool:
        return not any(_name(stage) in ("_batched", "DataLoader") for stage in self.dataset.pipeline)

    def for_epoch(self, epoch: int) -> Any:
        return _repeatable(self.dataset, epoch, _has_unseeded_shuffle(self.dataset))

    def sharding(self) -> StreamShards | None:
        first, *rest = self.dataset.pipeline
        is_list = _name(first) == "SimpleShardList" and self.dataset.repetitions == 1
        if not is_list or not _WEBDATASET_STAGES_WITHIN_A_SHARD.issuperset(map(_name, rest)):
            return None
        is_shuffled = first.seed is not None or any(map(_shuffles, rest))
        return StreamShards(len(first.urls), self._shard, is_shuffled, digest(without_folder(first.urls)))

    def _shard(self, number: int, epoch: int) -> Any:
        shard = _repeatable(self.dataset, epoch, reseeds=True)
        first, *rest = shard.pipeline
        first = copy.copy(first)
        first.urls = [first.urls[number]]
        shard.pipeline = [first, *(stage for stage in rest if _name(stage) != "check_empty")]
        return shard


def _name(stage: Any) -> str:
    return str(getattr(getattr(stage, "f", stage), "__name__", type(stage).__name__))


def _shuffles(stage: Any) -> bool:
    if _name(stage) != "_shuffle":
        return _name(stage) == "detshuffle"
    return bool((stage.args[0] if stage.args else stage.kw.get("bufsize", 2)) > 1)


def _has_unseeded_shuffle(stage: Any) -> bool:
    if isinstance(stage, DataLoader):
        return _has_unseeded_shuffle(stage.dataset)
    if _is_from(stage, "webdataset", "DataPipeline"):
        return any(map(_has_unseeded_shuffle, stage.pipeline))
    return _name(stage) == "_shuffle" and _shuffles(stage) and stage.kw.get("seed") is stage.kw.get("rng") is None


def _repeatable(stage: Any, epoch: int, reseeds: bool) -> Any:
    """A copy for all ranks. If it `reseeds`, its shuffles follow the global generator, which a `Reading` seeds."""
    if reseeds and _name(stage) in _SHUFFLES:
        return partial(_shuffled, stage)
    if _name(stage) == "detshuffle":
        stage = copy.copy(stage)
        stage.epoch = epoch - 1
    elif isinstance(stage, DataLoader):
        stage = copy.copy(stage)
        vars(stage).update(dataset=_repeatable(stage.dataset, epoch, reseeds), persistent_workers=False)
    elif _is_from(stage, "webdataset", "DataPipeline"):
        stage = copy.copy(stage)
        stage.pipeline = [_repeatable(s, epoch, reseeds) for s in stage.pipeline if _name(s) not in _NODE_SPLITTERS]
    return stage


def _shuffled(stage: Any, items: Iterator[Any]) -> Any:
    stage, seed = copy.copy(stage), random.getrandbits(32)
    if _name(stage) == "detshuffle":
        stage.seed, stage.epoch = seed, -1
        return stage.run(items)
    stage.kw = stage.kw | {"seed": seed, "rng": None}
    return stage(items)


def _is_from(dataset: Any, package: str, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.split(".")[0] == package for kind in type(dataset).__mro__)


def pipeline_of(dataset: Any) -> Pipeline:
    """What is known of an iterable dataset."""
    if _is_from(dataset, "datasets", "IterableDataset"):
        return _HuggingFace(dataset)
    return _WebDataset(dataset) if _is_from(dataset, "webdataset", "DataPipeline") else Pipeline(dataset)
