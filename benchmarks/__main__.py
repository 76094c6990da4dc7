"""The command line: `python -m benchmarks [SUITE]`."""

import argparse
import math
import os
import platform
import sys
import time
from collections.abc import Callable, Collection
from importlib import metadata
from pathlib import Path

from benchmarks import (
    encryption,
    faults,
    frameworks,
    gpu,
    guards,
    hybrid,
    join,
    keras_fit,
    memory,
    overhead,
    overlap,
    pause,
    predict,
    recommender,
    recovery,
    sandbox,
    scale,
    speed,
    start,
    straggler,
    tables,
)
from benchmarks.link import language
from benchmarks.link import suite as link
from benchmarks.rounds import Run, note
from benchmarks.workloads import WORKLOADS

SUITES = {
    "speed": speed,
    "straggler": straggler,
    "overlap": overlap,
    "pause": pause,
    "join": join,
    "overhead": overhead,
    "guards": guards,
    "memory": memory,
    "faults": faults,
    "predict": predict,
    "encryption": encryption,
    "link": link,
    "language": language,
    "keras": keras_fit,
    "frameworks": frameworks,
    "tables": tables,
    "recommender": recommender,
    "hybrid": hybrid,
    "recovery": recovery,
    "scale": scale,
    "start": start,
    "gpu": gpu,
}
_PACKAGES = {"paceline", "torch", "tensorflow_cpu", "torchft", "keras", "jax", "tf_keras"}


def _names(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.lower().replace(",", " ").split()))
        if unknown := [name for name in names or [text] if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is unknown. Use any of {', '.join(known)}.")
        return names

    return parse


def _parse() -> tuple[list[str], Run]:
    entries = dict.fromkeys(name for suite in SUITES.values() for name in suite.NAMES)
    parser = argparse.ArgumentParser("python -m benchmarks", description="Measure Paceline and its peers.")
    parser.add_argument("suite", nargs="?", type=str.lower, choices=SUITES, help="default: all but gpu")
    parser.add_argument("--workloads", type=_names(WORKLOADS), help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--only", type=_names(entries), help=f"any of {', '.join(entries)}")
    parser.add_argument(
        "--backends", type=_names(keras_fit.BACKENDS), help=f"keras: any of {', '.join(keras_fit.BACKENDS)}"
    )
    parser.add_argument(
        "--rounds",
        type=int,
        help="default: 3; 6 for frameworks; 4 for gpu; 2 for predict, keras, join, recovery; "
        "1 for memory, faults, link, language",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        help="the window; default: 4, 1 for memory, 45 for faults, 2 for encryption and gpu; for link, the cap",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="link: draw the results, as .png or .svg")
    parser.add_argument(
        "--results", type=Path, metavar="FOLDER", help="link, language: keep results here, and show earlier ones"
    )
    parser.add_argument(
        "--width", type=int, choices=(64, 128, 256, 512, 1024), help="recovery: the Transformer's; default: 1024"
    )
    args = parser.parse_args()
    for option in ("rounds", "seconds"):
        if (value := getattr(args, option)) is not None and not 0 < value < math.inf:
            parser.error(f"--{option} is {value}. Use a number above 0.")
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg"):
        parser.error(f"--plot is {args.plot}. Use a name that ends in .png or .svg.")
    if args.backends:
        if args.suite != "keras" or args.only:
            parser.error("--backends chooses the entries of the keras suite. Name that suite, and leave out --only.")
        args.only = keras_fit.names_for(args.backends)
    run = Run(args.workloads, args.only, args.rounds, args.seconds, args.plot, args.results, args.width)
    if args.suite is None:
        if on_gpu := [name for name in args.only or [] if name in gpu.NAMES]:
            parser.error(f"{on_gpu[0]} is an entry of the gpu suite, which runs alone. Name that suite.")
        return [name for name, suite in SUITES.items() if suite is not gpu and run.chosen(suite.NAMES)], run
    known = SUITES[args.suite].NAMES
    if strangers := [name for name in args.only or [] if name not in known]:
        parser.error(f"{args.suite} has no entry {strangers[0]!r}. Use any of {', '.join(known)}.")
    return [args.suite], run


def main() -> None:
    suites, run = _parse()
    with sandbox.plain_environment():
        # That suite listens only on loopback, and a GPU's container seldom allows namespaces.
        if suites != ["gpu"]:
            sandbox.enter()
        _measure(suites, run)


def _measure(suites: list[str], run: Run) -> None:
    versions = sorted({f"{d.name} {d.version}" for d in metadata.distributions() if d.name in _PACKAGES})
    print(
        f"{len(os.sched_getaffinity(0))} cores ({platform.machine()}), load {os.getloadavg()[0]:.1f} "
        f"at the start; Python {platform.python_version()}, {', '.join(versions)}.\n"
        "Figures are medians, with the lowest and highest in brackets.\n",
        flush=True,
    )
    for suite in suites:
        began = time.monotonic()
        SUITES[suite].measure(run)
        note(f"{suite} took {time.monotonic() - began:.0f} s")
    if run.failures:
        sys.exit(f"Failed, as shown above: {', '.join(run.failures)}.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
