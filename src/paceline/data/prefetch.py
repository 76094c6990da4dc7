"""Loads slices of a dataset ahead of need, on a thread or in a DataLoader's processes.

A request carries its own seed, so what it gives does not depend on where or when it is loaded.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import DataLoader, Dataset

from paceline.data.draws import GlobalDraw, no_draws, watch_numpy
from paceline.data.processes import LoaderProcesses
from paceline.data.randomness import (
    LOADING,
    PrivateRandom,
    Seedings,
    global_state,
    python_and_numpy_state,
    seed_globals,
)

Fetch = Callable[[list[int]], Any]
_NEGLIGIBLE_SECONDS = 0.001


class LoadRequest(NamedTuple):
    """One slice to load: its dataset indices, and the seed of the global generators while it loads."""

    indices: tuple[Any, ...]
    seed: int


class Prefetcher(Protocol):
    """Loads batches for a `SliceLoader`, and meanwhile starts on those that will probably be wanted next."""

    depth: int
    """How many upcoming requests it can prefetch."""
    has_drawn: bool
    """Loading some batch has drawn from a global generator."""

    def get(self, request: LoadRequest, upcoming: Sequence[LoadRequest]) -> Any:
        """The batch of `request`. What was prefetched earlier, and is not in `upcoming`, is thrown away."""

    def close(self) -> None:
        """Ends its thread or its processes."""


class ThreadPrefetcher:
    """Prefetches on one thread, until loading turns out to be random, mostly Python, or bound to a thread."""

    def __init__(self, fetch: Fetch) -> None:
        self.depth = 4
        self.has_drawn = False
        self._fetch = fetch
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="paceline-prefetch")
        self._futures: dict[LoadRequest, Future[Any]] = {}

    def get(self, request: LoadRequest, upcoming: Sequence[LoadRequest]) -> Any:
        """The batch of `request`: the thread's result if it has one, or else loaded on the calling thread."""
        future = self._futures.pop(request, None)
        self._keep(upcoming if future else ())
        if future and future.exception() is None:
            batch = future.result()
        else:
            if future:  # loading it again here raises the user's error, if it is one
                self.close()
            batch = self._load_here(request)
        try:
            for later in upcoming[: self.depth]:
                if later not in self._futures:
                    watch_numpy()
                    self._futures[later] = self._thread.submit(self._load_on_thread, later)
        except RuntimeError:  # at exit, where a session may still evaluate, a pool takes no work
            self.close()
        return batch

    def close(self) -> None:
        """Joins the thread. Later requests are loaded on the calling thread."""
        self.depth = 0
        self._futures.clear()
        self._thread.shutdown(cancel_futures=True)

    def _keep(self, wanted: Sequence[LoadRequest]) -> None:
        for later in self._futures.keys() - wanted:
            self._futures.pop(later).cancel()

    def _load_here(self, request: LoadRequest) -> Any:
        with PrivateRandom(request.seed).active():
            before = None if self.has_drawn else global_state()
            batch = self._fetch(list(request.indices))
            drew = before is not None and before != global_state()
        if drew:
            self.has_drawn = True
            self.close()
        return batch

    def _load_on_thread(self, request: LoadRequest) -> Any:
        with LOADING:
            seedings, before = Seedings.count, python_and_numpy_state()
            began = perf_counter()
            with no_draws() as overhead:
                batch = self._fetch(list(request.indices))
            if overhead() > max(_NEGLIGIBLE_SECONDS, (perf_counter() - began) / 3):
                self.depth = 0  # Python code holds the GIL, so on the thread it would only be slower.
            if before != python_and_numpy_state() and seedings == Seedings.count and seedings % 2 == 0:
                raise GlobalDraw  # perhaps a draw by compiled code, which cannot be stopped
        return batch


class _Requests(Dataset[Any]):
    """What a loader process holds: a dataset whose keys are requests, and whose items are batches.

    With each batch comes whether loading it drew from a global generator.
    """

    def __init__(self, dataset: Any, collate: Callable[[Any, list[int]], Any]) -> None:
        self.dataset = dataset
        self.collate = collate

    def __getitem__(self, request: LoadRequest | None) -> Any:
        if request is None:
            return None
        seed_globals(request.seed)
        before = global_state()
        return self.collate(self.dataset, list(request.indices)), before != global_state()


