"""Starts any entry's processes as Paceline's launcher starts its tasks, so that no ratio comes from its tuning."""

import os
import subprocess
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from benchmarks.workloads import WORKERS
from paceline.launcher.environment import task_environ
from paceline.launcher.options import LaunchOptions
from paceline.launcher.plan import make_plan
from paceline.launcher.site import use_batch_scheduling


@dataclass(frozen=True)
class Launch:
    """An entry's commands, and the size of the job that they make, from which the launcher derives its settings."""

    commands: list[list[str]]
    workers: int = WORKERS
    servers: int = 0
    cores: int | None = None
    """The job is confined to so many."""

    def start(self, environ: Mapping[str, str], log: IO[bytes]) -> list["subprocess.Popen[bytes]"]:
        """With the launcher's scheduling policy, allocator settings and threads, unless `environ` names others."""
        # Policy and cores belong to a thread, and its children inherit them. The harness keeps its own.
        with ThreadPoolExecutor(1, "starting") as thread:
            return thread.submit(self._start, environ, log).result()

    def _start(self, environ: Mapping[str, str], log: IO[bytes]) -> list["subprocess.Popen[bytes]"]:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: self.cores])
        plan = make_plan(LaunchOptions.of(as_flags=True, workers=self.workers, servers=self.servers), {}, self.workers)
        spec = plan.process_spec("worker", 0, (), "", 0)
        if spec.is_oversubscribed:
            use_batch_scheduling(0)
        # Paceline's own variables would make the process a task of a job that does not exist.
        tuned = {name: value for name, value in task_environ(spec, Path()).items() if not name.startswith("PACELINE_")}
        return [
            subprocess.Popen(
                command,
                env={**tuned, **environ},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            for command in self.commands
        ]
