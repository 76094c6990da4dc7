"""The private process group of one membership under `allreduce`. Every wait on it can be cancelled.

Gloo cannot be aborted, and both building and deleting a group may block until its timeout. So those run on
background threads, and operations are polled. NCCL can be aborted, but may block for ever while it connects.
"""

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
from paceline.collective.store import CoordinatorStore
from paceline.protocol.step import Group
from paceline.protocol.view import JobAccess

_POLL = 0.05
_CONNECT_SECONDS = 300
"""NCCL takes minutes to connect thousands of ranks."""
_threads: list[threading.Thread] = []
"""Only those that may hang are daemons: the interpreter crashes if it exits while a group is being deleted."""


class CollectiveFailed(Exception):
    """The buffers hold partial sums, and may still be written. Use neither them nor the group again."""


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
        self._host = host
        self._device = device
        # A sum that times out on a slow rank is ordered again once all are here, so this need not allow for them.
        self.timeout = max(lease, 2.0)
        self._dropped = dropped = threading.Event()  # The store must not refer to this object.
        self._store = CoordinatorStore(
            job, f"{session}/{group.first}/{group.number}", lambda: not dropped.is_set(), 6 * self.timeout
        )
        self._groups: dict[str, Future[Any]] = {}
        self._work: list[tuple[Any, bool]] = []

    def start_sum(self, tensor: Tensor, is_wanted: Callable[[], bool]) -> None:
        """Starts an all-reduce in place. `finish` waits for it."""
        self._start(lambda group: group.allreduce([tensor]), self.is_on_nccl(tensor), is_wanted)
        self.sent += cost_of_sum(tensor, self.size)

    def is_on_nccl(self, tensor: Tensor) -> bool:
        """Whether operations on it are kernels on the GPU, which the host need not wait for one by one."""
        return self.group.own_gpus and tensor.device.type == self._device.type

    def exchange_rows(self, rows: Tensor, is_wanted: Callable[[], bool]) -> Tensor:
        """Sends row r to rank r, and gives the rows that came, by sender. Under NCCL they are whole after `finish`."""
        theirs, on_nccl = torch.empty_like(rows), self.is_on_nccl(rows)
        self._start(lambda group: group.alltoall_base(theirs, rows, [], []), on_nccl, is_wanted)
        self._order(on_nccl, is_wanted)
        self.sent += rows.nbytes * (self.size - 1) // self.size
        return theirs

    def gather_rows(self, row: Tensor, is_wanted: Callable[[], bool]) -> Tensor:
        """Every rank's tensor, stacked in rank order. Under NCCL it is whole after `finish`."""
        rows, on_nccl = row.new_empty(self.size, *row.shape), self.is_on_nccl(row)
        self._start(lambda group: group.allgather([list(rows)], [row]), on_nccl, is_wanted)
        self._order(on_nccl, is_wanted)
        self.sent += row.nbytes * (self.size - 1)
        return rows

    def all_to_all(self, outgoing: list[bytes], is_wanted: Callable[[], bool]) -> list[bytes]:
        """Sends each rank its own bytes, and gives those that each had for this one."""
        lengths = [len(data) for data in outgoing]
        sizes = [int(row[self.rank]) for row in self._gather(torch.tensor(lengths), is_wanted)]
        ours = torch.frombuffer(bytearray(b"".join(outgoing)), dtype=torch.uint8)
        theirs = torch.empty(sum(sizes), dtype=torch.uint8)
        self._start(lambda group: group.alltoall_base(theirs, ours, sizes, lengths), False, is_wanted)
        self.finish(is_wanted)
        self.sent += len(ours) - lengths[self.rank]
        return [part.numpy().tobytes() for part in theirs.split(sizes)]

    def gather(self, data: bytes, is_wanted: Callable[[], bool]) -> list[bytes]:
        """Every rank's bytes, in rank order."""
        return gather_bytes(data, lambda tensor: self._gather(tensor, is_wanted))

    def finish(self, is_wanted: Callable[[], bool]) -> None:
        """Waits for all that was started."""
        waits = pauses()
        while self._work:
            work, on_nccl = self._work[0]
            deadline = time.monotonic() + 3 * self.timeout  # Before NCCL's own, which is for a host that is stuck.
            try:
                while not (_spin if on_nccl else _block)(work, next(waits)):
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

    def close(self) -> None:
        """Returns at once, and aborts or deletes the backends in the background."""
        self._dropped.set()
        _in_background("paceline-drop-group", self._drop)

    def _order(self, on_nccl: bool, is_wanted: Callable[[], bool]) -> None:
        """What the caller computes next comes after the latest operation. Under NCCL only its stream waits."""
        self._work[-1][0].wait() if on_nccl else self.finish(is_wanted)

    def _drop(self) -> None:
        if on_nccl := self._groups.pop("nccl", None):
            on_nccl.add_done_callback(_abort)
        wait(self._groups.values())
        self._work.clear()
        self._groups.clear()

    def _gather(self, tensor: Tensor, is_wanted: Callable[[], bool]) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        self._start(lambda group: group.allgather([parts], [tensor]), False, is_wanted)
        self.finish(is_wanted)
        self.sent += tensor.nbytes * (self.size - 1)
        return parts

    def _start(self, operation: Callable[[Any], Any], on_nccl: bool, is_wanted: Callable[[], bool]) -> None:
        backend = "nccl" if on_nccl else "gloo"
        if backend not in self._groups:
            self._groups[backend] = future = Future[Any]()
            _in_background("paceline-build-group", lambda: self._build(on_nccl, future), may_hang=on_nccl)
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

    def _build(self, on_nccl: bool, future: Future[Any]) -> None:
        store = dist.PrefixStore("nccl" if on_nccl else "gloo", self._store)
        try:
            if on_nccl:
                torch.get_device_module(self._device).set_device(self._device)
                group = backends.nccl(store, self.rank, self.size, 6 * self.timeout)
                group.allreduce([torch.zeros(1, device=self._device)]).wait()  # It connects at first use.
            else:
                group = backends.gloo(store, self.rank, self.size, self._host, self.timeout)
            future.set_result(group)
        except Exception as error:
            future.set_exception(RuntimeError(str(error)))


def pauses() -> Iterator[float]:
    """Seconds between a waiting worker's questions to the coordinator, which a thousand may be asking."""
    return (min(_POLL * 1.25**number, 0.4) for number in chain(range(16), repeat(16)))


def _block(work: Any, seconds: float) -> bool:
    try:
        return bool(work.wait(timedelta(seconds=seconds)))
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


def _in_background(name: str, target: Callable[[], None], may_hang: bool = False) -> None:
    _threads[:] = [thread for thread in _threads if thread.is_alive()]
    if not threading.main_thread().is_alive():  # No thread can start while the interpreter exits.
        target()
        return
    _threads.append(threading.Thread(target=target, name=name, daemon=may_hang))
    _threads[-1].start()
