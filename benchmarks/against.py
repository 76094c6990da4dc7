"""`speed` and `overhead`, or `faults`, of this tree beside another checkout's, in alternating turns of one run.

python -m benchmarks.against ../released
"""

import argparse
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import faults, sandbox
from benchmarks.entries import ENTRIES, Entry, lone_session
from benchmarks.launch import Launch
from benchmarks.overhead import lone_ratio
from benchmarks.report import print_figures, ratios, spread
from benchmarks.rounds import Run, alternate, rates_in_turns

_NAMES = ["allreduce", "allreduce-tcp", "async", "sync-ready"]
_TURNS, _TURN_SECONDS = 16, 0.5
_LONE_ROUNDS, _LONE_SECONDS = 3, 4


def _from_tree(workload: str, folder: Path, *, entry: Entry, tree: Path) -> Launch:
    launch, path = entry(workload, folder), os.pathsep.join([str(tree / "src"), os.environ["PYTHONPATH"]])
    return replace(launch, commands=[["env", f"PYTHONPATH={path}", *command] for command in launch.commands])


def _compare_faults(tree: Path) -> None:
    ENTRIES["other"] = partial(_from_tree, entry=ENTRIES["allreduce"], tree=tree)
    faults.NAMES[:] = ["allreduce", "other"]
    faults.measure(Run(None, None, None, None))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against")
    parser.add_argument("tree", type=Path, help="another checkout of Paceline")
    parser.add_argument("--faults", action="store_true", help="compare what a kill costs under allreduce, and no more")
    parser.add_argument("--lone", action="store_true", help="compare what a lone Session adds, and no more")
    arguments = parser.parse_args()
    tree = arguments.tree.resolve()
    if not (tree / "src" / "paceline").is_dir():
        parser.error(f"{tree} has no src/paceline. Give the root of a checkout.")
    sandbox.enter()
    with sandbox.plain_environment():
        if arguments.faults:
            _compare_faults(tree)
            return
        run, figures = Run(None, None, None, None), {}
        for name in () if arguments.lone else _NAMES:
            ENTRIES["other"] = partial(_from_tree, entry=ENTRIES[name], tree=tree)
            rates = rates_in_turns(run, [name, "other"], "mlp", _TURNS, _TURN_SECONDS)
            figures[f"`{name}`, speed over the other tree's"] = spread(ratios(rates[name], rates["other"]), ".2f")
        lone = partial(lone_session, seconds=_LONE_SECONDS)
        entries = {"this tree": lone, "the other": partial(_from_tree, entry=lone, tree=tree)}
        added: dict[str, list[float]] = {name: [] for name in entries}
        for name in alternate(list(entries), _LONE_ROUNDS):
            added[name].append(lone_ratio(entries[name], "mlp", _LONE_SECONDS) - 1)
        figures |= {f"A lone `Session` over a plain loop, {name}": spread(added[name], ".1%") for name in entries}
        print_figures(figures, "On `mlp`")


if __name__ == "__main__":
    main()