class _StartProcess:
    """Lets the user's code find its own dataset in `get_worker_info()`, as under its own DataLoader."""

    def __init__(self, worker_init_fn: Callable[[int], None] | None) -> None:
        self.worker_init_fn = worker_init_fn

    def __call__(self, index: int) -> None:
        info: Any = torch.utils.data.get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)
        if self.worker_init_fn is not None:
            self.worker_init_fn(index)


def _unchanged(batch: Any) -> Any:
    return batch


def _feed(waiting: deque[LoadRequest], sent: deque[LoadRequest | None]) -> Iterator[LoadRequest | None]:
    while True:
        sent.append(waiting.popleft() if waiting else None)
        yield sent[-1]


class ProcessPrefetcher:
    """Prefetches in the processes of one DataLoader iterator that never ends.

    That iterator keeps a fixed number of keys in flight, and takes one more for each result it hands
    over. When there is nothing to prefetch it is fed None, which costs a round trip and never blocks.
    """

    def __init__(self, loader: DataLoader[Any], collate: Callable[[Any, list[int]], Any], seed: int) -> None:
        self.depth = loader.num_workers * (loader.prefetch_factor or 2)
        self.has_drawn = False
        self._waiting: deque[LoadRequest] = deque()
        self._sent: deque[LoadRequest | None] = deque()
        self._arrived: dict[LoadRequest, Any] = {}
        self._results: LoaderProcesses | None = None
        self._open = partial(
            DataLoader,
            _Requests(loader.dataset, collate),
            batch_size=None,
            collate_fn=_unchanged,
            generator=torch.Generator().manual_seed(seed),
            worker_init_fn=_StartProcess(loader.worker_init_fn),
            num_workers=loader.num_workers,
            prefetch_factor=loader.prefetch_factor,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context,
        )

    def get(self, request: LoadRequest, upcoming: Sequence[LoadRequest]) -> Any:
        """The batch of `request`. It starts the processes if they are not running."""
        if self._results and not self._results.is_open:  # at exit, where a session may still evaluate
            self.close()
        wanted = dict.fromkeys([request, *upcoming])
        self._arrived = {key: batch for key, batch in self._arrived.items() if key in wanted}
        self._waiting.clear()
        self._waiting.extend(key for key in wanted if key not in self._arrived and key not in self._sent)
        try:
            if self._results is None:
                with LOADING:  # a fork must not catch another source's thread in the middle of a read
                    self._results = LoaderProcesses(self._open(sampler=_feed(self._waiting, self._sent)))
            while request not in self._arrived:
                key, outcome = self._receive(self._results)
                if key is not None and key in wanted:
                    self._arrived[key] = outcome
        except BaseException:
            self.close()
            raise
        outcome = self._arrived.pop(request)
        if isinstance(outcome, Exception):
            raise outcome
        batch, drew = outcome
        self.has_drawn |= drew
        return batch

    def _receive(self, results: LoaderProcesses) -> tuple[LoadRequest | None, Any]:
        in_flight = len(self._sent)
        try:
            outcome = next(results)
        except Exception as error:
            # A dataset's error counts as a result, so a new key goes out. A death or a timeout does not.
            if len(self._sent) == in_flight or self._sent[0] is None:
                raise
            outcome = error
        return self._sent.popleft(), outcome

    def close(self) -> None:
        """Ends the processes. A later `get` starts new ones."""
        results, self._results = self._results, None
        self._sent.clear()
        self._arrived.clear()
        if results is not None:
            results.close()


class PersistentLoaders:
    """The processes of loaders with `persistent_workers`, which a session keeps from one call to the next.

    As in PyTorch, they also end when their loader is collected.
    """

    def __init__(self) -> None:
        self._kept: WeakKeyDictionary[DataLoader[Any], ProcessPrefetcher] = WeakKeyDictionary()

    def keep(self, loader: DataLoader[Any], unstarted: ProcessPrefetcher) -> ProcessPrefetcher:
        """The loader's prefetcher: `unstarted`, if it has none yet. Sources may share it, even at once."""
        return self._kept.setdefault(loader, unstarted)

    def close(self) -> None:
        """Ends the processes of every loader."""
        while self._kept:
            self._kept.popitem()[1].close()
