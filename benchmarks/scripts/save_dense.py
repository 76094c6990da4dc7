"""A Paceline worker that has a checkpoint written whenever it is told, and notes how long that held it up."""

import sys
import time
from pathlib import Path

import torch.nn.functional as F

import paceline
from benchmarks.scripts.save_rows import SaveWhenTold
from benchmarks.scripts.torch_parts import build, tensors
from benchmarks.timeline import Recorder
from benchmarks.workloads import WORKLOADS, Workload


class Stopwatch(paceline.Hook):
    """From the request to the next step. With servers, it adds the wait for one that is still copying."""

    chief_only = True

    def __init__(self, folder: Path) -> None:
        self._folder, self._asked, self._began, self._calm = folder, 0.0, 0.0, 0.0

    def between_steps(self, session: paceline.Session) -> None:
        self._asked = time.monotonic() if session.is_save_due else 0.0

    def before_step(self, session: paceline.Session) -> None:
        self._began = time.monotonic()

    def after_step(self, session: paceline.Session, step: paceline.Step) -> None:
        took = time.monotonic() - self._began
        if self._asked:
            late = max(took - self._calm, 0) if session.cluster.num_servers else 0
            (self._folder / "paused").write_text(str(self._began - self._asked + late))
        self._calm = took


def train(workload: Workload, folder: Path) -> None:
    model, optimizer = build(workload)
    hooks = [paceline.hooks.Checkpoint(every_seconds=3600, keep=1), SaveWhenTold(folder), Stopwatch(folder)]
    with paceline.Session(model, optimizer, F.cross_entropy, directory=folder / "run", hooks=hooks) as session:
        recorder = Recorder(folder, session.cluster.index)
        for inputs, labels in session.batches(tensors(workload), workload.batch * 2, epochs=None):
            if session.step(inputs, labels).applied:
                recorder.step(session.examples)


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    train(WORKLOADS[name], Path(folder))
