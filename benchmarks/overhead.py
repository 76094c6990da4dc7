"""What Paceline costs when nothing goes wrong: in a lone process, and in being ready for faults."""

from functools import partial

from benchmarks.entries import Entry, lone_session
from benchmarks.job import Job
from benchmarks.report import print_figures, ratios, spread
from benchmarks.rounds import Run, note, rates_in_turns

NAMES = ["session", "sync-ready", "sync-bare"]
_TURNS_PER_ROUND = 4  # Noise cancels better over many short turns than over a few long ones.


def measure(run: Run) -> None:
    rounds, seconds = run.rounds or 3, run.seconds or 4
    for workload in run.workloads or ["mlp"]:
        lone = []
        if run.chosen(["session"]):
            note(f"starting session on {workload}")
            with run.attempt("session", workload):
                lone = [lone_ratio(partial(lone_session, seconds=seconds), workload, seconds) for _ in range(rounds)]
        names = run.chosen(["sync-ready", "sync-bare"])
        rates = rates_in_turns(run, names, workload, rounds * _TURNS_PER_ROUND, seconds / _TURNS_PER_ROUND)
        ready = ratios(rates["sync-bare"], rates["sync-ready"])
        print_figures(
            {
                "A lone `Session` over a plain loop": spread([r - 1 for r in lone], ".1%"),
                "Being ready for faults": spread([r - 1 for r in ready], ".1%"),
            },
            f"Added time per step on `{workload}`",
        )


def lone_ratio(entry: Entry, workload: str, seconds: float) -> float:
    with Job(entry, workload) as job:
        result = job.folder / "ratio"
        job.wait_for("the blocks were timed", result.exists, extra_seconds=seconds)
        return float(result.read_text())
