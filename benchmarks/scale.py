"""Where a job stops scaling: the coordinator under many light workers, and one server under real ones."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import light_tasks
from benchmarks.crowd import STEP_SECONDS, BaseCrowd, Crowd, CrowdWithoutSockets, cpu_seconds_of
from benchmarks.entries import ENTRIES
from benchmarks.job import PATIENCE, Job
from benchmarks.report import print_figures, print_table, spread
from benchmarks.rounds import Run, note
from benchmarks.workloads import WORKLOADS
from paceline.coordinator.remote import status
from paceline.protocol.messages import Mode
from paceline.settings import Settings

_MODES = {
    "many-planned": Mode(servers=False),
    "many-lockstep": Mode(servers=False),
    "many-async": Mode(servers=True, quorum=1),
}
_TRANSPORTS = {"shared memory": "async", "TCP": "async-tcp", "TCP, encrypted": "async-encrypted"}
NAMES = [*_MODES, "ten-thousand", "one-server"]
_SIZES = (10, 100, 300, 1000)
_SERVERS = 4
_LEASE = Settings().lease
_FEWEST_STEPS = 12
"""In a window. Up to a step's requests are in flight at each end of it."""


@dataclass
class Figures:
    """A step is one gradient from each worker: one commit in lockstep, and as many as there are workers otherwise."""

    commits: float
    cpu: float
    """The coordinator's seconds for each step, on all its threads."""
    upkeep: float
    """Its seconds for each second in which no worker speaks: heartbeats, probes and the run's record."""
    net: float
    """`cpu` less the upkeep, of which a step has more where a busy machine draws it out."""
    sent: float
    memory: float
    starting: float
    recovering: float
    joining: float
    closing: float


def measure(run: Run) -> None:
    """Runs the chosen measurements, and prints their tables."""
    rounds, seconds = run.rounds or 1, run.seconds or 3
    for name in run.chosen(list(_MODES)):
        figures: dict[int, list[Figures]] = {workers: [] for workers in _SIZES}
        for workers in _SIZES * rounds:
            note(f"starting {name} with {workers} workers")
            with run.attempt(name, f"{workers} workers"), tempfile.TemporaryDirectory() as folder:
                figures[workers].append(
                    drive(_MODES[name], workers, Path(folder), seconds, _LEASE, name == "many-planned")
                )
        _print_coordinator(f"under `{name}`, with a lease of {_LEASE:g} s", figures)
        _print_growth(figures)
    if run.chosen(["ten-thousand"]):
        note("starting ten-thousand")
        with run.attempt("ten-thousand", "10,000 workers"), tempfile.TemporaryDirectory() as folder:
            result = drive(Mode(servers=False), 10_000, Path(folder), seconds, lease=None, takes_plans=True)
            _print_coordinator("under a plan, without sockets", {10_000: [result]})
    if run.chosen(["one-server"]):
        for workload in run.workloads or ["wide"]:
            _measure_server(run, workload, rounds, seconds)


