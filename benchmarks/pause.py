"""How long a checkpoint of 1 GiB holds training up."""

import json
import statistics
import time
from functools import partial

import numpy as np

from benchmarks.entries import saving
from benchmarks.job import Job
from benchmarks.report import bar, print_bars, print_table, spread
from benchmarks.rounds import Run, note

NAMES = ["pause-alone", "pause-allreduce", "pause-sync"]


def measure(run: Run) -> None:
    rows, bars = [], []
    for name in run.chosen(NAMES):
        note(f"starting {name}")
        pauses, slowed, steps, lengths = [], [], [], []
        with run.attempt(name, "huge"), Job(partial(saving, strategy=name.removeprefix("pause-")), "huge") as job:
            job.wait_for("the first steps", lambda: job.timelines()[0].steps_after(0) > 4)
            for _ in range(run.rounds or 3):
                before = time.monotonic()
                job.wait_for("some calm steps", lambda: job.timelines()[0].steps_after(before) > 4)  # noqa: B023
                start, saved = time.monotonic(), job.folder / "saved"
                (job.folder / "save").touch()
                job.wait_for("the checkpoint was written", saved.exists)
                end, times = time.monotonic(), job.timelines()[0].times
                size = sum(file["size"] for file in json.loads(saved.read_text())["files"].values()) / 2**30
                saved.unlink()
                calm = statistics.median(np.diff(times[(times > before) & (times < start)]))
                pauses.append(float((job.folder / "paused").read_text()))
                slowed.append(job.timelines()[0].longest_gap(start, end) - calm)
                steps.append(calm)
                lengths.append(end - start)
            rows.append([name, f"{size:.2f}", *(spread(each, ".2f") for each in (pauses, steps, slowed, lengths))])
            bars.append(bar(f"{name}, s", pauses, "under", 0.3, ".2f"))
    header = ["Entry", "GiB", "Pause, s", "A calm step, s", "The longest step meanwhile adds, s", "Written after, s"]
    print_table("A checkpoint in the background", header, rows)
    print_bars(bars)
