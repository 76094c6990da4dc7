"""A Paceline worker that saves every so many steps, and notes how long each checkpoint held it up."""

import json
import statistics
import sys
import time
from pathlib import Path

import torch.nn.functional as F

import paceline
from benchmarks.scripts.torch_parts import build, tensors
from benchmarks.workloads import WORKLOADS, Workload

_EVERY_STEPS = 20


class Stopwatch(paceline.Hook):
    chief_only = True

    def __init__(self, notes: Path) -> None:
        self._notes, self._asked, self._began, self._pause = notes, 0.0, 0.0, None
        self._steps: list[float] = []

    def between_steps(self, session: paceline.Session) -> None:
        if session.is_save_due:
            self._asked, self._pause = time.monotonic(), None

    def before_step(self, session: paceline.Session) -> None:
        self._began = time.monotonic()

    def after_step(self, session: paceline.Session, step: paceline.Step) -> None:
        self._steps.append(time.monotonic() - self._began)
        if self._asked and self._pause is None:
            # A server copies while the workers compute, so its pause shows in how long their step takes.
            late = max(self._steps[-1] - statistics.median(self._steps), 0) if session.cluster.num_servers else 0
            self._pause = self._began - self._asked + late

    def after_save(self, session: paceline.Session, path: str) -> None:
        size = sum(file.stat().st_size for file in Path(path).iterdir()) / 2**30
        steps, self._steps = self._steps[2:], []
        with self._notes.open("a") as notes:
            row = [size, self._pause, statistics.median(steps), max(steps), time.monotonic() - self._asked]
            print(json.dumps(row), file=notes)


def train(workload: Workload, folder: Path) -> None:
    model, optimizer = build(workload)
    hooks = [paceline.hooks.Checkpoint(every_steps=_EVERY_STEPS, keep=1), Stopwatch(folder / "notes")]
    with paceline.Session(model, optimizer, F.cross_entropy, directory=folder / "run", hooks=hooks) as session:
        for inputs, labels in session.batches(tensors(workload), workload.batch * 2, epochs=None):
            session.step(inputs, labels)


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    train(WORKLOADS[name], Path(folder))
