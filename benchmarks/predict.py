"""Prediction: rows a second with one worker and with two, and memory when there are ten times the rows."""

import json
from collections import defaultdict
from functools import partial

from benchmarks.entries import predicting
from benchmarks.job import Job, JobError
from benchmarks.memory import RETURN_FREED
from benchmarks.report import print_figures, print_table, ratios, spread
from benchmarks.rounds import Run, alternate, note
from benchmarks.workloads import DENSE, WORKLOADS, Gpt

_WORKERS = {"predict-1": 1, "predict-2": 2}
NAMES = list(_WORKERS)
_BATCH = 64
# Paceline's pieces, and so its memory, grow with the data up to 128 batches. The memory passes start there.
_TIMED, _FEW, _MANY = _COUNTS = (192 * _BATCH, 128 * _BATCH, 1280 * _BATCH)


def measure(run: Run) -> None:
    for workload in run.workloads or ["wide"]:
        if isinstance(WORKLOADS[workload], Gpt):
            note(f"predict has no form of {workload}. Use any of {', '.join(DENSE)}.")
        else:
            _measure(run, workload)


def _measure(run: Run, workload: str) -> None:
    names = run.chosen(NAMES)
    rates, few, many = (defaultdict(list) for _ in range(3))
    for name in alternate(names, run.rounds or 2):
        note(f"starting {name} on {workload}")
        with run.attempt(name, workload):
            timed, short, long = _passes(workload, _WORKERS[name])
            rates[name].append(_TIMED / max(timed, key=lambda figures: figures["rows"])["seconds"])
            few[name].append(max(figures["peak"] for figures in short) / 2**20)
            many[name].append(max(figures["peak"] for figures in long) / 2**20)
    print_table(
        f"Prediction on `{workload}`",
        ["Entry", "Rows a second", *(f"A worker's peak for {count:,} rows, MiB" for count in (_FEW, _MANY))],
        [
            [f"`{name}`", spread(rates[name], ",.0f"), spread(few[name], ".1f"), spread(many[name], ".1f")]
            for name in names
        ],
    )
    one, two = rates["predict-1"], rates["predict-2"]
    print_figures({"Two workers' speed to one's": spread(ratios(two, one) if len(one) == len(two) else [], ".2f")})


def _passes(workload: str, workers: int) -> list[tuple[dict[str, float], ...]]:
    """For each count of rows, every worker's figures."""
    entry = partial(predicting, workers=workers, batch=_BATCH, counts=_COUNTS)
    with Job(entry, workload, RETURN_FREED) as job:
        paths = [job.folder / f"{index}.passes" for index in range(workers)]
        job.wait_for("every row was predicted", lambda: all(path.exists() for path in paths), extra_seconds=180)
        passes = list(zip(*(json.loads(path.read_text()) for path in paths), strict=True))
    for count, figures in zip(_COUNTS, passes, strict=True):
        if (received := sum(each["rows"] for each in figures)) != count:
            raise JobError(f"{received} rows came back for {count}.")
    return passes
