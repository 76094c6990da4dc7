"""What a secret costs over TCP: with encryption, and with only the proof at connection time."""

from benchmarks.report import print_table, ratios, spread
from benchmarks.rounds import Run, rates_in_turns
from benchmarks.workloads import DENSE

NAMES = ["async-tcp", "async-encrypted", "async-authenticated"]


def measure(run: Run) -> None:
    names = run.chosen(NAMES)
    for workload in run.workloads or DENSE:
        rates = rates_in_turns(run, names, workload, run.rounds or 3, run.seconds or 2)
        print_table(
            f"The cost of a secret on `{workload}`",
            ["Entry", "Examples a second", "Ratio to `async-tcp`"],
            [[n, spread(rates[n], ",.0f"), spread(ratios(rates[n], rates["async-tcp"]), ".2f")] for n in names],
        )
