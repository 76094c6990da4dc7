"""A Paceline worker that turns its guards on and off every few steps, and notes the steps' times in pairs."""

import json
import sys
import time
from itertools import pairwise
from pathlib import Path

import paceline
from benchmarks.scripts.torch_parts import build, loss_of, tensors
from benchmarks.workloads import WORKERS, WORKLOADS, Gpt, Workload

_WARM_UP = 8


def train(workload: Workload, folder: Path, seconds: float) -> None:
    model, optimizer = build(workload)
    ends: list[float] = []
    block = 1 if isinstance(workload, Gpt) else 4  # Long steps would give too few pairs otherwise.
    with paceline.Session(model, optimizer, loss_of(workload), clip_norm=workload.clip_norm) as session:
        checks = session._runtime.checks  # A user sets it for a whole job.
        for inputs, labels in session.batches(tensors(workload), workload.batch * WORKERS, epochs=None):
            session.step(inputs, labels)
            step = session.global_step - _WARM_UP
            checks.is_on = step // block % 4 in (0, 3)  # On, off, off, on: a drift favours neither.
            if step >= 0 and step % block == 0:
                ends.append(time.perf_counter())
                if session.is_chief and len(ends) % 4 == 1 and ends[-1] - ends[0] > seconds:
                    _hand_in(ends, block, folder)


def _hand_in(ends: list[float], block: int, folder: Path) -> None:
    steps = [(after - before) / block for before, after in pairwise(ends)]
    pairs = [steps[at : at + 2][:: -1 if at % 4 else 1] for at in range(0, len(steps), 2)]
    (folder / "draft").write_text(json.dumps(pairs))
    (folder / "draft").replace(folder / "pairs")


if __name__ == "__main__":
    name, folder, seconds = sys.argv[1:]
    train(WORKLOADS[name], Path(folder), float(seconds))
