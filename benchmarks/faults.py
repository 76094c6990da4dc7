"""What a killed worker costs: the survivor's stall, and the job's goodput."""

import os
import signal
import time
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

import psutil

from benchmarks.entries import ENTRIES
from benchmarks.job import Job
from benchmarks.report import print_table, spread
from benchmarks.rounds import Run, alternate, note

NAMES = ["allreduce", "sync", "ddp-restart", "torchft", "torchft-tuned"]

_SURVIVOR, _VICTIM = 0, 1
_KILL_EVERY = 15.0
_CALM_SECONDS = 6.0


@dataclass(frozen=True)
class Outcome:
    calm_rate: float
    faulty_rate: float
    stalls: list[float]
    """One for each kill."""

    @property
    def goodput(self) -> float:
        return self.faulty_rate / self.calm_rate


def measure(run: Run) -> None:
    names = run.chosen(NAMES)
    for workload in run.workloads or ["mlp"]:
        outcomes: defaultdict[str, list[Outcome]] = defaultdict(list)
        for name in alternate(names, run.rounds or 1):
            note(f"starting {name} on {workload}")
            with run.attempt(name, workload), Job(ENTRIES[name], workload) as job:
                outcomes[name].append(_suffer(job, run.seconds or 45))
        _print(workload, names, outcomes)


def _suffer(job: Job, seconds: float) -> Outcome:
    job.warm_up()
    job.warm_up()  # The first steps also allocate, and may have been taken by one worker alone.
    calm_rate = job.rate(min(seconds, _CALM_SECONDS))
    count = max(1, round(seconds / _KILL_EVERY))
    kills = []
    for _ in range(count):
        job.wait_for("the killed worker had restarted", lambda: psutil.pid_exists(job.pid(_VICTIM)))
        kills.append(time.monotonic())
        os.kill(job.pid(_VICTIM), signal.SIGKILL)
        time.sleep(seconds / count)
    end = time.monotonic()
    # A step after the window shows that the job lives, and what work the last kill lost.
    job.wait_for("the survivor had stepped again", lambda: job.timelines()[_SURVIVOR].steps_after(end) > 0)
    survivor = job.timelines()[_SURVIVOR]
    stalls = [survivor.longest_gap(*window) for window in pairwise([*kills, end])]
    return Outcome(calm_rate, survivor.rate(kills[0], end), stalls)


def _print(workload: str, names: list[str], outcomes: defaultdict[str, list[Outcome]]) -> None:
    stalls = {name: [stall for each in outcomes[name] for stall in each.stalls] for name in NAMES}
    goodput = {name: [each.goodput for each in outcomes[name]] for name in NAMES}
    print_table(
        f"Killed workers on `{workload}`",
        ["Entry", "Kills", "Stall, s", "Examples a second, calm", "Under kills", "Goodput"],
        [
            [
                f"`{name}`",
                str(len(stalls[name])),
                spread(stalls[name], ".2f"),
                spread([each.calm_rate for each in outcomes[name]], ",.0f"),
                spread([each.faulty_rate for each in outcomes[name]], ",.0f"),
                spread(goodput[name], ".1%"),
            ]
            for name in names
        ],
    )
