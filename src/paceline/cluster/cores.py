"""Shares a host's cores among the tasks on it, each of which would otherwise start a thread for every core."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.cluster.parsing import Environ

if TYPE_CHECKING:
    from paceline.cluster import Cluster


def share_cores(cluster: "Cluster", environ: Environ = os.environ) -> int | None:
    """How many threads this task should compute with, or None where the user or our launcher has decided."""
    if cluster.coordinator is None or cluster.supervised or environ.get("OMP_NUM_THREADS", "").strip():
        return None
    if cluster.cores:  # The scheduler has divided the host already, and may have bound this task to its part.
        return min(cluster.cores, usable_cores())
    return max(1, usable_cores() // cluster.local_tasks)


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no such file, or the quota is "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
