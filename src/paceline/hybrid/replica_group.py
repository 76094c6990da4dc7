"""Gets all workers to do a job together, and ends this one's wait if another is lost meanwhile."""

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
"""By rank, what each said of its part."""


Handlers = Mapping[str, Callable[[RunCollective, Callers, Any], Any]]
"""By the first word of an operation's name. A worker that has not asked for it gets None as its own part."""


class ReplicaGroup:
    """The workers that hold one model between them, as one of them sees it."""

    def __init__(
        self, job: JobAccess, collectives: Collectives, cluster: Cluster, settings: Settings, device: torch.device,
        session: int,
    ) -> None:  # fmt: skip
        if dist.is_initialized():
            raise UsageError(
                "Hybrid needs torch's default process group, and the script has made one. "
                "Remove its call of init_process_group."
            )
        self._job, self._cluster, self._settings = job, cluster, settings
        self._device, self._session = device, session
        self._collectives = collectives
        self._world: World | None = None
        self._working: object | None = None
        """Stands for the present stretch of collective work. The watchdog only reads it."""
        self._over = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, name="paceline-watchdog", daemon=True)

    @property
    def world(self) -> World:
        assert self._world is not None
        return self._world

    @property
    def sent(self) -> int:
        return self._world.sent + self._world.groups.sent if self._world else 0

    @property
    def is_together(self) -> bool:
        return self._working is not None

    def call(
        self, name: str, handlers: Handlers, about: Any = None, own: Any = None, *, trains: bool = False,
        alone: bool = False,
    ) -> Any:  # fmt: skip
        """Waits until all workers can run the operation, and runs it. They hear `about`; `own` stays here."""
        before = phases.enter("wait")
        order = self._collectives.request(name, msgspec.msgpack.encode(about), trains, alone)
        phases.enter(before)
        return self.run(order, handlers, own)

    def gate(self) -> None:
        """Before a layer trades with its peers, if the script has called it outside any job."""
        if not self.is_together:
            self.call("layer", {}, trains=True)

    @contextmanager
    def together(self) -> Iterator[None]:
        """After an error here the workers are out of step, so it ends the session for all."""
        self._working = object()
        try:
            yield
            if self._world:
                self._world.groups.check()
        except Exception as error:
            self._working = None
            is_echo = is_connection_error(error)
            cause = f"Worker {self._cluster.index} " + (
                f"lost touch with another ({error!s:.1000})" if is_echo else f"raised {error!r:.200}"
            )
            ours = RestartRequired(f"{cause}. Start every worker again, as `paceline run` does; the job resumes.")
            told = error if isinstance(error, PacelineError) else ours
            earlier = self._collectives.fail(told)
            if is_echo:
                raise earlier or ours from None
            raise
        finally:
            self._working = None

    def close(self, finished: bool) -> None:
        self._over.set()
        if self._watchdog.is_alive():
            self._watchdog.join()
        if self._world:
            self._world.groups.close(finished)
        self._world = None

    def run(self, order: RunCollective, handlers: Handlers, own: Any) -> Any:
        """Does this worker's part of an operation that the coordinator has ordered."""
        callers = {rank: msgspec.msgpack.decode(about) for rank, about in order.callers.items()}
        before = phases.enter("compute")
        with self.together():
            self._world = self._world or self._connect(order)
            if order.job == "layer" and len(callers) < self._world.size:
                raise UsageError(
                    f"Only worker {min(callers)}{' and some others' * (len(callers) > 1)} called a cut layer, which "
                    "needs every worker, or read a cut weight. Do that on all, and give each a slice of every batch "
                    "(drop_last=True); or call the whole model or its state_dict(), with which the others help."
                )
            result = None if order.job == "layer" else handlers[order.job.split()[0]](order, callers, own)
        phases.enter(before)
        return result

    def _connect(self, order: RunCollective) -> World:
        cluster, timeout = self._cluster, 6 * self._settings.patience
        store: dist.Store = dist.HashStore()
        if cluster.num_workers > 1:
            store = CoordinatorStore(self._job, f"{self._session}/{order.group}", self._is_wanted, timeout)
            self._watchdog.start()
        groups = DefaultGroup(
            store, cluster.index, cluster.num_workers, self._device, order.own_gpus, cluster.host, timeout
        )
        return World(groups, self._device)

    def _is_wanted(self) -> bool:
        return self._job.wait_status().wanted

    def _watch(self) -> None:
        """A collective cannot be given up, and one with a frozen peer would last until its timeout."""
        seen, doomed = None, 0
        while not self._over.wait(1):
            now = self._working
            with suppress(PacelineError):
                doomed = doomed + 1 if now is not None and now is seen and not self._is_wanted() else 0
            seen = now
            if doomed >= _GRACE_SECONDS:
                _log.error("Another worker was lost while this one waits for it. Exiting, to be started again.")
                sys.stdout.flush()
                os._exit(RESTART_STATUS)
