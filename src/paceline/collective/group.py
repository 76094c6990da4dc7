"""The private process group of one membership under `allreduce`. Every wait on it can be cancelled.

Building, aborting and deleting a group may block, NCCL's for ever while it connects. So those run on background
threads, and operations are polled.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from datetime import timedelta
from itertools import chain, repeat
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.collective import backends
from paceline.collective.operations import cost_of_sum, gather_bytes
from paceline.collective.store import CoordinatorStore, KeyNotGiven
from paceline.protocol.step import Group
from paceline.protocol.view import JobAccess
from paceline.tracing import phases

_log = logging.getLogger("paceline")
SPIN_SECONDS = 0.002
"""An idle core takes longer to wake than most waits for a peer last."""
_POLL = 0.05
_SWAP_BYTES = 1 << 20
"""Two ranks swap so much, and each adds both terms. That sends the same bytes as a ring, in half the round trips.

It costs more CPU time, so it pays only where the round trips are much of the time.
"""
_QUESTIONS_A_SECOND = 1000
_CONNECT_SECONDS = 300
"""NCCL takes minutes to connect thousands of ranks."""
_threads: list[threading.Thread] = []
"""Only those that may hang are daemons: the interpreter crashes if it exits while a group is being deleted."""


class CollectiveFailed(Exception):
    """The buffers hold partial sums, and may still be written. Use neither them nor the group again."""

    def reported(self, what: str, is_repeated: bool) -> str:
        """Logs that `what` failed, and gives the cause for a Vote. A death explains one failure, but not a second."""
        _log.log(logging.WARNING if is_repeated else logging.DEBUG, "%s failed: %s", what, self)
        return str(self)[:2000]


class Collective:
    """One rank's Gloo and NCCL backends, each built at first use, and its pending operations. A `Reducer` owns it.

    A method that waits calls `is_wanted` now and then, and raises CollectiveFailed once that gives False.
    """

    def __init__(
        self, job: JobAccess, session: int, group: Group, host: str, device: torch.device, lease: float
    ) -> None:
        self.group = group
        self.sent = 0
        """Bytes, since the group was made."""
        self.rank = group.rank
        self.size = group.size
        self.host = host
        self._device = device
        # For connecting, and for operations to which all ranks are known to have come.
        self.timeout = max(lease, 2.0)
        self._dropped = dropped = threading.Event()  # The store must not refer to this object.
        self._job, self._is_open = job, lambda: not dropped.is_set()
        self._prefix = f"{session}/{group.first}/{group.number}"
        self._store = self.store_for("sums")
        self._groups: dict[str, Future[Any]] = {}
        self._work: list[tuple[Any, bool]] = []
        self._swapped: list[tuple[Tensor, Tensor]] = []
        """Tensors that are being sent to the only other rank, each with the memory for that rank's."""
        self._ring = {(self.rank + 1) % self.size, (self.rank - 1) % self.size} - {self.rank}
        self._needed: set[int] = set()
        self._connected: set[int] = set()
        """The ranks that some operation on Gloo has needed, and those to which it is known to have connected."""
        self._connecting: list[Any] = []
        """The pending operations that need others than those."""
        self._is_patient = False

    def wait_for_slow_ranks(self, waits: bool) -> None:
        """If so, a sum on Gloo has no timeout, and ends only when it is done or not wanted."""
        self._is_patient = waits

    def start_sum(self, tensor: Tensor, is_wanted: Callable[[], bool]) -> None:
        """Starts an all-reduce in place. `finish` waits for it."""
        if self.is_on_nccl(tensor):
            self._start(lambda group: group.allreduce([tensor]), True, is_wanted)
        else:
            # Without connections, nothing could abort it.
            is_patient = self._is_patient and self._ring <= self._connected
            timeout = backends.WITHOUT_TIMEOUT if is_patient else timedelta(seconds=self.timeout)
            held = sum(theirs.nbytes for _, theirs in self._swapped)
            if self.size == 2 and tensor.is_cpu and held + tensor.nbytes <= _SWAP_BYTES:
                self._swapped.append((tensor, theirs := torch.empty_like(tensor)))
                self._start(lambda group: backends.start_gloo_swap(group, tensor, theirs, timeout), False, is_wanted)
            else:
                self._start(lambda group: backends.start_gloo_sum(group, tensor, timeout), False, is_wanted)
        self.sent += cost_of_sum(tensor, self.size)

    def is_on_nccl(self, tensor: Tensor) -> bool:
        """Whether operations on it are kernels on the GPU, which the host need not wait for one by one."""
        return self.group.own_gpus and tensor.device.type == self._device.type

    def exchange_rows(self, rows: Tensor, is_wanted: Callable[[], bool]) -> Tensor:
        """Sends row r to rank r, and gives the rows that came, by sender. Under NCCL they are whole after `finish`."""
        theirs, on_nccl = torch.empty_like(rows), self.is_on_nccl(rows)
        self._start(lambda group: group.alltoall_base(theirs, rows, [], []), on_nccl, is_wanted, in_ring=False)
        self.order(is_wanted)
        self.sent += rows.nbytes * (self.size - 1) // self.size
        return theirs

    def gather_rows(self, row: Tensor, is_wanted: Callable[[], bool]) -> Tensor:
        """Every rank's tensor, stacked in rank order. Under NCCL it is whole after `finish`."""
        rows, on_nccl = row.new_empty(self.size, *row.shape), self.is_on_nccl(row)
        self._start(lambda group: group.allgather([list(rows)], [row]), on_nccl, is_wanted)
        self.order(is_wanted)
        self.sent += row.nbytes * (self.size - 1)
        return rows

    def all_to_all(self, outgoing: list[bytes], is_wanted: Callable[[], bool]) -> list[bytes]:
        """Sends each rank its own bytes, and gives those that each had for this one."""
        lengths = [len(data) for data in outgoing]
        sizes = [int(row[self.rank]) for row in self._gather(torch.tensor(lengths), is_wanted)]
        ours = torch.frombuffer(bytearray(b"".join(outgoing)), dtype=torch.uint8)
        theirs = torch.empty(sum(sizes), dtype=torch.uint8)
        self._start(lambda group: group.alltoall_base(theirs, ours, sizes, lengths), False, is_wanted, in_ring=False)
        self.finish(is_wanted)
        self.sent += len(ours) - lengths[self.rank]
        return [part.numpy().tobytes() for part in theirs.split(sizes)]

    def gather(self, data: bytes, is_wanted: Callable[[], bool]) -> list[bytes]:
        """Every rank's bytes, in rank order."""
        return gather_bytes(data, lambda tensor: self._gather(tensor, is_wanted))

    def finish(self, is_wanted: Callable[[], bool]) -> None:
        """Waits for all that was started."""
        waits = pauses(self.group) if self._work else iter(())
        while self._work:
            work, on_nccl = self._work[0]
            deadline = time.monotonic() + 3 * self.timeout  # Before NCCL's own, which is for a host that is stuck.
            try:
                while not (_spin if on_nccl else has_finished)(work, next(waits)):
                    if not is_wanted():
                        raise CollectiveFailed("The membership changed.")
                    if on_nccl and time.monotonic() > deadline:
                        raise CollectiveFailed(f"NCCL has not finished a sum in {3 * self.timeout:g} s.")
                work.wait()
                if on_nccl:
                    backends.check(self._groups["nccl"].result())
            except RuntimeError as error:
                raise CollectiveFailed(str(error)) from None
            del self._work[0]
            if self._is_patient:  # The coordinator is told how long each operation has waited.
                phases.restart()
        if self._connecting:
            self._connected, self._connecting = self._needed.copy(), []
        while self._swapped:
            ours, theirs = self._swapped.pop()
            ours.add_(theirs)

    def order(self, is_wanted: Callable[[], bool]) -> None:
        """What the caller computes next comes after all that was started. Under NCCL only the GPU waits for that."""
        if self._device.type == "cuda" and all(on_nccl for _, on_nccl in self._work):
            for work, _ in self._work:
                work.wait()
        else:
            self.finish(is_wanted)

    def store_for(self, purpose: str) -> CoordinatorStore:
        """Where the ranks find each other. A wait in it ends when the group is closed."""
        return CoordinatorStore(self._job, f"{self._prefix}/{purpose}", self._is_open, 6 * self.timeout)

    def close(self) -> None:
        """Returns at once, and aborts or deletes the backends in the background."""
        self._dropped.set()
        in_background("paceline-drop-group", self._drop)

    def _drop(self) -> None:
        if on_nccl := self._groups.pop("nccl", None):
            on_nccl.add_done_callback(_abort)
        wait(self._groups.values())
        if self._connecting and threading.main_thread().is_alive():
            in_background("paceline-keep-group", self._abort_when_idle, may_hang=True)
            return
        if not self._connecting and not all(on_nccl for _, on_nccl in self._work):
            backends.abort_gloo(self._groups["gloo"].result(), self._needed)
        self._forget()

    def _abort_when_idle(self) -> None:
        """An operation that may be connecting has to end by itself, or at its timeout."""
        while not all(work.is_completed() for work in self._connecting) or not threading.main_thread().is_alive():
            time.sleep(_POLL)
        backends.abort_gloo(self._groups["gloo"].result(), self._needed)  # The store refuses, so it connects to none.
        in_background("paceline-drop-group", self._forget)

    def _forget(self) -> None:
        self._work.clear()
        self._connecting.clear()
        self._swapped.clear()
        self._groups.clear()

    def _gather(self, tensor: Tensor, is_wanted: Callable[[], bool]) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        self._start(lambda group: group.allgather([parts], [tensor]), False, is_wanted)
        self.finish(is_wanted)
        self.sent += tensor.nbytes * (self.size - 1)
        return parts

    def _start(
        self, operation: Callable[[Any], Any], on_nccl: bool, is_wanted: Callable[[], bool], in_ring: bool = True
    ) -> None:
        backend = "nccl" if on_nccl else "gloo"
        if backend not in self._groups:
            self._groups[backend] = future = Future[Any]()
            in_background("paceline-build-group", lambda: self._build(on_nccl, future), may_hang=on_nccl)
        future = self._groups[backend]
        deadline = time.monotonic() + _CONNECT_SECONDS + 6 * self.timeout
        while not future.done() and not wait([future], _POLL).done:
            if not is_wanted():
                raise CollectiveFailed("The membership changed.")
            if on_nccl and time.monotonic() > deadline:
                raise CollectiveFailed("NCCL could not connect in time. NCCL_DEBUG=INFO shows where it waits.")
        try:
            self._work.append((operation(future.result()), on_nccl))
        except RuntimeError as error:
            raise CollectiveFailed(str(error)) from None
        if not on_nccl:
            peers = self._ring if in_ring else set(range(self.size)) - {self.rank}
            self._needed |= peers
            if not peers <= self._connected:
                self._connecting.append(self._work[-1][0])

    def _build(self, on_nccl: bool, future: Future[Any]) -> None:
        place = self.rank, self.size
        try:
            if on_nccl:
                torch.get_device_module(self._device).set_device(self._device)
                group = backends.nccl(dist.PrefixStore("nccl", self._store), *place, 6 * self.timeout)
                group.allreduce([torch.zeros(1, device=self._device)]).wait()  # It connects at first use.
            else:
                group = backends.gloo(
                    dist.PrefixStore("gloo", self._store), *place, self.host, self.timeout, is_lazy=True
                )
            future.set_result(group)
        except Exception as error:
            future.set_exception(RuntimeError(str(error)))


