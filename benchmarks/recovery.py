"""What a death, `--copies 2` and a checkpoint cost the sharded Transformer, beside FSDP2 under torchrun.

Workers note when each forward pass begins and each step ends. Every time here is the later of workers 0 and 1.
"""

import os
import signal
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.entries import paceline_run, script, torchrun
from benchmarks.hybrid import BATCH, WIDTH, peak_of, reset_peak
from benchmarks.job import Job
from benchmarks.launch import Launch
from benchmarks.report import print_table, ratios, spread
from benchmarks.rounds import Run, alternate, note
from benchmarks.workloads import WORKERS

_SAVE_EVERY = 2
_TIMED_STEPS = 2
_SHARD = ("--strategy", "hybrid:shard=true")


@dataclass(frozen=True)
class _Setup:
    workers: int
    flags: tuple[str, ...] | None
    """Of `paceline run`. The peer has None."""
    save_every: int = 0

    def launch(self, width: str, folder: Path) -> Launch:
        if self.flags is None:
            start, program = torchrun(self.workers), "recovery_torch"
        else:
            start, program = [*paceline_run(self.workers), *self.flags], "recovery_paceline"
        return Launch([[*start, "--max-restarts=100", *script(program, width, folder, self.save_every)]], self.workers)


_SETUPS = {
    "replicas": _Setup(2 * WORKERS, ("--strategy", f"hybrid:shard_size={WORKERS}")),
    "replicas-fsdp": _Setup(2 * WORKERS, None, _SAVE_EVERY),
    "copies": _Setup(WORKERS, (*_SHARD, "--copies", "2")),
    "no-copies": _Setup(WORKERS, _SHARD),
    "saves": _Setup(WORKERS, _SHARD, _SAVE_EVERY),
    "saves-fsdp": _Setup(WORKERS, None, _SAVE_EVERY),
}

_DEATH, _AWAY, _COPIES, _PAUSE = "A death", "While a replica is away", "Copies", "A checkpoint of a sharded model"
_Samples = defaultdict[str, list[float]]
"""By column."""
_Tables = defaultdict[str, defaultdict[str, _Samples]]
"""By title, and then by entry."""
_FORMS = {"Steps lost": ".0f", "Peak, MiB": ",.0f", "Cost": ".1%"}


class _Watched(Job):
    def __init__(self, name: str, width: int, tables: _Tables) -> None:
        note(f"starting {name}")
        self.name, self.setup, self._tables = name, _SETUPS[name], tables
        super().__init__(self.setup.launch, str(width))

    def report(self, title: str, figures: dict[str, float]) -> None:
        for column, figure in figures.items():
            self._tables[title][self.name][column].append(figure)

    def step_after(self, moment: float) -> float:
        """Waits for the first step that ends after `moment`, and gives its end."""
        self.wait_for("a step ended", lambda: all(each.steps_after(moment) for each in self.timelines()))
        return max(float(each.times[each.times > moment][0]) for each in self.timelines())

    def pass_after(self, moment: float) -> float:
        """The same for the beginning of a forward pass."""
        self.wait_for("a pass began", lambda: all(self._passes(index, moment) for index in range(WORKERS)))
        return max(self._passes(index, moment)[0] for index in range(WORKERS))

    def ends(self) -> list[float]:
        """Of all steps so far."""
        return [float(max(each)) for each in zip(*(timeline.times for timeline in self.timelines()), strict=False)]

    def pause_after(self, number: int) -> float:
        """From the end of that step, counted from 0, until both workers are in the next forward pass."""
        self.wait_for("a step ended", lambda: len(self.ends()) > number)
        ends = [float(each.times[number]) for each in self.timelines()]
        self.wait_for("a pass began", lambda: all(self._passes(*each) for each in enumerate(ends)))
        return max(self._passes(*each)[0] for each in enumerate(ends)) - max(ends)

    def checkpoints(self, count: int) -> list[list[float]]:
        """Waits for so many, and gives when each was complete and its GiB."""
        self.wait_for("the checkpoints were written", lambda: len(self._notes("checkpoints")) >= count, 60 * count)
        return self._notes("checkpoints")[:count]

    def _passes(self, index: int, after: float) -> list[float]:
        return [began for (began,) in self._notes(f"{index}.passes") if began > after]

    def _notes(self, name: str) -> list[list[float]]:
        lines = (self.folder / name).read_text().split("\n")[:-1] if (self.folder / name).exists() else []
        return [list(map(float, line.split())) for line in lines]


def _kill(job: _Watched, usual: float, share: float = 0.5) -> None:
    """Kills the last worker once that share of a step has passed, and waits for the job's next step."""
    if time.monotonic() > (began := job.ends()[-1]) + share * usual:
        began = job.step_after(time.monotonic())
    job.pause_after(len(job.ends()) - 1)
    time.sleep(max(0, began + share * usual - time.monotonic()))
    os.kill(job.pid(job.setup.workers - 1), signal.SIGKILL)
    killed = time.monotonic()
    stepped, first = job.step_after(killed), job.timelines()[0]
    before, after = first.examples[first.times <= killed][-1], first.examples[first.times > killed][0]
    figures = {
        "Usual step, s": usual,
        "Kill to next pass, s": job.pass_after(killed) - killed,
        "Kill to next step, s": stepped - killed,
        "Longest gap, s": first.longest_gap(killed, stepped),
        "Steps lost": (before - after) / BATCH + 1,
    }
    job.report(_DEATH, figures)


