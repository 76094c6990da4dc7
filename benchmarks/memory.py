"""A worker's peak resident memory in steady training, in copies of the weights."""

import re
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.entries import ENTRIES
from benchmarks.job import Job
from benchmarks.report import print_table, ratios, spread
from benchmarks.rounds import Run, alternate, note
from benchmarks.workloads import WORKERS, WORKLOADS

NAMES = ["alone", "ddp", "async", "async-tcp", "sync", "sync-tcp", "allreduce", "allreduce-tcp"]

# Left alone, glibc keeps some freed tensors, and how many differs from one process to the next.
RETURN_FREED = {"MALLOC_MMAP_THRESHOLD_": str(2**17)}


def measure(run: Run) -> None:
    for workload in run.workloads or ["wide"]:
        _measure(run, workload)


def _measure(run: Run, workload: str) -> None:
    names = run.chosen(NAMES)
    peaks: defaultdict[str, list[int]] = defaultdict(list)
    for name in alternate(names, run.rounds or 1):
        note(f"starting {name} on {workload}")
        with run.attempt(name, workload), Job(ENTRIES[name], workload, RETURN_FREED) as job:
            peaks[name].append(peak_bytes(job, run.seconds or 1))

    def copies(name: str, baseline: str) -> list[float]:
        pairs = zip(peaks[name], peaks[baseline], strict=False)
        return [(peak - base) / WORKLOADS[workload].weight_bytes for peak, base in pairs]

    print_table(
        f"A worker's memory on `{workload}`",
        ["Entry", "Peak, MiB", "Copies of the weights above `alone`", "Above `ddp`", "To `ddp`"],
        [
            [
                f"`{name}`",
                spread([peak / 2**20 for peak in peaks[name]], ".0f"),
                spread(copies(name, "alone"), ".2f"),
                spread(copies(name, "ddp"), ".2f"),
                spread(ratios(peaks[name], peaks["ddp"]), ".2f"),
            ]
            for name in names
        ],
    )


def peak_bytes(job: Job, seconds: float) -> int:
    job.warm_up()
    workers = [Path("/proc", str(job.pid(index))) for index in range(WORKERS)]
    for worker in workers:
        (worker / "clear_refs").write_text("5")  # Resets the high-water mark; see proc(5).
    time.sleep(seconds)
    job.wait_for_steps(3)
    marks = [re.findall(r"VmHWM:\s+(\d+) kB", (worker / "status").read_text())[0] for worker in workers]
    return 1024 * max(map(int, marks))
