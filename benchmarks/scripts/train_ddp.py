"""A DistributedDataParallel worker under torchrun, which can resume from its last checkpoint."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.scripts.torch_parts import build, plain_step, shuffled, slow_down, tensors
from benchmarks.timeline import Recorder
from benchmarks.workloads import WORKERS, WORKLOADS, Workload


def connect(rank: int) -> None:
    # torchrun's store outlives a restart, and still holds the addresses of the dead workers.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    attempt = dist.PrefixStore(f"attempt-{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
    dist.init_process_group("gloo", store=attempt, rank=rank, world_size=int(os.environ["WORLD_SIZE"]))


def train(workload: Workload, folder: Path, save_every: int) -> None:
    rank = int(os.environ["RANK"])
    recorder = Recorder(folder, rank)
    connect(rank)

    model, optimizer = build(workload)
    checkpoint, step = folder / "checkpoint.pt", 0
    if checkpoint.exists():
        weights, state, step = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    slow_down(model, rank)
    bucket = int(os.environ.get("BUCKET_MIB", 0)) or None
    replica = DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=bucket)

    for batch in shuffled(tensors(workload), workload.batch, rank):
        plain_step(workload, replica, optimizer, *batch)
        step += 1
        if save_every and step % save_every == 0 and rank == 0:
            torch.save((model.state_dict(), optimizer.state_dict(), step), folder / "draft.pt")
            (folder / "draft.pt").replace(checkpoint)
        recorder.step(step * workload.batch * WORKERS)


if __name__ == "__main__":
    name, folder, save_every = sys.argv[1:]
    train(WORKLOADS[name], Path(folder), int(save_every))
