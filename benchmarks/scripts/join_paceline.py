"""A Paceline worker that notes when it opens its session, and when each of its steps begins and ends."""

import json
import os
import sys
import time
from pathlib import Path

import torch.nn.functional as F

import paceline
from benchmarks.scripts.torch_parts import build, tensors
from benchmarks.workloads import WORKLOADS, Workload


def train(workload: Workload, folder: Path) -> None:
    model, optimizer = build(workload)
    data, index = tensors(workload), paceline.Cluster.detect().index
    with (folder / f"{index}.steps").open("a", buffering=1) as notes:
        print(json.dumps({"pid": os.getpid(), "opens": time.monotonic()}), file=notes)
        with paceline.Session(model, optimizer, F.cross_entropy) as session:
            for inputs, labels in session.batches(data, workload.batch * 3, epochs=None):
                began = time.monotonic()
                applied = session.step(inputs, labels).applied
                print(json.dumps({"began": began, "ended": time.monotonic(), "applied": applied}), file=notes)


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    train(WORKLOADS[name], Path(folder))
