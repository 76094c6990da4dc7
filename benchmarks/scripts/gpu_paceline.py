"""A Paceline worker in bf16, written as a user would write it."""

import sys
from collections.abc import Iterator
from pathlib import Path

import paceline
from benchmarks.scripts.gpt import next_word_loss
from benchmarks.scripts.gpu_parts import one_device, take_turns
from benchmarks.scripts.torch_parts import build, tensors
from benchmarks.workloads import GPU_WORKLOADS, Gpt


def train(workload: Gpt, folder: Path) -> None:
    cluster = paceline.Cluster.detect()
    device = one_device(cluster.index)
    with device:
        model, optimizer = build(workload)
    with paceline.Session(
        model, optimizer, next_word_loss, clip_norm=workload.clip_norm, precision="bf16", device=device
    ) as session:

        def steps() -> Iterator[float]:
            for tokens, targets in session.batches(
                tensors(workload), workload.batch * cluster.num_workers, epochs=None
            ):
                step = session.step(tokens, targets)
                applied, loss = step.applied, step.loss
                del step  # Its outputs would stay on the GPU through the next step, which the peer's do not.
                if applied:
                    yield loss

        take_turns(steps(), device, folder, cluster.index)


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    train(GPU_WORKLOADS[name], Path(folder))
