"""Examples a second, for Paceline's strategies and their peers."""

from benchmarks.report import bar, print_bars, print_table, ratios, spread
from benchmarks.rounds import Run, rates_in_turns
from benchmarks.workloads import WORKLOADS

# Each entry, and the peer that does the same job. Rivals take their turns side by side.
_PEERS = {
    "alone": "",
    "allreduce": "ddp",
    "ddp": "",
    "allreduce-tcp": "ddp",
    "async": "tf-async",
    "tf-async": "",
    "async-tcp": "tf-async",
    "sync": "tf-sync",
    "tf-sync": "",
    "sync-tcp": "tf-sync",
}
_BARS = {"async": 1.8, "async-tcp": 1.2, "allreduce-tcp": 0.85}
NAMES = list(_PEERS)


def measure(run: Run) -> None:
    names = run.chosen(NAMES)
    for workload in run.workloads or WORKLOADS:
        rates = rates_in_turns(run, names, workload, run.rounds or 3, run.seconds or 4)
        versus = {name: ratios(rates[name], rates[peer]) for name, peer in _PEERS.items()}
        print_table(
            f"Speed on `{workload}`",
            ["Entry", "Examples a second", "Ratio to `alone`", "Peer", "Ratio to peer"],
            [
                [
                    name,
                    spread(rates[name], ",.0f"),
                    spread(ratios(rates[name], rates["alone"]), ".2f"),
                    _PEERS[name] or "-",
                    spread(versus[name], ".2f"),
                ]
                for name in names
            ],
        )
        print_bars(
            [bar(f"{name} / {_PEERS[name]}", versus[name], "at least", limit, ".2f") for name, limit in _BARS.items()]
        )
