"""Which entries run, in what order, and what happens when one of them fails."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.entries import ENTRIES
from benchmarks.job import Job, JobError


@dataclass
class Run:
    """What the command line asked for, and what has failed so far. `None` leaves a suite its default."""

    workloads: list[str] | None
    only: list[str] | None
    rounds: int | None
    seconds: float | None
    plot: Path | None = None
    results: Path | None = None
    width: int | None = None
    failures: list[str] = field(default_factory=list)

    def chosen(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self.only is None or name in self.only]

    @contextmanager
    def attempt(self, name: str, workload: str) -> Iterator[None]:
        """One entry's failure costs its own figures, and the run goes on."""
        try:
            yield
        except JobError as error:
            self.failures.append(f"{name} on {workload}")
            note(f"{name} on {workload} failed: {error}")


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def alternate(names: Sequence[str], rounds: int) -> Iterator[str]:
    """Forwards, then backwards, so that a drift in the machine's speed favours nobody."""
    for number in range(rounds):
        yield from reversed(names) if number % 2 else names


def rates_in_turns(
    run: Run, names: Sequence[str], workload: str, rounds: int, seconds: float
) -> defaultdict[str, list[float]]:
    """Each entry's examples a second, once for every round; nothing for an entry that failed.

    Starting takes longer than measuring, so each job starts once and is paused between its turns.
    """
    rates: dict[str, list[float]] = {}
    jobs: dict[str, Job] = {}
    with ExitStack() as stack:
        for name in alternate(names, rounds):
            if name not in jobs:
                note(f"starting {name} on {workload}")
                jobs[name] = stack.enter_context(Job(ENTRIES[name], workload))
                rates[name] = []
            if name in rates:
                earlier = rates.pop(name)
                with run.attempt(name, workload), jobs[name].turn():
                    if not earlier:
                        jobs[name].warm_up()  # The first steps also allocate, and plan buckets or graphs.
                    rates[name] = [*earlier, jobs[name].rate(seconds)]
                if name not in rates:
                    jobs[name].close()
    return defaultdict(list, rates)
