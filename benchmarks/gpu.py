"""GPT-2 in bf16 on one GPU: Paceline against plain PyTorch, and against DDP with two NCCL ranks that share the GPU.

Without a GPU it runs a tiny model on the CPU, which shows only that the suite works.
"""

import os
import struct
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks.entries import paceline_run, script
from benchmarks.job import Job
from benchmarks.launch import Launch
from benchmarks.report import print_table, ratios, spread
from benchmarks.rounds import Run, alternate, note
from benchmarks.workloads import GPU_WORKLOADS, WORKERS

ORDER = struct.Struct("I")
"""On a worker's pipe: how many steps to take."""

_WARM_STEPS = 4
_START_SECONDS = 75.0
_TURN_SECONDS = 45.0
# With WARN, NCCL says its version when it starts, which shows that a job has used it.
_NCCL = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "WARN"}


def _torch(workload: str, folder: Path, *, workers: int) -> Launch:
    programs = [script("gpu_torch", workload, folder, rank, workers) for rank in range(workers)]
    return Launch([[sys.executable, *program] for program in programs], workers)


def _paceline(workload: str, folder: Path, *, workers: int) -> Launch:
    run = [*paceline_run(workers), "--strategy", "allreduce", "--max-restarts", "0"]
    return Launch([[*run, *script("gpu_paceline", workload, folder)]], workers)


def _lone_session(workload: str, folder: Path, *, workers: int) -> Launch:
    return Launch([[sys.executable, *script("gpu_paceline", workload, folder)]], workers)


# By the number of workers, with the peer first. One group at a time, since all would not fit the GPU's memory.
_GROUPS = {
    1: {"gpu-plain": _torch, "gpu-session": _lone_session, "gpu-one-worker": _paceline},
    WORKERS: {"gpu-ddp": _torch, "gpu-allreduce": _paceline},
}
NAMES = [name for group in _GROUPS.values() for name in group]


@dataclass
class _Figures:
    step_seconds: list[float] = field(default_factory=list)
    peaks: list[int] = field(default_factory=list)
    """Bytes of tensors on the GPU, of the larger worker."""
    used_nccl: bool = False


class _Turns(Job):
    """Between turns, a worker notes the time and waits for a number of steps on its pipe."""

    def __init__(self, name: str, workers: int, workload: str) -> None:
        note(f"starting {name} on {workload}")
        super().__init__(partial(_GROUPS[workers][name], workers=workers), workload, _NCCL)
        self._workers = workers
        self._started = time.monotonic()
        self._finished = 0
        self._step_seconds = 0.0

    def warm_up(self) -> None:
        self._ready(self._started + _START_SECONDS - time.monotonic())
        self._take(_WARM_STEPS)
        self._take(2)

    def measure(self, seconds: float, figures: _Figures) -> None:
        self._take(max(2, round(seconds / self._step_seconds)), seconds)
        figures.step_seconds.append(self._step_seconds)
        figures.peaks += sorted(int(path.read_text()) for path in self.folder.glob("*.peak"))[-1:]
        figures.used_nccl = b"NCCL version" in (self.folder / "log").read_bytes()

    def _take(self, steps: int, expected_seconds: float = 0) -> None:
        start = time.monotonic()
        for index in range(self._workers):
            # For reading too, so that a dead worker shows in the wait below, with its log.
            pipe = os.open(self.folder / f"{index}.turns", os.O_RDWR)
            os.write(pipe, ORDER.pack(steps))
            os.close(pipe)
        self._finished += 1
        self._step_seconds = (self._ready(_TURN_SECONDS + expected_seconds) - start) / steps

    def _ready(self, patience: float) -> float:
        def is_ready() -> bool:
            return all(len(timeline.times) > self._finished for timeline in self.timelines()[: self._workers])

        self.wait_for("every worker was ready for a turn", is_ready, patience=patience)
        return max(timeline.times[-1] for timeline in self.timelines()[: self._workers])


def measure(run: Run) -> None:
    import torch  # Only here, so that the other suites' harness stays small.

    has_gpu = torch.cuda.is_available()
    workload = "gpt-2" if has_gpu else "gpt-tiny"
    device = f"one {torch.cuda.get_device_name(0)}" if has_gpu else "the CPU, for want of a GPU"
    for workers, group in _GROUPS.items():
        if names := run.chosen(list(group)):
            _report(workload, device, workers, names, _in_turns(run, names, workers, workload))


def _in_turns(run: Run, names: list[str], workers: int, workload: str) -> defaultdict[str, _Figures]:
    """Nothing for an entry that failed."""
    figures: defaultdict[str, _Figures] = defaultdict(_Figures)
    with ExitStack() as stack:
        jobs = {name: stack.enter_context(_Turns(name, workers, workload)) for name in names}
        for name in filter(jobs.__contains__, alternate(names, run.rounds or 4)):
            with run.attempt(name, workload):
                if name not in figures:
                    jobs[name].warm_up()
                jobs[name].measure(run.seconds or 2, figures[name])
                continue
            jobs.pop(name).close()
            figures.pop(name, None)
    return figures


def _report(workload: str, device: str, workers: int, names: list[str], figures: defaultdict[str, _Figures]) -> None:
    size = GPU_WORKLOADS[workload]
    peer = next(iter(_GROUPS[workers]))

    def row(name: str) -> list[str]:
        seconds = figures[name].step_seconds
        return [
            f"`{name}`",
            spread([workers * size.batch * size.length / each for each in seconds], ",.0f"),
            spread([1000 * each for each in seconds], ",.1f"),
            spread(ratios(figures[peer].step_seconds, seconds), ".2f") if name != peer else "",
            spread([peak / 2**20 for peak in figures[name].peaks], ",.0f"),
            "yes" if figures[name].used_nccl else "no",
        ]

    print_table(
        f"`{workload}` in bf16 on {device}, with {workers} worker{'s' * (workers > 1)}",
        ["Entry", "Tokens a second", "A step, ms", f"Speed to `{peer}`", "A worker's GPU memory, MiB", "Used NCCL"],
        [row(name) for name in names],
    )
