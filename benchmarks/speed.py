"""Examples a second, for Paceline's strategies and their peers."""

from collections import defaultdict

from benchmarks.report import print_table, ratios, spread
from benchmarks.rounds import Run, note, rates_in_turns
from benchmarks.workloads import DENSE, WORKLOADS, Gpt, Workload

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
NAMES = list(_PEERS)


def measure(run: Run) -> None:
    for workload in run.workloads or [*DENSE, "embedding", "gpt"]:
        names = run.chosen([name for name in NAMES if _has_form(name, WORKLOADS[workload])])
        if not names:
            note(f"None of the chosen entries has a form of {workload}.")
            continue
        rates = rates_in_turns(run, names, workload, run.rounds or 3, run.seconds or 4)
        print_table(
            f"Speed on `{workload}`",
            ["Entry", "Examples a second", "To `alone`", "To `ddp`", "To TensorFlow"],
            [_row(name, rates) for name in names],
        )


def _has_form(name: str, workload: Workload) -> bool:
    if isinstance(workload, Gpt):
        return not name.startswith("tf-")
    return not (workload.rows and name.startswith("allreduce"))


def _row(name: str, rates: defaultdict[str, list[float]]) -> list[str]:
    """Every entry of ours is compared with DDP, which may be the faster peer even where there is a server."""
    peer = _PEERS[name]
    baselines = ["alone" if name != "alone" else "", "ddp" if peer else "", peer if peer.startswith("tf-") else ""]
    versus = [spread(ratios(rates[name], rates[baseline]), ".2f") for baseline in baselines]
    form = ".1f" if max(rates[name], default=0) < 100 else ",.0f"
    return [f"`{name}`", spread(rates[name], form), *versus]
