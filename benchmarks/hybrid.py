"""A Transformer of 206 million parameters under each layout: memory against replication, speed against PyTorch.

A turn is one step, as a step takes seconds. Memory and speed come from the same steps, so freed memory that
the allocator keeps counts.
"""

import os
import re
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.entries import paceline_run, script
from benchmarks.job import Job
from benchmarks.launch import Launch
from benchmarks.report import print_table, ratios, spread
from benchmarks.rounds import Run, alternate, note
from benchmarks.workloads import WORKERS

LAYERS, WIDTH, WORDS = 16, 1024, 2048
BATCH, LENGTH, MICRO_BATCHES = 8, 64, 4
"""For the whole job. Only a pipeline has micro-batches."""

_PEERS = {
    "replicated": "DistributedDataParallel",
    "stages": "Schedule1F1B",
    "split": "parallelize_module",
    "shard": "fully_shard",
}
NAMES = list(_PEERS)
_OURS = "Paceline"


@dataclass
class _Figures:
    """Peaks are in MiB, of the larger worker."""

    imported: float
    start: float
    steady: float = 0.0
    rates: list[float] = field(default_factory=list)


def peak_of(pid: int) -> float:
    """The most MiB that the process has had resident."""
    return int(re.findall(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # See proc(5).


def _paceline(layout: str, folder: Path) -> Launch:
    return Launch([[*paceline_run(), "--max-restarts", "0", *script("hybrid_paceline", layout, WIDTH, folder)]])


def _by_hand(layout: str, folder: Path) -> Launch:
    return Launch([[sys.executable, *script("hybrid_torch", layout, WIDTH, folder, rank)] for rank in range(WORKERS)])


class _Steps(Job):
    """Workers take their first step at once, and then wait for a turn before each."""

    def __init__(self, layout: str, who: str) -> None:
        note(f"starting {layout} with {who}")
        super().__init__(_paceline if who == _OURS else _by_hand, layout)
        self._finished = 0

    def start(self) -> _Figures:
        self._ready()
        self.turn_seconds()  # The first step made Adam's state, and this one is the first to need room beside it.
        for index in range(WORKERS):
            reset_peak(self.pid(index))
        peaks = (map(float, path.read_text().split()) for path in self.folder.glob("*.peaks"))
        return _Figures(*map(max, *peaks))

    def turn_seconds(self) -> float:
        """Until the last worker is ready for the next."""
        start = time.monotonic()
        for index in range(WORKERS):
            pipe = os.open(self.folder / f"{index}.turns", os.O_WRONLY | os.O_NONBLOCK)
            os.write(pipe, b".")
            os.close(pipe)
        self._finished += 1
        return self._ready() - start

    def peak(self) -> float:
        return max(peak_of(self.pid(index)) for index in range(WORKERS))

    def _ready(self) -> float:
        self.wait_for("a step ended", lambda: all(len(t.times) > self._finished for t in self.timelines()), 180)
        return max(each.times[-1] for each in self.timelines())


def measure(run: Run) -> None:
    figures: dict[tuple[str, str], _Figures] = {}
    for layout in run.chosen(NAMES):
        pair = [_OURS, _PEERS[layout]]
        # Four whole replicas would need 16 GiB.
        for together in ([who] for who in pair) if layout == "replicated" else [pair]:
            with run.attempt(" and ".join(together), layout):
                figures |= _in_turns(layout, together, 1 if layout == "replicated" else run.rounds or 3)
    _report(figures)


def _in_turns(layout: str, together: list[str], rounds: int) -> dict[tuple[str, str], _Figures]:
    with ExitStack() as stack:
        jobs = {who: stack.enter_context(_Steps(layout, who)) for who in together}
        figures = {who: job.start() for who, job in jobs.items()}
        for who in alternate(together, rounds):
            figures[who].rates.append(BATCH * LENGTH / jobs[who].turn_seconds())
            figures[who].steady = jobs[who].peak()
    return {(layout, who): each for who, each in figures.items()}


def _report(figures: dict[tuple[str, str], _Figures]) -> None:
    def memory(layout: str, who: str, over: str) -> list[float]:
        own, base = figures.get((layout, who)), figures.get(("replicated", over))
        return [own.steady / base.steady] if own and base else []

    def speed(layout: str, who: str) -> list[float]:
        # The two replicated jobs do not take turns with each other.
        peer = figures.get((layout, _PEERS[layout])) if who == _OURS and layout != "replicated" else None
        return ratios(figures[layout, who].rates, peer.rates) if peer else []

    bases = _OURS, _PEERS["replicated"]
    memories = ["Imports, MiB", "Start, MiB", "Training, MiB", "To `allreduce`", "To DDP"]
    print_table(
        "Hybrid",
        ["Layout", "By", *memories, "Words a second", "To peer"],
        [
            [
                f"`{layout}`",
                who if who == _OURS else f"`{who}`",
                *(f"{peak:,.0f}" for peak in (each.imported, each.start, each.steady)),
                *(spread(memory(layout, who, base), ".2f") for base in bases),
                spread(each.rates, ",.0f"),
                spread(speed(layout, who), ".2f"),
            ]
            for (layout, who), each in figures.items()
        ],
    )
