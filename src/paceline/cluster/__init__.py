"""Who the tasks of a job are, and which of them this process is."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NoReturn

from paceline import addresses
from paceline.cluster import detection, network
from paceline.cluster.cores import share_cores, usable_cores
from paceline.cluster.parsing import Environ, address_list, number, one_of
from paceline.cluster.spec import CHIEFS, ROLES, ClusterSpec, listed
from paceline.settings import Settings, read_secret, require_secret

__all__ = ["Cluster", "share_cores", "usable_cores"]

_log = logging.getLogger("paceline")

Addresses = Sequence[str] | str | Mapping[int, str]


class Cluster:
    """The addresses of a job's tasks, as `host:port`. The coordinator listens at the first worker's."""

    def __init__(self, workers: Addresses, servers: Addresses = (), *, role: str, index: int | str) -> None:
        spec = listed(
            "Cluster(...)",
            address_list("workers", workers),
            address_list("servers", servers),
            one_of("role is", role, (*ROLES, *CHIEFS)),
            number("index", index),
        )
        # A script may work alone inside any job. Its flags are not compared: it may have made the lists from them.
        self._configure(spec if spec.tasks == 1 else detection.detect(os.environ, (), spec), os.environ)

    @classmethod
    def detect(cls, environ: Environ = os.environ, argv: Sequence[str] | None = None) -> "Cluster":
        """The cluster that the environment or the command line describes, or a lone process."""
        cluster = cls.__new__(cls)
        cls._configure(cluster, detection.detect(environ, sys.argv[1:] if argv is None else argv), environ)
        return cluster

    def _configure(self, spec: ClusterSpec, environ: Environ) -> None:
        self.role, self.index = spec.role, spec.index
        self.workers, self.servers = spec.workers, spec.servers
        """Empty unless the source lists addresses. The chief is the first worker."""
        self.num_workers, self.num_servers = spec.num_workers, spec.num_servers
        self.local_rank = spec.local_rank
        self.local_tasks = spec.local_tasks
        self.cores = spec.cores
        self.supervised = spec.supervised
        """A launcher runs the coordinator. Otherwise the chief starts it."""
        self.job = environ.get("PACELINE_JOB", "").strip() or spec.job
        """Tells this job from another at the same address. Empty if unknown."""
        announced = environ.get("PACELINE_EVALUATOR", "").strip().lower() in ("1", "true", "yes", "on")
        is_awaited = spec.has_evaluator or announced
        self.has_evaluator = is_awaited or self.role == "evaluator"
        is_shared = spec.supervised or spec.tasks > 1 or is_awaited
        self.coordinator = spec.coordinator if is_shared and spec.coordinator else None
        """None for a lone process, and for an evaluator whose one worker knows nothing of it."""
        self._hosts = spec.hosts if self.coordinator else ("127.0.0.1",)
        self._chosen_host = environ.get("PACELINE_HOST", "").strip().strip("[]")
        self._patience = 0.0
        if self.coordinator and not addresses.is_loopback(self._hosts[0]):
            settings = Settings.read(environ)
            require_secret(self.coordinator, environ)
            self._patience = settings.patience
        # On the first of several nodes MASTER_ADDR may be localhost, while the others use that node's name.
        # Other hosts need the secret, so without one the "nodes" are several torchruns on this host.
        is_hidden = spec.spans_hosts is not False and addresses.is_loopback(self._hosts[0])
        has_secret = is_hidden and bool(read_secret(environ))
        self._serves_other_hosts = has_secret and bool(spec.spans_hosts)
        self._may_exclude_hosts = is_hidden and has_secret != bool(spec.spans_hosts)
        """One sign of other hosts without the other. That is too little to open Gloo's ports, which ask no secret."""

    @property
    def is_chief(self) -> bool:
        """Whether this is the first chief. `Session.is_chief` follows the role when it moves."""
        return self.role == "worker" and self.index == 0

    @cached_property
    def host(self) -> str:
        """The IP address at which other tasks reach this host. It waits for names that do not resolve yet."""
        if self._chosen_host and (self._serves_other_hosts or not addresses.is_loopback(self._hosts[0])):
            return network.own_address(self._chosen_host, self._patience)
        if self._serves_other_hosts:
            return network.first_interface(self._hosts[0])
        own = addresses.split(self._listed)[0] if self._listed else None
        return network.reachable_host(own, self._hosts, self._patience)

    @property
    def listen_address(self) -> str:
        """Where this server binds. The port is `*` if any will do."""
        return self._bindable(self._listed) if self._listed else addresses.join(self.host, "*")

    @property
    def coordinator_listen_address(self) -> str:
        """Where the chief binds the coordinator."""
        assert self.coordinator is not None
        if self._serves_other_hosts:
            name, port = addresses.split(self.coordinator)
            return addresses.join(network.every_interface(name), port)
        if self._may_exclude_hosts:
            _log.info(
                "MASTER_ADDR is loopback, so only tasks on this host can join. "
                "If the job has other hosts, set it to this host's name, and give every task PACELINE_SECRET."
            )
        return self._bindable(self.coordinator)

    def await_coordinator_name(self) -> None:
        """Waits until the coordinator's name resolves, so that a bad name is not taken for a dead coordinator."""
        if not addresses.is_loopback(self._hosts[0]):
            network.resolve(self._hosts[0], self._patience)

    def advertised(self, bound: str) -> str:
        """The address at which other tasks reach this server, once it has `bound` its `listen_address`."""
        return self._listed or bound

    @property
    def _listed(self) -> str | None:
        peers = {"worker": self.workers, "ps": self.servers}.get(self.role)
        return peers[self.index] if peers else None

    def _bindable(self, address: str) -> str:
        name, port = addresses.split(address)
        return addresses.join(network.listen_host(name, self._patience), port)

    def serve(self) -> NoReturn:
        """Runs this `ps` task until the job is over, then exits the process."""
        from paceline.server.service import serve

        serve(self, Settings.read())
        raise SystemExit(0)

    @contextmanager
    def chief_first(self) -> Iterator[None]:
        """The chief runs the body first, and the other workers after it: for downloads and caches."""
        from paceline.worker.process import WorkerProcess

        with WorkerProcess.of(self).chief_first():
            yield

    def __repr__(self) -> str:
        return f"Cluster({self.role} {self.index}; {self.num_workers} workers, {self.num_servers} servers)"
