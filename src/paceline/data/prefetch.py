"""Loads slices of a dataset ahead of need, on a thread or in a DataLoader's processes.

A request carries its own seed, so what it gives does not depend on where or when it is loaded.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset

from paceline.data.randomness import (
    LOADING,
    PrivateRandom,
    global_state,
    python_and_numpy_state,
    seed_globals,
)

Fetch = Callable[[list[int]], Any]


class Request(NamedTuple):
    indices: tuple[int, ...]
    seed: int


class Prefetcher(Protocol):
    depth: int
    """How many guesses it has use for."""

    def get(self, request: Request, guesses: Sequence[Request]) -> Any:
        """The batch of `request`. Earlier guesses that are not among `guesses` are thrown away."""

    def close(self) -> None: ...


class _Drew(BaseException):
    """A guess needs a global generator. Not an Exception, which the dataset might catch."""


_RANDOM_FUNCTIONS = frozenset(
    name + suffix
    for name in (
        *("rand", "randn", "randint", "randperm", "random", "uniform", "normal", "log_normal", "bernoulli"),
        *("binomial", "multinomial", "poisson", "cauchy", "exponential", "geometric", "gumbel_softmax"),
        *("dropout", "dropout1d", "dropout2d", "dropout3d", "_standard_gamma", "_sample_dirichlet"),
    )
    for suffix in ("", "_", "_like")
)


class _NoDraws(TorchFunctionMode):
    """Stops this thread before it draws from PyTorch's generator. Afterwards it would look like dropout."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _RANDOM_FUNCTIONS and kwargs.get("generator") is None:
            raise _Drew
        return func(*args, **kwargs)


class ThreadPrefetcher:
    """Loads guesses on one thread, until loading turns out to be random or bound to the caller's thread."""

    def __init__(self, fetch: Fetch) -> None:
        self.depth = 4
        self._fetch = fetch
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="paceline-prefetch")
        self._guesses: dict[Request, Future[Any]] = {}

    def get(self, request: Request, guesses: Sequence[Request]) -> Any:
        future = self._guesses.pop(request, None)
        self._keep(guesses if future else ())
        if future and future.exception() is None:
            batch = future.result()
        else:
            if future:  # loading it again here raises the user's error, if it is one
                self.close()
            batch = self._load_here(request)
        for guess in guesses[: self.depth]:
            if guess not in self._guesses:
                self._guesses[guess] = self._thread.submit(self._load_ahead, guess)
        return batch

    def close(self) -> None:
        self.depth = 0
        self._guesses.clear()
        self._thread.shutdown(cancel_futures=True)

    def _keep(self, wanted: Sequence[Request]) -> None:
        for guess in self._guesses.keys() - wanted:
            self._guesses.pop(guess).cancel()

    def _load_here(self, request: Request) -> Any:
        with PrivateRandom(request.seed).active():
            before = global_state() if self.depth else None
            batch = self._fetch(list(request.indices))
            drew = before is not None and before != global_state()
        if drew:
            self.close()
        return batch

    def _load_ahead(self, request: Request) -> Any:
        with LOADING, _NoDraws():
            before = python_and_numpy_state()
            batch = self._fetch(list(request.indices))
            if before != python_and_numpy_state():
                raise _Drew
        return batch


class _Requests(Dataset[Any]):
    """What a loader process holds: a dataset whose keys are requests, and whose items are batches."""

    def __init__(self, dataset: Any, collate: Callable[[Any, list[int]], Any]) -> None:
        self.dataset = dataset
        self.collate = collate

    def __getitem__(self, request: Request | None) -> Any:
        if request is None:
            return None
        seed_globals(request.seed)
        return self.collate(self.dataset, list(request.indices))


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


def _feed(waiting: deque[Request], sent: deque[Request | None]) -> Iterator[Request | None]:
    while True:
        sent.append(waiting.popleft() if waiting else None)
        yield sent[-1]


class ProcessPrefetcher:
    """Loads in the processes of one DataLoader iterator that never ends.

    That iterator keeps a fixed number of keys in flight, and takes one more for each result it hands
    over. When there is nothing to guess it is fed None, which costs a round trip and never blocks.
    """

    def __init__(self, recipe: DataLoader[Any], collate: Callable[[Any, list[int]], Any], seed: int) -> None:
        self.depth = recipe.num_workers * (recipe.prefetch_factor or 2)
        self._waiting: deque[Request] = deque()
        self._sent: deque[Request | None] = deque()
        self._arrived: dict[Request, Any] = {}
        self._results: Any = None
        self._open = lambda: DataLoader(
            _Requests(recipe.dataset, collate),
            batch_size=None,
            sampler=_feed(self._waiting, self._sent),
            collate_fn=_unchanged,
            generator=torch.Generator().manual_seed(seed),
            worker_init_fn=_StartProcess(recipe.worker_init_fn),
            num_workers=recipe.num_workers,
            prefetch_factor=recipe.prefetch_factor,
            pin_memory=recipe.pin_memory,
            timeout=recipe.timeout,
            multiprocessing_context=recipe.multiprocessing_context,
        )

    def get(self, request: Request, guesses: Sequence[Request]) -> Any:
        wanted = dict.fromkeys([request, *guesses])
        self._arrived = {key: batch for key, batch in self._arrived.items() if key in wanted}
        self._waiting.clear()
        self._waiting.extend(key for key in wanted if key not in self._arrived and key not in self._sent)
        try:
            if self._results is None:
                with LOADING:  # a fork must not catch another source's thread in the middle of a read
                    self._results = iter(self._open())
            while request not in self._arrived:
                key, outcome = self._receive()
                if key is not None and key in wanted:
                    self._arrived[key] = outcome
        except BaseException:
            self.close()
            raise
        outcome = self._arrived.pop(request)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _receive(self) -> tuple[Request | None, Any]:
        in_flight = len(self._sent)
        try:
            outcome = next(self._results)
        except Exception as error:
            # A dataset's error counts as a result, so a new key goes out. A death or a timeout does not.
            if len(self._sent) == in_flight or self._sent[0] is None:
                raise
            outcome = error
        return self._sent.popleft(), outcome

    def close(self) -> None:
        results, self._results = self._results, None
        self._sent.clear()
        self._arrived.clear()
        if results is not None:
            results.__del__()  # it has no close(), and a traceback may keep it from being collected
