"""Keras's `fit`: plain, under `distribute` alone and on two workers, and legacy Keras under TensorFlow's strategy.

A turn is a whole epoch. A callback on every batch would change what `fit` does, on both sides.
"""

import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.entries import Entry, free_addresses, paceline_run, script
from benchmarks.job import Job
from benchmarks.launch import Launch
from benchmarks.report import print_table, ratios, spread
from benchmarks.rounds import Run, note
from benchmarks.workloads import DENSE, WORKERS, WORKLOADS

BACKENDS = ("torch", "tensorflow", "jax")
_PEER = "tf-keras-mirrored"
_KINDS = {"fit": 1, "distribute-1": 1, "distribute-2": WORKERS}
_ONE_THREAD = {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1", "PJRT_NPROC": "1"}


def names_for(backends: Sequence[str]) -> list[str]:
    return [*(f"{kind}-{backend}" for backend in backends for kind in _KINDS), _PEER]


NAMES = names_for(BACKENDS)


def _confined(commands: list[list[str]], workers: int) -> Launch:
    """A core for each worker. TensorFlow and JAX have helper threads that no setting removes."""
    return Launch(commands, workers, cores=workers)


def _keras(workload: str, folder: Path, *, kind: str, backend: str) -> Launch:
    workers = _KINDS[kind]
    start = [sys.executable] if workers == 1 else paceline_run(workers)
    program = script("train_keras", workload, folder, kind)
    return _confined([["env", f"KERAS_BACKEND={backend}", *start, *program]], workers)


def _mirrored(workload: str, folder: Path) -> Launch:
    addresses = free_addresses(WORKERS)
    programs = [script("train_tf_keras", workload, folder, index, *addresses) for index in range(WORKERS)]
    # A second operation may run beside the first, so that its exchange can overlap computing.
    return _confined([["env", "TF_NUM_INTEROP_THREADS=2", sys.executable, *program] for program in programs], WORKERS)


_ENTRIES: dict[str, tuple[Entry, int]] = {
    f"{kind}-{backend}": (partial(_keras, kind=kind, backend=backend), workers)
    for backend in BACKENDS
    for kind, workers in _KINDS.items()
} | {_PEER: (_mirrored, WORKERS)}


class _Epochs(Job):
    """Before each epoch, a worker notes the time and waits for a byte on its pipe."""

    def __init__(self, name: str, workload: str) -> None:
        entry, self._workers = _ENTRIES[name]
        super().__init__(entry, workload, _ONE_THREAD)
        self._finished = 0

    def epoch(self) -> float:
        """Seconds until the last worker is ready for the next."""
        self._ready()
        start = time.monotonic()
        for index in range(self._workers):
            pipe = os.open(self.folder / f"{index}.turns", os.O_WRONLY | os.O_NONBLOCK)
            os.write(pipe, b".")
            os.close(pipe)
        self._finished += 1
        return self._ready() - start

    def _ready(self) -> float:
        def times() -> list[Sequence[float]]:
            return [timeline.times for timeline in self.timelines()[: self._workers]]

        self.wait_for("an epoch began", lambda: all(len(each) > self._finished for each in times()), extra_seconds=60)
        return max(each[-1] for each in times())


def measure(run: Run) -> None:
    for workload in run.workloads or ["mlp"]:
        if workload in DENSE:
            names = run.chosen(NAMES)
            _report(workload, names, _rates(run, names, workload))
        else:
            note(f"keras has no form of {workload}. Use any of {', '.join(DENSE)}.")


def _rates(run: Run, names: Sequence[str], workload: str) -> defaultdict[str, list[float]]:
    """Each entry's examples a second, once for every round; nothing for an entry that failed."""
    jobs: dict[str, _Epochs] = {}
    rates = defaultdict(list)

    def epoch(name: str) -> float:
        with run.attempt(name, workload):
            return jobs[name].epoch()
        jobs.pop(name).close()
        rates.pop(name, None)
        return 0.0

    with ExitStack() as stack:
        for name in names:
            note(f"starting {name} on {workload}")
            jobs[name] = stack.enter_context(_Epochs(name, workload))
            epoch(name)  # It traces and compiles.
        order = list(jobs)
        for number in range(run.rounds or 2):
            note(f"round {number + 1}")
            spent = defaultdict(list)
            while jobs and sum(sum(spent[name]) for name in jobs) < len(jobs) * (run.seconds or 4):
                for name in filter(jobs.__contains__, order):
                    spent[name].append(epoch(name))
                order.reverse()  # So that a drift in the machine's speed favours nobody.
            for name in jobs:
                rates[name].append(WORKLOADS[workload].examples / statistics.mean(spent[name]))
    return rates


def _report(workload: str, names: Sequence[str], rates: defaultdict[str, list[float]]) -> None:
    def row(name: str) -> list[str]:
        plain = "fit-" + ("tensorflow" if name == _PEER else name.rpartition("-")[2])
        return [
            f"`{name}`",
            spread(rates[name], ",.0f"),
            spread(ratios(rates[name], rates[plain]) if name != plain else [], ".2f"),
            spread(ratios(rates[name], rates[_PEER]) if name.startswith("distribute-2") else [], ".2f"),
        ]

    header = ["Entry", "Examples a second", "To the backend's plain `fit`", f"To `{_PEER}`"]
    print_table(f"Keras on `{workload}`", header, [row(name) for name in names])
