"""How soon things begin: the command's help, and a job's first step beside torchrun's."""

import subprocess
import time
from collections import defaultdict

from benchmarks.entries import ENTRIES, PACELINE
from benchmarks.job import PATIENCE, Job
from benchmarks.report import print_figures, print_table, spread
from benchmarks.rounds import Run, alternate, note

NAMES = ["ddp", "allreduce", "sync"]
_HELPS = 10


def measure(run: Run) -> None:
    helps = [_seconds_for_help() for _ in range(_HELPS)]
    for workload in run.workloads or ["mlp"]:
        names, seconds = run.chosen(NAMES), defaultdict(list)
        for name in alternate(names, run.rounds or 3):
            note(f"starting {name} on {workload}")
            with run.attempt(name, workload):
                seconds[name].append(_seconds_to_first_step(name, workload))
        print_table(
            f"From the command to the end of the first step, on `{workload}`",
            ["Entry", "Seconds"],
            [[f"`{name}`", spread(seconds[name], ".2f")] for name in names],
        )
    print_figures({"`paceline --help`, seconds": spread(helps, ".2f")})


def _seconds_for_help() -> float:
    start = time.monotonic()
    subprocess.run([*PACELINE, "--help"], stdout=subprocess.DEVNULL, check=True, timeout=PATIENCE)
    return time.monotonic() - start


def _seconds_to_first_step(name: str, workload: str) -> float:
    """Until the later worker has applied it."""
    start = time.monotonic()
    with Job(ENTRIES[name], workload) as job:
        job.wait_for_steps(1)
        return max(float(timeline.times[0]) for timeline in job.timelines()) - start