def _usual_step(job: _Watched) -> float:
    """The median so far, without the first step."""
    job.wait_for("two steps ended", lambda: len(job.ends()) >= 2, 60)
    return float(np.median(np.diff(job.ends())))


def _replicas(start: Callable[[str], _Watched], rounds: int) -> None:
    with start("replicas") as job:
        usual = _usual_step(job)
        for number in range(rounds):
            (job.folder / "hold").touch()
            _kill(job, usual, (number + 0.5) / rounds)
            without = job.ends()[-1]
            alone = job.step_after(without) - without
            (job.folder / "hold").unlink()
            _time_return(job, alone)


def _time_return(job: _Watched, alone: float) -> None:
    first, released = len(job.ends()) - 1, time.monotonic()
    steps = job.folder / f"{job.setup.workers - 1}.steps"
    size = steps.stat().st_size
    job.wait_for("the replacement had stepped", lambda: steps.stat().st_size > size)
    last = len(job.ends())
    figures = {
        "A step of the other two, s": alone,
        "Stall at the return, s": max(job.pause_after(number) for number in range(first, last)),
        "Longest gap, s": job.timelines()[0].longest_gap(released, time.monotonic()),
    }
    job.report(_AWAY, figures)


def _replicas_fsdp(start: Callable[[str], _Watched], rounds: int) -> None:
    with start("replicas-fsdp") as job:
        usual = _usual_step(job)
        job.checkpoints(1)
        _kill(job, usual)


def _copies(start: Callable[[str], _Watched], rounds: int) -> None:
    with start("no-copies") as plain, start("copies") as copying:
        jobs = {job.name: job for job in (plain, copying)}
        for job in jobs.values():
            job.pause()
        for job in jobs.values():
            job.step_after(0)
        seconds = defaultdict(list)
        for name in alternate(list(jobs), rounds):
            seconds[name].append(_turn(jobs[name]))
        for ratio in ratios(seconds["copies"], seconds["no-copies"]):
            copying.report(_COPIES, {"Cost": ratio - 1})
        plain.close()
        copying.resume()
        _kill(copying, statistics.median(seconds["copies"]))


def _turn(job: _Watched) -> float:
    """Its first step is not timed: a keeper updates its copy after a step, which a pause would hide."""
    resumed = time.monotonic()
    job.resume()
    began = ended = job.step_after(resumed)
    for index in range(WORKERS):
        reset_peak(job.pid(index))
    for _ in range(_TIMED_STEPS - 1):
        ended = job.step_after(ended)
    job.pause_after(len(job.ends()) - 1)
    job.pause()
    seconds = (job.step_after(ended) - began) / _TIMED_STEPS
    job.report(_COPIES, {"Step, s": seconds, "Peak, MiB": max(peak_of(job.pid(index)) for index in range(WORKERS))})
    return seconds


def _time_saves(job: _Watched, rounds: int) -> None:
    for number, (written, size) in enumerate(job.checkpoints(rounds)):
        step = (number + 1) * _SAVE_EVERY - 1
        pause, asked = job.pause_after(step), job.ends()[step]
        figures = {"GiB": size, "Later pauses, s a GiB" if number else "First pause, s a GiB": pause / size}
        job.report(
            _PAUSE, figures | {"Next step, s": job.step_after(asked) - asked, "Written after, s": written - asked}
        )
    job.report(_PAUSE, {"Step before the first, s": job.ends()[1] - job.ends()[0]})


def _saves(start: Callable[[str], _Watched], rounds: int) -> None:
    with start("saves") as job:
        _time_saves(job, rounds)


def _saves_fsdp(start: Callable[[str], _Watched], rounds: int) -> None:
    with start("saves-fsdp") as job:
        usual = _usual_step(job)
        _time_saves(job, rounds)
        _kill(job, usual)


_ENTRIES = {
    "replicas": _replicas,
    "replicas-fsdp": _replicas_fsdp,
    "copies": _copies,
    "saves": _saves,
    "saves-fsdp": _saves_fsdp,
}
NAMES = list(_ENTRIES)


def measure(run: Run) -> None:
    tables: _Tables = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for name in run.chosen(NAMES):
        with run.attempt(name, "the Transformer"):
            _ENTRIES[name](lambda setup: _Watched(setup, run.width or WIDTH, tables), run.rounds or 2)
    for title, entries in tables.items():
        columns = list(dict.fromkeys(column for samples in entries.values() for column in samples))
        rows = [
            [f"`{name}`", *(spread(samples[column], _FORMS.get(column, ".2f")) for column in columns)]
            for name, samples in entries.items()
        ]
        print_table(title, ["Entry", *columns], rows)
