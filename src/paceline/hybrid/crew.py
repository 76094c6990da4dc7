"""Gets all workers to do a job together, and ends this one's wait if another is lost meanwhile."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from paceline.cluster import Cluster
from paceline.collective.store import CoordinatorStore
from paceline.coordinator.link import LEFT_BEHIND, Link, RetiredError
from paceline.errors import RESTART_STATUS, PacelineError, RestartRequired, UsageError, public_name
from paceline.hybrid.world import World
from paceline.protocol import messages as m
from paceline.settings import Settings
from paceline.tracing import phases

_log = logging.getLogger("paceline")
_GRACE_SECONDS = 5
Callers = dict[int, Any]
"""By rank, what each said of its part."""


class Crew:
    def __init__(self, link: Link, cluster: Cluster, settings: Settings, device: torch.device, session: int) -> None:
        if dist.is_initialized():
            raise UsageError(
                "Hybrid needs torch's default process group, and the script has made one. "
                "Remove its call of init_process_group."
            )
        self._link, self._cluster, self._settings = link, cluster, settings
        self._device, self._session = device, session
        self.jobs: dict[str, Callable[[m.Assist, Callers, Any], Any]] = {}
        """By the first word of their name. A worker that has not called gets None as its own part."""
        self._world: World | None = None
        self._working: object | None = None
        """Stands for the present stretch of collective work. The watchdog only reads it."""
        self._over = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, name="paceline-watchdog", daemon=True)
        link.assist = lambda order: self._do(order, None)

    @property
    def world(self) -> World:
        assert self._world is not None
        return self._world

    @property
    def sent(self) -> int:
        return self._world.sent if self._world else 0

    @property
    def is_together(self) -> bool:
        return self._working is not None

    def call(self, job: str, about: Any = None, own: Any = None, *, trains: bool = False, alone: bool = False) -> Any:
        before = phases.enter("wait")
        try:
            order = self._link.call(m.Muster(job, msgspec.msgpack.encode(about), trains, alone))
        except RetiredError:
            raise RestartRequired(LEFT_BEHIND) from None
        if not isinstance(order, m.Assist):
            raise UsageError("The other workers have closed this Session, so the model cannot run. Open a new one.")
        phases.enter(before)
        return self._do(order, own)

    def gate(self) -> None:
        """Before a layer trades with its peers, if the script has called it outside any job."""
        if not self.is_together:
            self.call("layer", trains=True)

    @contextmanager
    def together(self) -> Iterator[None]:
        """After an error here the workers are out of step, so it ends the session for all."""
        self._working = object()
        try:
            yield
            if self._world:
                self._world.check()
        except Exception as error:
            self._working = None
            is_echo = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
            cause = f"Worker {self._cluster.index} " + (
                f"lost touch with another ({error!s:.1000})" if is_echo else f"raised {error!r:.200}"
            )
            ours = RestartRequired(f"{cause}. Start every worker again, as `paceline run` does; the job resumes.")
            told = error if isinstance(error, PacelineError) else ours
            try:
                self._link.call(m.Fail(public_name(told), str(told)))
            except (PacelineError, RetiredError) as earlier:
                ours = earlier if isinstance(earlier, PacelineError) else ours  # type: ignore[assignment]
            if is_echo:
                raise ours from None
            raise
        finally:
            self._working = None

    def close(self, finished: bool) -> None:
        self._link.assist = None
        self._over.set()
        if self._watchdog.is_alive():
            self._watchdog.join()
        if self._world:
            self._world.close(finished)
        self._world = None

    def _do(self, order: m.Assist, own: Any) -> Any:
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
            result = None if order.job == "layer" else self.jobs[order.job.split()[0]](order, callers, own)
        phases.enter(before)
        return result

    def _connect(self, order: m.Assist) -> World:
        cluster, timeout = self._cluster, 6 * self._settings.patience
        store: dist.Store = dist.HashStore()
        if cluster.num_workers > 1:
            store = CoordinatorStore(self._link, f"{self._session}/{order.group}", self._is_wanted, timeout)
            self._watchdog.start()
        return World(store, cluster.index, cluster.num_workers, self._device, order.own_gpus, cluster.host, timeout)

    def _is_wanted(self) -> bool:
        return self._link.outlook().wanted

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
