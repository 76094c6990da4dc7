"""Reads a PyDataset or a tf.data.Dataset in the order in which Keras's own `fit` does.

Both keep state from pass to pass, so every worker must do to its copy what Keras would, in a replay too.
"""

import random
import re
import sys
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import keras
from paceline.data.nesting import map_leaves
from paceline.data.randomness import PrivateRandom
from paceline.keras.arrays import from_backend

_KEEPS_STATE = re.compile("Random|Rng|Multinomial|SampleDistorted|(Parameterized)?TruncatedNormal|Assign.*VariableOp")


class Dataset:
    """What a `Reader` tells its data of the epochs. This base is for the kinds of data that need not hear."""

    batches: int | None = None
    """In a pass, if that is known."""
    remembers_reading = False
    """Later passes depend on how much of this one is read."""
    is_repeatable = False
    """Its first pass is known to be the same in each launch, though a second would differ."""

    def begin_fit(self, builds: Callable[[], bool], seed: int) -> None:
        """Before the first epoch. `builds` says whether Keras would now take a batch to build the loss with."""

    def begin_epoch(self, begins_pass: bool, seed: int) -> None:
        """`seed` is for the global generators, which the data's own code may draw from."""

    def end_epoch(self, seed: int) -> None:
        """As `begin_epoch`."""

    def reshuffle(self, seed: int) -> None:
        """Has the data take another order, if a new pass alone does not."""

    def open_in_vain(self) -> None:
        """Keras starts a pass here that it never reads, if its backend starts passes before they are read."""


class IndexedDataset(Dataset):
    """A PyDataset. `earlier` counts the passes of the job's earlier fits, whose orders are not used again."""

    def __init__(self, dataset: Any, shuffle: bool, earlier: int) -> None:
        self._dataset = dataset
        self._shuffle = shuffle
        self._ended_epochs = earlier
        self.batches = dataset.num_batches
        self._order_seed = earlier

    def read(self) -> Iterator[Any]:
        """One pass."""
        batches = self._dataset.num_batches
        order = list(range(batches or 0))
        if self._shuffle:
            random.Random(self._order_seed).shuffle(order)
        for index in count() if batches is None else order:
            yield map_leaves(from_backend, self._dataset[index])

    def begin_fit(self, builds: Callable[[], bool], seed: int) -> None:
        self.end_epoch(seed)  # Keras does so, and many datasets count on it for their first shuffle.

    def begin_epoch(self, begins_pass: bool, seed: int) -> None:
        if begins_pass:  # A pass keeps its order if it spans several epochs, or is read again.
            self._order_seed = self._ended_epochs
        with PrivateRandom(seed).active():
            self._dataset.on_epoch_begin()

    def end_epoch(self, seed: int) -> None:
        self._ended_epochs += 1
        self.reshuffle(seed)

    def reshuffle(self, seed: int) -> None:
        with PrivateRandom(seed).active():
            self._dataset.on_epoch_end()


class TensorFlowDataset(Dataset):
    """A tf.data.Dataset. Each iterator moves its shuffles on, also one that Keras opens and never reads."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.batches = batches if (batches := int(dataset.cardinality())) > 0 else None
        stages = list(_stages(dataset))
        self._draws = any(map(_draws, stages))
        self.remembers_reading = self._draws or any("Cache" in type(stage).__name__ for stage in stages)
        shuffles = [stage for stage in stages if "Shuffle" in type(stage).__name__]
        self.is_repeatable = bool(shuffles) and all(map(_is_seeded, shuffles)) and not self._draws
        self._opens_eagerly = keras.config.backend() == "tensorflow"

    def read(self) -> Iterator[Any]:
        """One pass."""
        for batch in self._dataset:
            yield map_leaves(from_backend, batch)
        self.remembers_reading = self._draws  # The caches are full.

    def begin_fit(self, builds: Callable[[], bool], seed: int) -> None:
        if not self._opens_eagerly and builds():
            iter(self._dataset)

    def open_in_vain(self) -> None:
        if self._opens_eagerly:
            iter(self._dataset)


def is_tensorflow_dataset(x: Any) -> bool:
    """Whether `x` is a tf.data.Dataset, without importing TensorFlow."""
    return "tensorflow" in sys.modules and isinstance(x, sys.modules["tensorflow"].data.Dataset)


def _stages(dataset: Any) -> Iterator[Any]:
    yield dataset
    for source in dataset._inputs():  # The public way copies all the data into a graph.  # noqa: SLF001
        yield from _stages(source)


def _is_seeded(shuffle: Any) -> bool:
    return any(int(vars(shuffle).get(name, 0)) for name in ("_seed", "_seed2"))


def _draws(stage: Any) -> bool:
    """Whether a function of this stage, such as a `map`'s, has a generator or a variable that each call moves on."""
    for wrapper in stage._functions():  # noqa: SLF001
        graph = wrapper.function.graph.as_graph_def()
        nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
        if any(_KEEPS_STATE.match(node.op) for node in nodes):
            return True
    return False
