"""Gets all workers to run an operation together, and ends this one's wait if another is lost meanwhile."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from paceline.cluster import Cluster
from paceline.collective.backends import is_connection_error
from paceline.collective.default_group import DefaultGroup
from paceline.collective.store import CoordinatorStore
from paceline.errors import RESTART_STATUS, PacelineError, RestartRequired, UsageError
from paceline.hybrid.calls import Collectives
from paceline.hybrid.world import World
from paceline.protocol.step import RunCollective
from paceline.protocol.view import JobAccess
from paceline.settings import Settings
from paceline.tracing import phases

_log = logging.getLogger("paceline")
_GRACE_SECONDS = 5
Callers = dict[int, Any]
"""The workers that asked for an operation, by rank, each with the `about` that it gave."""


Handlers = Mapping[str, Callable[[RunCollective, Callers, Any], Any]]
"""What runs each operation, by the first word of its name. The last argument is the caller's `own`, or else None."""


class ReplicaGroup:
    """The workers that hold one model between them, as one of them sees it.

    It holds the `World` and a watchdog thread. The runner and the sharded state start every collective operation
    through it, so that the coordinator can put them in one order for all workers.
    """

    def __init__(
        self, job: JobAccess, collectives: Collectives, cluster: Cluster, settings: Settings, device: torch.device,
        session: int,
    ) -> None:  # fmt: skip
        if dist.is_initialized():
            raise UsageError(
                "Hybrid needs torch's default process group, and the script has made one. "
                "Remove its call of init_process_group."
            )
        self._job = job
        self._cluster = cluster
        self._settings = settings
        self.device = device
        self._session = session
        self._collectives = collectives
        self._world: World | None = None
        self._operation: object | None = None
        """A new object for each operation, while it runs. The watchdog only reads it."""
        self._is_early = False
        self._closed = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, name="paceline-watchdog", daemon=True)

    @property
    def world(self) -> World:
        """It exists from the first operation on."""
        assert self._world is not None
        return self._world

    @property
    def sent(self) -> int:
        """The bytes that this worker has sent to the others."""
        return self._world.sent + self._world.groups.sent if self._world else 0

    @property
    def is_in_operation(self) -> bool:
        """Whether all workers are known to be running the same operation now."""
        return self._operation is not None

    def call(
        self, name: str, handlers: Handlers, about: Any = None, own: Any = None, *, trains: bool = False,
        alone: bool = False,
    ) -> Any:  # fmt: skip
        """Waits until all workers can run the operation, and runs it. All get `about`; `own` stays on this worker."""
        before = phases.enter("wait")
        order = self._collectives.request(name, msgspec.msgpack.encode(about), trains, alone)
        phases.enter(before)
        return self.run(order, handlers, own)

    @contextmanager
    def operation(self, is_early: bool = False) -> Iterator[None]:
        """Around collective work. An error inside leaves the workers out of step, so it ends the session for all.

        If it `is_early`, the coordinator has not ordered it, and a worker that raised after its pass may never come.
        """
        self._operation, self._is_early = object(), is_early
        try:
            yield
            if self._world:
                self._world.groups.check()
        except Exception as error:
            self._operation = None
            is_peer_failure = is_connection_error(error)
            cause = f"Worker {self._cluster.index} " + (
                f"lost its connection to another ({error!s:.1000})" if is_peer_failure else f"raised {error!r:.200}"
            )
            restart = RestartRequired(f"{cause}. Start every worker again, as `paceline run` does; the job resumes.")
            earlier = self._collectives.fail(error if isinstance(error, PacelineError) else restart)
            if is_peer_failure:
                raise earlier or restart from None
            raise
        finally:
            self._operation = None

    def close(self, finished: bool) -> None:
        """Stops the watchdog and ends the process groups. Unless all workers have `finished`, they are aborted."""
        self._closed.set()
        if self._watchdog.is_alive():
            self._watchdog.join()
        if self._world:
            self._world.groups.close(finished)
        self._world = None

    def run(self, order: RunCollective, handlers: Handlers, own: Any) -> Any:
        """Does this worker's part of an operation that the coordinator has ordered."""
        callers = {rank: msgspec.msgpack.decode(about) for rank, about in order.callers.items()}
        before = phases.enter("compute")
        with self.operation():
            self._world = self._world or self._connect(order)
            result = handlers[order.job.split()[0]](order, callers, own)
        phases.enter(before)
        return result

    def _connect(self, order: RunCollective) -> World:
        rank = self._cluster.index
        size = self._cluster.num_workers
        timeout = 6 * self._settings.patience
        store: dist.Store = dist.HashStore()
        if size > 1:
            store = CoordinatorStore(self._job, f"{self._session}/{order.group}", self._is_wanted, timeout)
            self._watchdog.start()
        groups = DefaultGroup(store, rank, size, self.device, order.own_gpus, self._cluster.host, timeout)
        return World(groups, self.device)

    def _is_wanted(self) -> bool:
        status = self._job.wait_status()
        return status.wanted and not (self._is_early and status.is_awaited_elsewhere)

    def _watch(self) -> None:
        """Ends the process if a worker is lost during an operation, which would otherwise block until its timeout."""
        seen = None
        seconds_lost = 0
        while not self._closed.wait(1):
            now = self._operation
            with suppress(PacelineError):
                seconds_lost = seconds_lost + 1 if now is not None and now is seen and not self._is_wanted() else 0
            seen = now
            if seconds_lost >= _GRACE_SECONDS:
                _log.error("Another worker was lost while this one waits for it. Exiting, to be started again.")
                sys.stdout.flush()
                os._exit(RESTART_STATUS)