def pauses(group: Group | None = None) -> Iterator[float]:
    """Seconds between a waiting worker's questions to the coordinator, which get rarer the larger its group is."""
    least = group.size / _QUESTIONS_A_SECOND if group else 0.0
    return (max(min(_POLL * 1.25**number, 0.4), least) for number in chain(range(16), repeat(16)))


def has_finished(work: Any, seconds: float) -> bool:
    """Waits so long for a collective of Gloo's. After this has raised, do not wait for it again."""
    try:
        return bool(work.wait(timedelta(seconds=seconds)))
    except KeyNotGiven as error:
        # The work holds this error. Raising it twice ends the process, and its traceback would keep the work for ever.
        raise dist.DistStoreError(str(error.with_traceback(None))) from None
    except RuntimeError:
        return bool(work.is_completed())  # If it failed, the next `wait` says why.


def _spin(work: Any, seconds: float) -> bool:
    """NCCL aborts its group when a wait times out, so ask without waiting."""
    deadline = time.monotonic() + seconds
    while not work.is_completed():
        if time.monotonic() > deadline:
            return False
        time.sleep(0)
    return True


def _abort(built: Future[Any]) -> None:
    if not built.exception():
        built.result().abort()


def in_background(name: str, target: Callable[[], None], may_hang: bool = False) -> None:
    """Runs `target` on a thread for which the interpreter waits at its exit, unless it `may_hang`."""
    _threads[:] = [thread for thread in _threads if thread.is_alive()]
    if not threading.main_thread().is_alive():  # No thread can start while the interpreter exits.
        target()
        return
    _threads.append(threading.Thread(target=target, name=name, daemon=may_hang))
    _threads[-1].start()
