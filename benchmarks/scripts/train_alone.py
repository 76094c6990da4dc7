"""A worker that trains and never talks: the limit for every other entry."""

import sys
from pathlib import Path

from benchmarks.scripts.torch_parts import build, plain_step, shuffled, tensors
from benchmarks.timeline import Recorder
from benchmarks.workloads import WORKERS, WORKLOADS, Workload


def train(workload: Workload, folder: Path, index: int) -> None:
    recorder = Recorder(folder, index)
    model, optimizer = build(workload)
    for step, batch in enumerate(shuffled(tensors(workload), workload.batch, index), 1):
        plain_step(workload, model, optimizer, *batch)
        # The harness averages the workers' rates, which makes this their sum.
        recorder.step(step * workload.batch * WORKERS)


if __name__ == "__main__":
    name, folder, index = sys.argv[1:]
    train(WORKLOADS[name], Path(folder), int(index))
