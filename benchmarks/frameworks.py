"""One stock script for each framework: under `paceline run --adopt`, and under torchrun with DDP."""

from benchmarks.entries import FRAMEWORKS
from benchmarks.report import print_table, ratios, spread
from benchmarks.rounds import Run, rates_in_turns

NAMES = [name for framework in FRAMEWORKS for name in (framework, f"{framework}-ddp")]


def measure(run: Run) -> None:
    for workload in run.workloads or ["gpt"]:
        rows = []
        for name in run.chosen(FRAMEWORKS):
            peer = f"{name}-ddp"
            rates = rates_in_turns(run, [name, peer], workload, run.rounds or 6, run.seconds or 4)
            speeds = [spread(rates[each], ".1f") for each in (name, peer)]
            rows.append([f"`{name}`", *speeds, spread(ratios(rates[name], rates[peer]), ".2f")])
        print_table(f"Frameworks on `{workload}`", ["Script", "Examples a second", "With DDP", "To DDP"], rows)
