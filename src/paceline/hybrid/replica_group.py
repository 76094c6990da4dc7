"""Gets all workers to run an operation together, and ends this one's wait if another is lost meanwhile."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import torch

from paceline.cluster import Cluster
from paceline.collective.backends import is_connection_error
from paceline.collective.connections import Connections
from paceline.collective.subgroups import Ranks, Subgroups
from paceline.errors import PacelineError
from paceline.hybrid.calls import Collectives
from paceline.hybrid.world import World
from paceline.protocol.exceptions import GroupBroken, Unavailable
from paceline.protocol.step import CollectiveRequest, Purpose, RunCollective
from paceline.protocol.view import JobAccess
from paceline.settings import Settings
from paceline.tracing import phases

_WATCH_SECONDS = 0.1
_QUESTIONS_A_SECOND = 200
"""To the coordinator, from all watchdogs together."""
_CPU = torch.device("cpu")

Callers = dict[int, Any]
"""The workers that asked for an operation, by rank, each with the `about` that it gave."""
Handlers = Mapping[str, Callable[[RunCollective, Callers, Any], Any]]
"""What runs each operation, by the first word of its name. The last argument is the caller's `own`, or else None."""


class ReplicaGroup:
    """The workers that hold a model between them, and their twins, as one of them sees it.

    It holds the `World` and a watchdog thread. The runner and the sharded state start every collective operation
    through it, so that the coordinator can put them in one order for all workers.
    """

    def __init__(
        self, job: JobAccess, collectives: Collectives, cluster: Cluster, settings: Settings, device: torch.device,
        session: int,
    ) -> None:  # fmt: skip
        self._job = job
        self._cluster = cluster
        self._timeout = 6 * settings.patience
        self.device = device
        self._session = session
        self.collectives = collectives
        self.world = World(Subgroups(cluster.index), device)
        self._number = 0
        self._connections: list[Connections] = []
        """Those of that number."""
        self._operation: tuple[int, list[Connections], bool] | None = None
        """While one runs: those two, and whether it is early. The watchdog only reads it."""
        self._has_begun_update = False
        self._is_void = False
        self._closed = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, name="paceline-watchdog", daemon=True)

    @property
    def sent(self) -> int:
        """The bytes that this worker has sent to the others."""
        return self.world.sent + self.world.groups.sent

    @property
    def is_in_operation(self) -> bool:
        """Whether all workers are known to be running the same operation now."""
        return self._operation is not None

    @property
    def broken_number(self) -> int:
        """Of the latest process groups, if this worker has had to give them up."""
        return self._number if any(connections.is_aborted for connections in self._connections) else 0

    @property
    def is_void(self) -> bool:
        """A worker was lost after this one's first pass for its next update."""
        return self._is_void

    def call(
        self, name: str, handlers: Handlers, about: Any = None, own: Any = None, *, trains: bool = False,
        alone: bool = False, purpose: Purpose = "script",
    ) -> Any:  # fmt: skip
        """Waits until all workers can run the operation, and runs it. All get `about`; `own` stays on this worker.

        It raises Unavailable if it has lost its `purpose`, or the session has closed without this worker.
        """
        if purpose == "update" and self._is_void:
            raise Unavailable
        request = CollectiveRequest(name, msgspec.msgpack.encode(about), trains, alone, purpose)
        before = phases.enter("wait")
        try:
            result = self.collectives.run(request, lambda order: self.run(order, handlers, own))
        except Unavailable:
            self._is_void |= purpose == "update"
            raise
        finally:
            phases.enter(before)
        self._has_begun_update |= trains
        return result

    def begin_update(self) -> None:
        """This worker is in a pass for its next update. A call that `trains` says so too, once it is over."""
        self._has_begun_update = True

    def void_update(self) -> None:
        """If this worker has made a pass for its next update, that update cannot count."""
        self._is_void |= self._has_begun_update

    def end_update(self) -> None:
        """It is decided or given up."""
        self._has_begun_update = self._is_void = False

    @contextmanager
    def operation(self, is_early: bool = False) -> Iterator[None]:
        """Around collective work. An error inside leaves the workers out of step, so it ends their process groups.

        If it `is_early`, the coordinator has not ordered it, and a worker that raised after its pass may never come.
        """
        self._operation = (self._number, self._connections, is_early)
        try:
            yield
            for connections in self._connections:
                connections.check()
        except BaseException as error:
            self._operation = None
            was_aborted = bool(self.broken_number)
            if isinstance(error, PacelineError) and not was_aborted:
                self.collectives.fail(error)  # First, so that the others hear of this and not of a lost connection.
            self.disconnect()
            if isinstance(error, Exception) and (was_aborted or is_connection_error(error)):
                text = f"Worker {self._cluster.index} lost its connection to another ({error!s:.1000})."
                raise GroupBroken(text) from None
            raise
        finally:
            self._operation = None

    def run(self, order: RunCollective, handlers: Handlers, own: Any) -> Any:
        """Does this worker's part of an operation that the coordinator has ordered."""
        callers = {rank: msgspec.msgpack.decode(about) for rank, about in order.callers.items()}
        if order.number != self._number:
            self.disconnect()
            self._number, self._connections = order.number, []
        before = phases.enter("compute")
        try:
            with self.operation():
                return handlers[order.job.split()[0]](order, callers, own)
        finally:
            phases.enter(before)

    def connect(self, order: RunCollective, members: Ranks) -> None:
        """Within CONNECT: makes `world` that of these workers."""
        device = self.device if order.own_gpus and len(members) > 1 else _CPU
        self.world.groups.connect(self._new_connections(order, "steps"), members, device)

    def side_world(self, order: RunCollective, members: Ranks) -> World:
        """Within CONNECT: for sending pieces, between workers that need not all take part in steps."""
        groups = Subgroups(self._cluster.index)
        groups.connect(self._new_connections(order, "pieces"), members, _CPU)
        return World(groups, _CPU)

    def disconnect(self) -> None:
        """Ends the process groups, and with them every peer's wait for this worker."""
        for connections in self._connections:
            connections.abort()

    def close(self) -> None:
        """Also stops the watchdog."""
        self._closed.set()
        if self._watchdog.is_alive():
            self._watchdog.join()
        self.disconnect()

    def _new_connections(self, order: RunCollective, purpose: str) -> Connections:
        if self._cluster.coordinator and self._watchdog.ident is None:
            self._watchdog.start()
        name, cluster = f"{self._session}/{order.first}/{order.number}/{purpose}", self._cluster
        job = self._job if cluster.coordinator else None
        self._connections.append(Connections(job, name, cluster.index, cluster.host, self.device, self._timeout))
        return self._connections[-1]

    def _watch(self) -> None:
        """Aborts an operation in which a worker is lost, since nothing else ends a wait for one that is frozen."""
        seen = None
        while not self._closed.wait(max(_WATCH_SECONDS, len(self.world.members) / _QUESTIONS_A_SECOND)):
            before, seen = seen, self._operation
            if seen is None or seen is not before:
                continue
            number, all_connections, is_early = seen
            with suppress(PacelineError):
                status = self._job.wait_status()
                is_in_vain = status.connected != number or (is_early and status.is_awaited_elsewhere)
                if status.is_known and is_in_vain and self._operation is seen:
                    for connections in list(all_connections):
                        connections.abort()
