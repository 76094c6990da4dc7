"""Runs the slow link's entries one at a time, and compares the best of ours with the best of each peer."""

import os
import statistics
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from benchmarks.job import JobError
from benchmarks.link import fashion, probe
from benchmarks.link.network import network
from benchmarks.link.race import race
from benchmarks.link.recipes import RECIPES, TARGET
from benchmarks.link.results import Result, saved
from benchmarks.report import print_table, spread
from benchmarks.rounds import Run, alternate, note

NAMES = list(RECIPES)
# Each stands for the fastest entry whose name starts so.
_PEERS = ["ddp", "ddp-small", "powersgd", "post-local"]


def measure(run: Run) -> None:
    with run.attempt("the suite", "the slow link"):
        if not fashion.FOLDER.is_dir():
            raise JobError(f"{fashion.FOLDER} is missing. Run `apt-get install dataset-fashion-mnist`.")
        if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
            raise JobError("/dev/net/tun cannot be opened. Run as root, or give the container that device.")
        if run.plot:
            from benchmarks.link.plot import draw  # Before the long part, in case matplotlib is missing.
        with network(2) as hosts:
            print(probe.describe(hosts), end="\n\n", flush=True)
        fresh = _run_entries(run)
        known = (saved(run.results) if run.results else {}) | fresh
        results = {name: known[name] for name in NAMES if name in known}
        _print(results)
        if earlier := [name for name in results if name not in fresh]:
            print(f"From an earlier run: {', '.join(earlier)}.\n")
        if run.plot:
            draw(results, run.plot)


def _run_entries(run: Run) -> dict[str, Result]:
    score = partial(fashion.accuracy, data=fashion.load("t10k"))
    results: dict[str, Result] = {}
    for name in alternate(run.chosen(NAMES), run.rounds or 1):
        result = results.get(name) or Result(replace(RECIPES[name], cap=run.seconds or RECIPES[name].cap))
        note(f"starting {name} on the slow link")
        with run.attempt(name, "the slow link"):
            points = race(name, len(result.rounds), result.recipe.cap, score)
            result.rounds.append(points)
            results[name] = result
            note("  " + ", ".join(f"{point.accuracy:.3f} at {point.seconds:.1f} s" for point in points[-6:]))
            if run.results:
                result.save(run.results, name)
    return results


def _print(results: Mapping[str, Result]) -> None:
    print_table(
        f"To {TARGET} test accuracy over the slow link",
        ["Entry", "Settings", "Seconds", "Megabytes", "Worker 0's steps", "Its share of examples", "Outcome"],
        [_row(name, result) for name, result in results.items()],
    )
    # One entry of ours is compared with every peer. A peer that hit its cap would have needed more still.
    reached = [name for name, result in results.items() if not result.recipe.is_peer and not result.misses]
    if not reached:
        return
    best = min(reached, key=lambda name: _median(results[name], "seconds"))
    rows = []
    for peer in _PEERS:
        rivals = {name: result for name, result in results.items() if name.startswith(peer) and result.ends}
        if rivals:
            name = min(rivals, key=lambda name: (bool(results[name].misses), _median(results[name], "seconds")))
            times = [_median(rivals[name], figure) / _median(results[best], figure) for figure in ("seconds", "bytes")]
            rows.append([f"`{name}`", *("over " * bool(rivals[name].misses) + f"{each:.2f}" for each in times)])
    print_table("", [f"Our best, `{best}`, against", "Times as fast", "Times fewer bytes"], rows)


def _median(result: Result, figure: str) -> float:
    return statistics.median(result.figures(figure))


def _row(name: str, result: Result) -> list[str]:
    recipe, over = result.recipe, "over " * bool(result.misses and result.ends)
    outcome = "reached"
    if result.misses:
        highest = max((point.accuracy for points in result.rounds for point in points), default=None)
        outcome = f"**hit the cap** of {recipe.cap:g} s in {result.misses} of {len(result.rounds)}"
        outcome += ", before any snapshot" if highest is None else f", at best {highest:.3f}"
    return [
        name,
        f"`{recipe.method}`, batch {recipe.batch}, rate {recipe.rate:g}",
        over + spread(result.figures("seconds"), ".1f"),
        over + spread([count / 1e6 for count in result.figures("bytes")], ",.1f"),
        spread(result.figures("steps"), ",.0f"),
        spread([point.examples[0] / sum(point.examples) for point in result.ends], ".0%"),
        outcome,
    ]
