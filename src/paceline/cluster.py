"""Who the tasks of a job are, and which of them this process is."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

from paceline.errors import ClusterError

_ROLES = ("worker", "ps")


@dataclass(frozen=True)
class Cluster:
    num_workers: int = 1
    num_servers: int = 0
    role: str = "worker"
    index: int = 0
    coordinator: str | None = None
    local_rank: int = 0

    @classmethod
    def detect(cls, environ: Mapping[str, str] = os.environ) -> "Cluster":
        if not environ.get("PACELINE_COORDINATOR"):
            return cls()
        return cls(int(environ["PACELINE_WORKERS"]), int(environ["PACELINE_SERVERS"]), environ["PACELINE_ROLE"],
            int(environ["PACELINE_INDEX"]), environ["PACELINE_COORDINATOR"], int(environ.get("PACELINE_LOCAL_RANK", 0)))

    @property
    def is_chief(self) -> bool:
        return self.role == "worker" and self.index == 0
