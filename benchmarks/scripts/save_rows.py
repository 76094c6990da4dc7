"""A Paceline worker that touches many rows, then trains on, and has a checkpoint written whenever it is told."""

import shutil
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import paceline
from benchmarks.scripts.torch_parts import build, tensors
from benchmarks.timeline import Recorder
from benchmarks.workloads import WORKERS, WORKLOADS, Workload

_BAG, _BAGS_IN_A_STEP = 256, 1024


class SaveWhenTold(paceline.hooks.Hook):
    """The file `save` asks for a checkpoint, and `saved` answers with its manifest."""

    chief_only = True

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def between_steps(self, session: paceline.Session) -> None:
        if (self._folder / "save").exists():
            (self._folder / "save").unlink()
            (self._folder / "saving").touch()
            session.request_save()

    def after_save(self, session: paceline.Session, path: str) -> None:
        if (self._folder / "saving").exists():
            Path(shutil.copy(Path(path, "manifest.json"), self._folder / "saving")).replace(self._folder / "saved")


def train(workload: Workload, folder: Path, rows: int) -> None:
    model, optimizer = build(workload, paceline.EmbeddingBag)
    hooks = [paceline.hooks.Checkpoint(every_seconds=3600, keep=1), SaveWhenTold(folder)]
    with paceline.Session(model, optimizer, F.cross_entropy, directory=folder / "run", hooks=hooks) as session:
        starts = torch.arange(0, rows, _BAG)
        for first in session.batches(starts, _BAGS_IN_A_STEP):
            session.step(first[:, None] + torch.arange(_BAG), torch.zeros_like(first))
        recorder = Recorder(folder, session.cluster.index)
        for inputs, labels in session.batches(tensors(workload), workload.batch * WORKERS, epochs=None):
            if session.step(inputs, labels).applied:
                recorder.step(session.examples)


if __name__ == "__main__":
    name, folder, rows = sys.argv[1:]
    train(WORKLOADS[name], Path(folder), int(rows))
