"""What the default guards add to a step: the gradient's own norm, and the sample of the weights."""

import json
import math
import statistics
from functools import partial

from benchmarks.entries import guarding
from benchmarks.job import PATIENCE, Job
from benchmarks.report import print_table
from benchmarks.rounds import Run, note

_ENTRIES = {"guards-allreduce": ([], 0), "guards-tcp": (["--transport", "tcp"], 0), "guards-sync": ([], 1)}
NAMES = list(_ENTRIES)


def measure(run: Run) -> None:
    rows = []
    for workload in run.workloads or ["mlp", "gpt"]:
        for name in run.chosen(NAMES):
            note(f"starting {name} on {workload}")
            with run.attempt(name, workload):
                pairs = _pairs(name, workload, run.seconds or 30)
                step = statistics.median(off for _, off in pairs)
                rows.append([name, workload, f"{step * 1000:.1f}", _cost([on / off - 1 for on, off in pairs])])
    print_table("The default guards", ["Entry", "Workload", "Step without, ms", "Added"], rows)


def _pairs(name: str, workload: str, seconds: float) -> list[list[float]]:
    flags, servers = _ENTRIES[name]
    with Job(partial(guarding, flags=flags, servers=servers, seconds=seconds), workload) as job:
        job.wait_for("the steps were timed", (job.folder / "pairs").exists, PATIENCE + seconds)
        pairs: list[list[float]] = json.loads((job.folder / "pairs").read_text())
        return pairs


def _cost(shares: list[float]) -> str:
    """The median, and the ranks around it that hold it with a chance of 95%."""
    shares, margin = sorted(shares), math.ceil(0.98 * math.sqrt(len(shares)))
    low, high = shares[max(len(shares) // 2 - margin, 0)], shares[min(len(shares) // 2 + margin, len(shares) - 1)]
    return f"{statistics.median(shares):.1%} ({low:.1%} to {high:.1%})"
