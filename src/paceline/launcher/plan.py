"""Checks what the user asked for before anything starts, and gives each task its environment."""

import math
import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from paceline.errors import UsageError
from paceline.launcher.chaos import ChaosSpec, parse_chaos
from paceline.protocol.options import needs_servers, parse_strategy
from paceline.settings import Settings

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS")
# glibc would hand each step's gradients and frames back to the kernel, and fault them in again page by page.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


@dataclass(frozen=True)
class Plan:
    workers: int
    servers: int
    max_restarts: int
    settings: Settings
    chaos: ChaosSpec | None
    import_paths: Mapping[str, Sequence[str]]
    """By role, the folders in which to look for the user's modules."""
    evaluator: bool = False

    @property
    def is_crowded(self) -> bool:
        """The tasks, with the coordinator, outnumber the cores."""
        return self.workers + self.servers + self.evaluator >= usable_cores()

    def environ(self, role: str, index: int, coordinator: str, columns: int) -> dict[str, str]:
        environ = {
            **_KEEP_FREED_MEMORY,
            **os.environ,
            **self.settings.environ(),
            **thread_shares(os.environ, usable_cores(), self.workers + self.servers + self.evaluator),
            "PACELINE_COORDINATOR": coordinator,
            "PACELINE_ROLE": role,
            "PACELINE_INDEX": str(index),
            "PACELINE_LOCAL_RANK": str(self.workers if role == "evaluator" else index),
            "PACELINE_WORKERS": str(self.workers),
            "PACELINE_SERVERS": str(self.servers),
            "PYTHONUNBUFFERED": "1",
        }
        environ.pop("PACELINE_TERMINAL", None)
        environ.pop("PACELINE_EVALUATOR", None)
        if self.evaluator:
            environ["PACELINE_EVALUATOR"] = "1"
        environ.pop("FORCE_COLOR", None)  # Python would colour its tracebacks, which the launcher reads
        if role == "worker" and columns:
            environ["PACELINE_TERMINAL"] = str(columns)
        if role in self.import_paths:
            folders = [*self.import_paths[role], environ.get("PYTHONPATH", "")]
            environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        return environ


def make_plan(
    workers: object,
    servers: object,
    max_restarts: object,
    chaos: str | None,
    settings: Mapping[str, object],
    import_paths: Mapping[str, Sequence[str]],
    *,
    flags: bool,
    evaluator: bool = False,
) -> Plan:
    """`settings` that are not None override their variables. With `flags`, errors name command-line flags."""

    def name(key: str) -> str:
        return f"--{key.replace('_', '-')}" if flags else key

    def whole(key: str, value: object, least: int) -> int:
        if not str(value).strip().isdecimal() or int(str(value)) < least:
            raise UsageError(f"{name(key)} is {value!r}. Use a whole number, {least} or more.")
        return int(str(value))

    given = {key: str(value) for key, value in settings.items() if value is not None}
    try:
        merged = Settings.read({**os.environ, **{f"PACELINE_{key.upper()}": given[key] for key in given}})
    except UsageError as error:
        message = str(error)
        for key in given:
            message = message.replace(f"PACELINE_{key.upper()}", name(key))
        raise UsageError(message) from None
    plan = Plan(
        whole("workers", workers, 1),
        whole("servers", servers, 0),
        whole("max_restarts", max_restarts, 0),
        merged,
        None if chaos is None else parse_chaos(chaos),
        import_paths,
        evaluator,
    )
    if merged.strategy:
        parse_strategy(merged.strategy)
        if needs_servers(merged.strategy) and not plan.servers:
            raise UsageError(
                f"The strategy {merged.strategy!r} needs a server, and the job has none. "
                f"Set {name('servers')} to 1 or more, or use allreduce."
            )
    if merged.copies > max(1, plan.servers):
        raise UsageError(
            f"{merged.copies} copies of each shard need {merged.copies} servers, and the job has "
            f"{plan.servers}. Raise {name('servers')} or lower {name('copies')}."
        )
    if plan.chaos and "ps" in plan.chaos.roles and not plan.servers:
        raise UsageError(
            f"The chaos spec aims at servers, and the job has none. Set {name('servers')}, or take ps out of its roles."
        )
    return plan


def thread_shares(environ: Mapping[str, str], cores: int, tasks: int) -> dict[str, str]:
    """The thread counts to add to `environ`, so that the tasks together do not outnumber the cores."""
    if environ.get("OMP_NUM_THREADS"):  # the others fall back on it, and would override it if set
        return {}
    return {name: str(max(1, cores // tasks)) for name in _THREAD_VARIABLES if not environ.get(name)}


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no such file, or the quota is "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def visible_gpus() -> int:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA ignores everything from the first entry that names no device, such as -1.
        entries = (entry.strip() for entry in listed.split(","))
        return len(list(takewhile(lambda e: e.isdecimal() or e.startswith(("GPU-", "MIG-")), entries)))
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith("GPU ") for line in listing.splitlines())
