"""How long a checkpoint of 1 GiB holds training up."""

import json
from functools import partial

from benchmarks.entries import saving
from benchmarks.job import PATIENCE, Job
from benchmarks.report import print_table, spread
from benchmarks.rounds import Run, note

NAMES = ["pause-alone", "pause-allreduce", "pause-sync"]


def measure(run: Run) -> None:
    rows = []
    for name in run.chosen(NAMES):
        note(f"starting {name}")
        with run.attempt(name, "huge"):
            columns = list(zip(*_saves(name.removeprefix("pause-"), run.rounds or 2), strict=True))
            rows.append([name, *(spread(column, ".2f") for column in columns)])
    header = ["Entry", "GiB", "Pause, s", "Median step, s", "Longest step, s", "Written after, s"]
    print_table("A checkpoint in the background", header, rows)


def _saves(strategy: str, count: int) -> list[list[float]]:
    with Job(partial(saving, strategy=strategy), "huge") as job:
        (notes := job.folder / "notes").touch()
        job.wait_for("the checkpoints were written", lambda: notes.read_text().count("\n") >= count, count * PATIENCE)
        return [json.loads(line) for line in notes.read_text().splitlines()[:count]]
