"""Iterables that can be read only in sequence: from their start, or if they have `state_dict` from a saved state."""

import copy
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from paceline.data.processes import LoaderProcesses
from paceline.errors import UsageError
from paceline.tensors import tree

Items = Generator[tuple[Any, Any], None, None]
"""Each item, after the state from which a reading would begin with it; or after None, where there is no such state."""
_UNSET = object()


class Stream:
    """What `start(epoch)` gives. It has no state, so each reading begins at its start."""

    is_stateful = False

    def __init__(self, start: Callable[[int], Iterable[Any]]) -> None:
        self._start = start

    def read(self, epoch: int, state: Any = None) -> Items:
        """One pass, from `state` on."""
        iterable = self._start(epoch)
        if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
            raise UsageError(
                f"The function given as data returned a {type(iterable).__name__}. "
                "It must yield batches, or return an iterable of them."
            )
        with _opened(iterable) as items:
            for item in items:
                yield None, item

    def undoing(self) -> Callable[[], None]:
        """Before a reading: gives a function that leaves the user's object as if that reading had never begun."""
        return lambda: None


def has_state(dataset: Any) -> bool:
    """Whether it can say where its iteration is, and go on from there."""
    return callable(getattr(dataset, "state_dict", None)) and callable(getattr(dataset, "load_state_dict", None))


class StatefulStream(Stream):
    """A dataset with `state_dict`, read through `items`: itself, or a DataLoader without processes over it."""

    is_stateful = True

    def __init__(self, dataset: Any, items: Iterable[Any]) -> None:
        self._dataset = dataset
        self._items = items

    def read(self, epoch: int, state: Any = None) -> Items:
        with _loaded(self._dataset, state), _opened(self._items) as items:
            before = state
            for item in items:
                after = _state_of(self._dataset)
                yield before, item
                before = after

    def undoing(self) -> Callable[[], None]:
        # Not by load_state_dict alone: a state from between two passes may mean the end of the last one.
        attributes, state = dict(_attributes(self._dataset)), _state_of(self._dataset)

        def undo() -> None:
            _attributes(self._dataset).clear()
            _attributes(self._dataset).update(attributes)
            if isinstance(state, bytes) and _state_of(self._dataset) != state:
                self._dataset.load_state_dict(tree.loads(state))

        return undo


class StatefulProcesses(Stream):
    """A DataLoader whose processes each have a copy of a dataset with `state_dict`. Its state is a list of theirs."""

    is_stateful = True

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader

    def read(self, epoch: int, state: Any = None) -> Items:
        loader = copy.copy(self._loader)
        states = list(state or [None] * loader.num_workers)
        if len(states) != loader.num_workers:
            return
        loader.collate_fn = partial(_collate_with_state, loader.collate_fn, loader.batch_size)
        loader.worker_init_fn = partial(_start_process, loader.worker_init_fn, states.copy())
        last = loader.num_workers
        with _opened(loader) as items:
            for item, process, after in items:
                # The processes take turns, and a new reading begins with the first.
                is_usable = process <= last and _ENDED not in states and any(states)
                failure = next((each for each in states if isinstance(each, str) and each != _ENDED), None)
                yield failure or (states.copy() if is_usable else None), item
                states[process], last = after, process


_ENDED = "ended"
"""In place of the state of a process that has run past its end, and so may have gone back to its start."""


def _collate_with_state(collate: Callable[[Any], Any], batch_size: int | None, examples: Any) -> tuple[Any, int, Any]:
    info: Any = get_worker_info()
    has_ended = batch_size is not None and len(examples) < batch_size
    return collate(examples), info.id, _ENDED if has_ended else _state_of(info.dataset)


def _start_process(worker_init_fn: Callable[[int], None] | None, states: list[Any], index: int) -> None:
    if worker_init_fn is not None:
        worker_init_fn(index)
    if states[index] is not None:
        info: Any = get_worker_info()
        info.dataset.load_state_dict(tree.loads(states[index]))


def _state_of(dataset: Any) -> bytes | str:
    """Encoded; or as a text, why it cannot be."""
    try:
        return tree.dumps(dataset.state_dict())
    except Exception as error:  # The data can still be read from its start.
        return f"its state cannot be saved ({error})"


def _attributes(dataset: Any) -> dict[str, Any]:
    return getattr(dataset, "__dict__", {})


@contextmanager
def _loaded(dataset: Any, state: bytes | None) -> Iterator[None]:
    """Loads the state for one pass. Some datasets would begin every later pass there too."""
    if state is None:
        yield
        return
    attributes = _attributes(dataset)
    before = dict(attributes)
    dataset.load_state_dict(tree.loads(state))
    loaded = {name: value for name, value in attributes.items() if before.get(name, _UNSET) is not value}
    try:
        yield
    finally:
        for name, value in loaded.items():
            if name in before and attributes.get(name) is value and "epoch" not in name:
                attributes[name] = before[name]


@contextmanager
def _opened(iterable: Iterable[Any]) -> Iterator[Iterator[Any]]:
    if type(iterable) is DataLoader and iterable.num_workers and not iterable.persistent_workers:
        with closing(LoaderProcesses(iterable)) as items:
            yield items
    else:
        with closing(_each(iterable)) as own:
            yield own


def _each(iterable: Iterable[Any]) -> Generator[Any, None, None]:
    yield from iterable
