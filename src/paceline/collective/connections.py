"""The private Gloo and NCCL backends of a cut model's workers, for as long as they stay the same workers.

Any thread may abort them, which ends every wait at once. Calls that cannot be polled run on a thread that is then
left behind.
"""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from paceline.collective import backends
from paceline.collective.group import has_finished, in_background
from paceline.collective.store import CoordinatorStore
from paceline.protocol.exceptions import GroupBroken
from paceline.protocol.view import JobAccess

Ranks = tuple[int, ...]
"""Worker indices, in rising order."""

_POLL = 0.02
_CLOSING_SECONDS = 1.0
"""An aborted operation ends within this, unless it is still connecting."""
_T = TypeVar("_T")


@dataclass
class Subgroup:
    """One backend, and its connections to the other ranks in it."""

    backend: Any
    is_nccl: bool
    needed: set[int] = field(default_factory=set)
    connected: set[int] = field(default_factory=set)
    """Those that some operation has needed, and those that are known to have been made."""

    @property
    def may_be_connecting(self) -> bool:
        """Gloo connects two ranks within their first operation."""
        return not self.needed <= self.connected

    def peers(self, in_ring: bool) -> set[int]:
        """Those with which a collective exchanges data."""
        rank, size = self.backend.rank(), self.backend.size()
        return ({(rank + 1) % size, (rank - 1) % size} if in_ring else set(range(size))) - {rank}


class Connections:
    """Builds each subgroup at its first use. `Subgroups` has one of these at a time."""

    def __init__(
        self, job: JobAccess | None, name: str, rank: int, host: str, device: torch.device, timeout: float
    ) -> None:
        """A lone process has no `job` to meet in."""
        self._rank = rank
        self._host = host
        self._device = device
        self._timeout = timeout
        self._aborted = aborted = Future[None]()  # The store must not refer to this object.
        self._store = CoordinatorStore(job, name, lambda: not aborted.done(), timeout) if job else dist.HashStore()
        self._subgroups: dict[tuple[Ranks, str, bool], Subgroup] = {}
        self._pending: dict[int, Any] = {}
        """Gloo's collectives that nobody has seen finish. A backend cannot be deleted while it has any."""
        self._calls = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
        self._caller: threading.Thread | None = None
        self._is_starting = False
        self._aborting = threading.Lock()  # Between the script's thread and the watchdog.

    @property
    def is_aborted(self) -> bool:
        """From then on every operation raises GroupBroken."""
        return self._aborted.done()

    def subgroup(self, ranks: Ranks, purpose: str, on_nccl: bool, connects_now: bool = False) -> Subgroup:
        """Unless it `connects_now`, a rank's first operation with another waits for that one, even if it is a send."""
        self.check_wanted()
        key = (ranks, purpose, on_nccl)
        if key not in self._subgroups:
            self._subgroups[key] = self.call(partial(self._build, *key, connects_now))
        return self._subgroups[key]

    def start(self, subgroup: Subgroup, collective: Callable[[Any], Any], in_ring: bool = True) -> Callable[[], None]:
        """Starts `collective(backend)`, and gives what waits for it. Under NCCL only the GPU waits."""
        if subgroup.is_nccl:
            return collective(subgroup.backend).wait  # type: ignore[no-any-return]
        peers = subgroup.peers(in_ring)
        subgroup.needed |= peers
        self._is_starting = True
        try:
            self.check_wanted()  # Only now, so that an abort which this misses knows of the operation.
            work = collective(subgroup.backend)
            self._pending[id(work)] = work
        finally:
            self._is_starting = False

        def finish() -> None:
            while not has_finished(work, _POLL):
                self.check_wanted()
            self._pending.pop(id(work), None)
            work.wait()
            subgroup.connected |= peers

        return finish

    def call(self, function: Callable[[], _T]) -> _T:
        """Runs what may block for ever, as a receive from a frozen worker does."""
        self.check_wanted()
        if self._caller is None:
            self._caller = threading.Thread(target=self._serve_calls, name="paceline-connections", daemon=True)
            self._caller.start()
        future = Future[_T]()
        self._calls.put((function, future))
        either: list[Future[Any]] = [future, self._aborted]
        wait(either, return_when=FIRST_COMPLETED)
        self.check_wanted()
        return future.result()

    def check_wanted(self) -> None:
        """Raises once it is aborted."""
        if self._aborted.done():
            raise GroupBroken("Another worker was lost.")

    def check(self) -> None:
        """Raises unless all that was started has really arrived. With NCCL, `wait` only orders the device's work."""
        if on_nccl := [subgroup for subgroup in list(self._subgroups.values()) if subgroup.is_nccl]:
            torch.get_device_module(self._device).synchronize(self._device)
        for subgroup in on_nccl:
            backends.check(subgroup.backend)
        self.check_wanted()

    def abort(self) -> None:
        """Returns at once, and ends the backends in the background."""
        with self._aborting:
            if self._aborted.done():
                return
            self._aborted.set_result(None)
        self._calls.put(None)
        in_background("paceline-drop-group", self._drop)

    def _build(self, ranks: Ranks, purpose: str, on_nccl: bool, connects_now: bool) -> Subgroup:
        # Subgroups for one purpose have no rank in common, or differ in these.
        store = dist.PrefixStore(f"{purpose} {on_nccl} {hash(ranks)} {len(ranks)}", self._store)
        place = ranks.index(self._rank), len(ranks)
        if on_nccl:
            backend = backends.nccl(store, *place, self._timeout)
            backend.allreduce([torch.zeros(1, device=self._device)]).wait()  # It connects at first use.
            return Subgroup(backend, is_nccl=True)
        backend = backends.gloo(store, *place, self._host, self._timeout, is_lazy=not connects_now)
        return Subgroup(backend, False, connected=set(range(len(ranks))) if connects_now else set())

    def _serve_calls(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        while call := self._calls.get():
            function, future = call
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
            del call, function, future

    def _is_busy(self) -> bool:
        is_calling = self._caller is not None and self._caller.is_alive()
        return is_calling or self._is_starting or not all(work.is_completed() for work in list(self._pending.values()))

    def _drop(self) -> None:
        connecting = []
        for subgroup in list(self._subgroups.values()):
            if subgroup.is_nccl:
                in_background("paceline-abort-group", subgroup.backend.abort, may_hang=True)
            elif subgroup.may_be_connecting:
                connecting.append(subgroup)
            else:
                backends.abort_gloo(subgroup.backend, list(subgroup.needed))
        if not connecting and self._becomes_idle(_CLOSING_SECONDS):
            self._forget()
        elif threading.main_thread().is_alive():
            in_background("paceline-keep-group", partial(self._keep_until_idle, connecting), may_hang=True)

    def _keep_until_idle(self, connecting: list[Subgroup]) -> None:
        """Deleting a backend would block until its operations time out, also at the interpreter's exit."""
        while not self._becomes_idle(60, poll=1.0) or not threading.main_thread().is_alive():
            time.sleep(1)
        while connecting:  # The store refuses by now, so this begins no connection.
            backends.abort_gloo(connecting[-1].backend, list(connecting[-1].needed))
            connecting.pop()
        in_background("paceline-drop-group", self._forget)

    def _becomes_idle(self, seconds: float, poll: float = _POLL) -> bool:
        deadline = time.monotonic() + seconds
        while self._is_busy():
            if time.monotonic() > deadline:
                return False
            time.sleep(poll)
        return True

    def _forget(self) -> None:
        self._pending.clear()
        self._subgroups.clear()
