"""Examples a second, for Paceline's strategies and their peers."""

from benchmarks.report import bar, print_bars, print_table, ratios, spread
from benchmarks.rounds import Run, rates_in_turns
from benchmarks.workloads import DENSE, WORKLOADS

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
_BARS = {"async": 2.2, "async-tcp": 1.4, "allreduce": 1.2, "allreduce-tcp": 1.0}
NAMES = list(_PEERS)
Samples = dict[str, list[float]]


def measure(run: Run) -> None:
    for workload in run.workloads or [*DENSE, "embedding"]:
        has_table = bool(WORKLOADS[workload].rows)
        names = run.chosen([name for name in NAMES if not (has_table and name.startswith("allreduce"))])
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
        near_limit = bar("allreduce / alone", ratios(rates["allreduce"], rates["alone"]), "at least", 0.8, ".2f")
        print_bars(_table_bars(rates) if has_table else _dense_bars(versus) + [near_limit] * (workload == "mlp"))


def _dense_bars(versus: Samples) -> list[list[str]]:
    return [bar(f"{name} / {_PEERS[name]}", versus[name], "at least", limit, ".2f") for name, limit in _BARS.items()]


def _table_bars(rates: Samples) -> list[list[str]]:
    better = list(map(max, rates["tf-sync"], rates["ddp"]))
    return [
        bar("async / tf-async", ratios(rates["async"], rates["tf-async"]), "at least", 1.3, ".2f"),
        bar("sync / the better of tf-sync and ddp", ratios(rates["sync"], better), "at least", 1.5, ".2f"),
    ]
