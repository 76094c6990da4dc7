"""What a table's size costs a step and a worker, and how long a checkpoint of its rows holds training up.

`python -m benchmarks tables`
"""

import json
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial

from benchmarks.entries import ENTRIES, saving_rows
from benchmarks.job import PATIENCE, Job
from benchmarks.memory import peak_bytes
from benchmarks.report import print_figures, print_table, ratios, spread
from benchmarks.rounds import Run, alternate, note
from benchmarks.workloads import WORKERS, WORKLOADS

NAMES = ["table-size", "table-save"]
_SIZES = ["embedding", "embedding-10x", "embedding-200x"]
_FIRST_EPOCH = WORKLOADS["embedding"].examples // (WORKERS * WORKLOADS["embedding"].batch)
_SAVED_BYTES = 2 << 30


def measure(run: Run) -> None:
    if run.chosen(["table-size"]):
        with run.attempt("table-size", "embedding"):
            _sizes(run.rounds or 3, run.seconds or 3)
    if run.chosen(["table-save"]):
        with run.attempt("table-save", "embedding-200x"):
            saves(run.rounds or 3, _SAVED_BYTES)


def _sizes(rounds: int, seconds: float) -> None:
    times: defaultdict[str, list[float]] = defaultdict(list)
    peaks: defaultdict[str, list[float]] = defaultdict(list)
    jobs: dict[str, Job] = {}
    with ExitStack() as stack:
        for name in alternate(_SIZES, rounds):
            if name not in jobs:
                note(f"starting sync on {name}")
                jobs[name] = stack.enter_context(Job(ENTRIES["sync"], name))
                jobs[name].wait_for_steps(_FIRST_EPOCH)  # It makes every row that will be touched.
            with jobs[name].turn():
                times[name].append(1000 * WORKERS * WORKLOADS[name].batch / jobs[name].rate(seconds))
                peaks[name].append(peak_bytes(jobs[name], 0) / 2**20)
    print_table(
        "Tables of three sizes under `sync`, with the same rows touched",
        ["Rows", "GB", "Step, ms", "A worker's peak, MiB"],
        [
            [f"{rows:,}", f"{rows * 4 * width / 1e9:.1f}", spread(times[name], ".1f"), spread(peaks[name], ".0f")]
            for name in _SIZES
            for rows, width in [(WORKLOADS[name].rows, WORKLOADS[name].widths[0])]
        ],
    )
    small, large, _ = _SIZES
    print_figures(
        {
            "Step time with 10 times the rows": spread(ratios(times[large], times[small]), ".2f"),
            "A worker's memory with 10 times the rows": spread(ratios(peaks[large], peaks[small]), ".2f"),
        }
    )


def saves(rounds: int, saved_bytes: int) -> None:
    """`saved_bytes` counts the rows' weights. Adagrad's state, which is saved too, is as much again."""
    rows = saved_bytes // (4 * WORKLOADS["embedding-200x"].widths[0])
    note(f"starting sync on embedding-200x, which first touches {rows:,} rows")
    gaps, calm, lengths, sizes = [], [], [], []
    with Job(partial(saving_rows, rows=rows), "embedding-200x") as job:
        job.wait_for("the rows were touched", lambda: job.timelines()[0].steps_after(0) > _FIRST_EPOCH, 3 * PATIENCE)
        for _ in range(rounds):
            before = time.monotonic()
            time.sleep(2)
            start, saved = time.monotonic(), job.folder / "saved"
            (job.folder / "save").touch()
            job.wait_for("the checkpoint was written", saved.exists, PATIENCE)
            end = time.monotonic()
            job.wait_for_steps(1)
            gaps.append(max(timeline.longest_gap(start, end) for timeline in job.timelines()))
            calm.append(max(timeline.longest_gap(before, start) for timeline in job.timelines()))
            lengths.append(end - start)
            sizes.append(sum(file["size"] for file in json.loads(saved.read_text())["files"].values()) / 2**30)
            saved.unlink()
    print_table(
        f"A checkpoint of {rows:,} rows with Adagrad's state, under `sync`",
        ["Written, GiB", "Took, s", "Longest gap between steps, s", "The same before it, s"],
        [[spread(sizes, ".2f"), spread(lengths, ".1f"), spread(gaps, ".2f"), spread(calm, ".2f")]],
    )
