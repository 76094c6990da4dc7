"""Examples a second when one worker takes three times as long for each."""

import time
from contextlib import ExitStack

from benchmarks.entries import ENTRIES
from benchmarks.job import Job
from benchmarks.report import print_table, ratios, spread
from benchmarks.rounds import Run, alternate, note

_ENTRIES = {
    "slow-ddp": ("ddp", {}),
    "slow-allreduce": ("allreduce", {}),
    "slow-allreduce-tcp": ("allreduce-tcp", {}),
    "slow-equal-slices": ("allreduce", {"PACELINE_MAX_SLICE": "1"}),
    "slow-8-slices": ("allreduce", {"PACELINE_SLICES": "8"}),
}
NAMES = list(_ENTRIES)
_SETTLING_SECONDS, _SETTLING_STEPS = 8, 16


def measure(run: Run) -> None:
    for workload in run.workloads or ["mlp"]:
        rates: dict[str, list[float]] = {name: [] for name in NAMES}
        jobs: dict[str, Job] = {}
        with run.attempt("straggler", workload), ExitStack() as stack:
            for name in alternate(run.chosen(NAMES), run.rounds or 3):
                if name not in jobs:
                    note(f"starting {name} on {workload}")
                    entry, environ = _ENTRIES[name]
                    jobs[name] = stack.enter_context(Job(ENTRIES[entry], workload, environ | {"SLOWDOWN": "3"}))
                    jobs[name].warm_up()
                    _settle(jobs[name])
                with jobs[name].turn():
                    rates[name].append(jobs[name].rate(run.seconds or 4))
            versus = {name: ratios(rates[name], rates["slow-ddp"]) for name in NAMES}
            print_table(
                f"One worker 3 times slower, on `{workload}`",
                ["Entry", "Examples a second", "To `slow-ddp`"],
                [[f"`{name}`", spread(rates[name], ",.0f"), spread(versus[name], ".2f")] for name in run.chosen(NAMES)],
            )


def _settle(job: Job) -> None:
    """Until the shares have had time to move."""
    time.sleep(_SETTLING_SECONDS)
    job.wait_for("it had settled", lambda: job.timelines()[0].steps_after(0) >= _SETTLING_STEPS)
