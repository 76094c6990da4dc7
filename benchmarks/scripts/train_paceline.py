"""A Paceline worker, written as a user would write it."""

import sys
from pathlib import Path

import torch.nn.functional as F

import paceline
from benchmarks.scripts.torch_parts import build, tensors
from benchmarks.timeline import Recorder
from benchmarks.workloads import WORKERS, WORKLOADS, Workload


def train(workload: Workload, folder: Path, strategy: str, directory: str | None = None) -> None:
    model, optimizer = build(workload, paceline.EmbeddingBag)
    data = tensors(workload)
    batch_size = workload.batch * (1 if strategy == "async" else WORKERS)
    with paceline.Session(model, optimizer, F.cross_entropy, directory=directory) as session:
        recorder = Recorder(folder, session.cluster.index)
        for inputs, labels in session.batches(data, batch_size, epochs=None):
            if session.step(inputs, labels).applied:
                recorder.step(session.global_step * batch_size)


if __name__ == "__main__":
    name, folder, *rest = sys.argv[1:]
    train(WORKLOADS[name], Path(folder), *rest)
