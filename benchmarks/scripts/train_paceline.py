"""A Paceline worker, written as a user would write it."""

import os
import sys
from pathlib import Path

import torch

import paceline
from benchmarks.scripts.torch_parts import build, loss_of, slow_down, tensors
from benchmarks.timeline import Recorder
from benchmarks.workloads import ADAGRAD_RATE, WORKERS, WORKLOADS, Workload
from paceline.collective.buckets import BucketSum


def _open_bag(rows: int, width: int, mode: str) -> paceline.EmbeddingBag:
    """It holds a quarter of the ids that occur, so every step admits and evicts."""
    return paceline.EmbeddingBag(None, width, mode=mode, admit_after=2, max_rows=rows // 4)


def train(workload: Workload, folder: Path, strategy: str, directory: str | None = None) -> None:
    model, dense = build(workload, _open_bag if os.environ.get("TABLE") == "open" else paceline.EmbeddingBag)
    optimizer = [dense]
    if os.environ.get("TABLE") == "rowwise":
        table, *rest = model.parameters()
        optimizer = [paceline.optim.RowwiseAdagrad([table], ADAGRAD_RATE), torch.optim.Adagrad(rest, ADAGRAD_RATE)]
    if os.environ.get("OVERLAP") == "0":  # Users have no reason to turn it off, and so no option.
        BucketSum.can_overlap = False
    data = tensors(workload)
    batch_size = workload.batch * (1 if strategy == "async" else WORKERS)
    with paceline.Session(
        model, optimizer, loss_of(workload), clip_norm=workload.clip_norm, directory=directory
    ) as session:
        recorder = Recorder(folder, session.cluster.index)
        slow_down(model, session.cluster.index)
        for inputs, labels in session.batches(data, batch_size, epochs=None):
            if session.step(inputs, labels).applied:
                recorder.step(session.global_step * batch_size)


if __name__ == "__main__":
    name, folder, *rest = sys.argv[1:]
    train(WORKLOADS[name], Path(folder), *rest)
