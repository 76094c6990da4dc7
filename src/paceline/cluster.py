"""Who the tasks of a job are, and which of them this process is."""

import ipaddress
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NoReturn

from paceline.errors import ClusterError
from paceline.settings import Settings

_ROLES = ("worker", "ps")


class Cluster:
    """The addresses of a job's tasks, as `host:port`. The coordinator listens at the first worker's."""

    def __init__(self, workers: Sequence[str], servers: Sequence[str] = (), *, role: str, index: int) -> None:
        self.workers, self.servers = tuple(map(_address, workers)), tuple(map(_address, servers))
        self.num_workers, self.num_servers = len(self.workers), len(self.servers)
        self.role, self.index = _role(role), _number("index", index)
        self.coordinator = self.workers[0] if self.num_workers + self.num_servers > 1 else None
        """None for a lone process."""
        self.supervised = False
        """A launcher runs the coordinator. Otherwise the chief starts it."""
        self.local_rank = self.index
        listed = self.num_workers if self.role == "worker" else self.num_servers
        if self.index >= listed:
            raise ClusterError(
                f"This task is {self.role} {self.index}, but its cluster lists {listed}. "
                "Use a lower index, or add the missing addresses."
            )

    @classmethod
    def detect(cls, environ: Mapping[str, str] = os.environ) -> "Cluster":
        """The cluster that the launcher describes, or a lone process."""
        cluster = cls(["127.0.0.1:0"], role="worker", index=0)
        if coordinator := environ.get("PACELINE_COORDINATOR", "").strip():
            cluster.coordinator, cluster.supervised, cluster.workers = _address(coordinator), True, ()
            cluster.role = _role(environ.get("PACELINE_ROLE", "worker"))
            cluster.index, cluster.num_workers, cluster.num_servers, cluster.local_rank = (
                _number(name, environ.get(name, 0))
                for name in ("PACELINE_INDEX", "PACELINE_WORKERS", "PACELINE_SERVERS", "PACELINE_LOCAL_RANK")
            )
        return cluster

    @property
    def is_chief(self) -> bool:
        """Whether this is the first chief. `Session.is_chief` follows the role when it moves."""
        return self.role == "worker" and self.index == 0

    @property
    def host(self) -> str:
        """The address at which other tasks reach this host."""
        return "127.0.0.1"

    @property
    def listen_address(self) -> str:
        return self.servers[self.index] if self.servers else f"{self.host}:*"

    def advertised(self, bound: str) -> str:
        return self.servers[self.index] if self.servers else bound

    def serve(self) -> NoReturn:
        """Runs this `ps` task until the job is over, then exits the process."""
        from paceline.server.service import serve

        serve(self, Settings.read())
        raise SystemExit(0)

    @contextmanager
    def chief_first(self) -> Iterator[None]:
        """The chief runs the body first, and the other workers after it: for downloads and caches."""
        from paceline.session.job import Job

        with Job.of(self).chief_first():
            yield

    def __repr__(self) -> str:
        return f"Cluster({self.role} {self.index}; {self.num_workers} workers, {self.num_servers} servers)"


def _role(role: str) -> str:
    if (name := str(role).strip().lower()) not in _ROLES:
        raise ClusterError(f"There is no role {role!r}. Use one of {', '.join(_ROLES)}.")
    return name


def _number(name: str, value: object) -> int:
    if not (text := str(value).strip()).isdecimal():
        raise ClusterError(f"{name} is {value!r}. Use a whole number from 0.")
    return int(text)


def _address(text: str) -> str:
    host, _, port = text.strip().lower().rpartition(":")
    host = "127.0.0.1" if host == "localhost" else host
    if not port.isdecimal() or int(port) > 65535:
        raise ClusterError(f"{text!r} is not an address. Write it as host:port.")
    try:
        if ipaddress.IPv4Address(host).is_loopback:
            return f"{host}:{int(port)}"
    except ValueError:
        pass
    raise ClusterError(f"{text!r} is not on loopback, and tasks on other hosts are not supported. Use 127.0.0.1.")