def drive(
    mode: Mode, workers: int, folder: Path, seconds: float, lease: float | None, takes_plans: bool = False
) -> Figures:
    """One job from start to end. A tenth of its workers die on the way, and as many join. No `lease`, no sockets."""
    plan = light_tasks.Plan(workers, _SERVERS * mode.servers, mode, str(folder / "run"), takes_plans=takes_plans)
    commits_a_step = workers // (mode.quorum or workers)
    with Crowd(folder, lease) if lease else CrowdWithoutSockets(folder) as crowd:
        tasks = [crowd.start(light_tasks.worker(plan, index)) for index in range(workers)]
        for index in range(plan.servers):
            crowd.start(light_tasks.server(plan, index))

        def commits() -> int:
            return crowd.planned_steps if takes_plans else plan.step

        def until_all_contribute(count: int) -> float:
            return crowd.run_until("every worker had a gradient applied", lambda: len(plan.contributors) == count)

        def until_commit(count: Callable[[], int], not_before: float = 0.0) -> float:
            crowd.run_until("the window ended", lambda: time.monotonic() >= not_before)
            before = count()
            return crowd.run_until("the next commit", lambda: count() > before)

        def counters() -> tuple[float, ...]:
            return time.monotonic(), commits(), crowd.cpu_seconds(), crowd.received

        starting = until_all_contribute(workers)
        upkeep = _upkeep(crowd, seconds / 2)
        until_commit(commits)
        # For a lease after tasks have come or gone, the coordinator probes those that are silent.
        until_commit(commits, time.monotonic() + (1.0 + (lease or 0) if takes_plans else 0.2))
        before = counters()
        crowd.run_until("enough steps", lambda: commits() >= before[1] + _FEWEST_STEPS * commits_a_step)
        until_commit(commits, before[0] + seconds)
        elapsed, committed, cpu, sent = (b - a for a, b in zip(before, counters(), strict=True))
        steps = committed / commits_a_step
        memory = (crowd.coordinator if isinstance(crowd, Crowd) else psutil.Process()).memory_info().rss

        doomed = tasks[-(workers // 10) :]
        for task in doomed:
            crowd.end(task)
        recovering = until_commit(lambda: plan.step)
        # Under new indices, as with `paceline run --join`.
        for index in range(workers, workers + len(doomed)):
            crowd.start(light_tasks.worker(plan, index))
        joining = until_all_contribute(workers + len(doomed))
        if lease and not mode.is_lockstep:  # It has gone on without the dead, but closes only once they are missed.
            until_commit(commits, time.monotonic() + lease * 0.4)
        plan.stopping = True
        closing = crowd.run_until("every worker had left", lambda: crowd.leave_plan() or crowd.alive == plan.servers)
    costs = cpu / steps, upkeep, (cpu - upkeep * elapsed) / steps, sent / steps, memory
    return Figures(committed / elapsed, *costs, starting, recovering, joining, closing)


def _upkeep(crowd: BaseCrowd, seconds: float) -> float:
    if isinstance(crowd, Crowd):
        status(crowd.address, PATIENCE)  # It is answered after the requests that were in flight.
    began, cpu = time.monotonic(), crowd.cpu_seconds()
    time.sleep(seconds)
    return (crowd.cpu_seconds() - cpu) / (time.monotonic() - began)


def _print_coordinator(title: str, figures: dict[int, list[Figures]]) -> None:
    columns = {
        "Commits a second": ("commits", 1, ",.1f"),
        "CPU a step, ms": ("cpu", 1e3, ".2f"),
        "Share of 100 ms": ("cpu", 1 / STEP_SECONDS, ".1%"),
        "Upkeep, share of a core": ("upkeep", 1, ".1%"),
        "Sent a step, kB": ("sent", 1e-3, ",.1f"),
        "Memory, MiB": ("memory", 2**-20, ".0f"),
        "Start, s": ("starting", 1, ".2f"),
        "A tenth die: next commit, s": ("recovering", 1, ".2f"),
        "A tenth join, s": ("joining", 1, ".2f"),
        "Close, s": ("closing", 1, ".2f"),
    }
    rows = [
        [f"{workers:,}", *(spread([getattr(f, key) * by for f in some], form) for key, by, form in columns.values())]
        for workers, some in figures.items()
    ]
    print_table(f"The coordinator {title}", ["Workers", *columns], rows)


def _print_growth(figures: dict[int, list[Figures]]) -> None:
    pairs = list(zip(figures[100], figures[1000], strict=False))
    # Linear growth gives 10, apart from noise and caches. tests/coordinator/test_scale.py counts exactly.
    print_figures(
        {
            "CPU a step, 1,000 workers over 100": spread([b.cpu / a.cpu for a, b in pairs], ".1f"),
            "The same, less upkeep": spread([b.net / a.net for a, b in pairs], ".1f"),
            "Bytes a step, 1,000 workers over 100": spread([b.sent / a.sent for a, b in pairs], ".1f"),
        }
    )


def _measure_server(run: Run, workload: str, rounds: int, seconds: float) -> None:
    """By the server's CPU time, since here it shares its cores with the workers and is not kept busy."""
    size, batch, rows = WORKLOADS[workload].weight_bytes, WORKLOADS[workload].batch, []
    for transport, entry in _TRANSPORTS.items():
        note(f"starting one-server on {workload} through {transport}")
        rates, per_core = [], []
        with run.attempt(f"one-server through {transport}", workload), Job(ENTRIES[entry], workload) as job:
            job.warm_up()
            [server] = [p for p in psutil.Process().children(recursive=True) if "paceline.server" in p.cmdline()]
            for _ in range(rounds):
                began, cpu = time.monotonic(), cpu_seconds_of(server)
                rates.append(job.rate(seconds) / batch * size / 1e6)
                per_core.append(rates[-1] * (time.monotonic() - began) / (cpu_seconds_of(server) - cpu))
        rows.append([transport, spread(rates, ",.0f"), spread(per_core, ",.0f")])
    header = ["Through", "MB of gradients a second", "MB for each second of the server's CPU"]
    print_table(f"One server under `async` on `{workload}`: taken in, applied and sent back", header, rows)
