"""What open ids cost a step and a server's memory, how small and quick a delta is, and the speed of TorchRec."""

import json
from functools import partial
from typing import Any

from benchmarks.entries import open_rows
from benchmarks.job import PATIENCE, Job
from benchmarks.report import print_figures, ratios, spread
from benchmarks.rounds import Run, note, rates_in_turns

NAMES = ["open-speed", "open-memory", "delta", "torchrec"]
_STRATEGIES = ("async", "sync")


def measure(run: Run) -> None:
    figures: dict[str, str] = {}
    for name in run.chosen(NAMES):
        with run.attempt(name, "embedding"):
            figures |= dict(zip(NAMES, (_speed, _memory, _deltas, _peer), strict=True))[name](run)
    print_figures(figures)


def _speed(run: Run) -> dict[str, str]:
    names = [name for strategy in _STRATEGIES for name in (strategy, f"{strategy}-open")]
    rates = rates_in_turns(run, names, "embedding", run.rounds or 3, run.seconds or 4)
    return {
        f"Speed with open ids, to fixed ids, under `{name}`": spread(ratios(rates[f"{name}-open"], rates[name]), ".2f")
        for name in _STRATEGIES
    }


def _peer(run: Run) -> dict[str, str]:
    names = ["sync-rowwise", "torchrec", "torchrec-table-wise"]
    rates = rates_in_turns(run, names, "embedding", run.rounds or 3, run.seconds or 4)
    figures = {f"`{name}`, examples a second": spread(rates[name], ",.0f") for name in names}
    return figures | {
        f"`{names[0]}` to `{name}`": spread(ratios(rates[names[0]], rates[name]), ".2f") for name in names[1:]
    }


def _memory(run: Run) -> dict[str, str]:
    sizes = _result("memory", rounds=10)
    return {"A server's MiB after each `max_rows` of new ids": ", ".join(f"{size / 2**20:.0f}" for size in sizes)}


def _deltas(run: Run) -> dict[str, str]:
    whole, *deltas = _result("deltas", run.rounds or 3)
    return {
        "A whole checkpoint, MiB": f"{whole['bytes'] / 2**20:,.0f}",
        "A delta, to that": spread([delta["bytes"] / whole["bytes"] for delta in deltas], ".2%"),
        "A follower's `refresh` for the whole, s": f"{whole['seconds']:.1f}",
        "For a delta, s": spread([delta["seconds"] for delta in deltas], ".2f"),
    }


def _result(part: str, rounds: int) -> list[Any]:
    note(f"starting {part}")
    with Job(partial(open_rows, part=part, rounds=rounds), "embedding") as job:
        job.wait_for("the figures were taken", (job.folder / "result").exists, 5 * PATIENCE)
        result: list[Any] = json.loads((job.folder / "result").read_text())
        return result
