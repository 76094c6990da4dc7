"""Plain PyTorch in bf16, alone or under DistributedDataParallel. The host never waits for the device in a step."""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.scripts.gpt import next_word_loss
from benchmarks.scripts.gpu_parts import one_device, take_turns
from benchmarks.scripts.torch_parts import build, shuffled, tensors, update
from benchmarks.workloads import GPU_WORKLOADS, Gpt


def train(workload: Gpt, folder: Path, rank: int, workers: int) -> None:
    device = one_device(rank)
    is_gpu = device.type == "cuda"
    with device:
        model, optimizer = build(workload)
    replica: nn.Module = model
    if workers > 1:
        store = dist.FileStore(str(folder / "store"), workers)
        dist.init_process_group("nccl" if is_gpu else "gloo", store=store, rank=rank, world_size=workers)
        replica = DistributedDataParallel(model, gradient_as_bucket_view=True)

    def steps() -> Iterator[Tensor]:
        for batch in shuffled(tensors(workload), workload.batch, rank):
            tokens, targets = (part.pin_memory().to(device, non_blocking=True) if is_gpu else part for part in batch)
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16):
                loss = next_word_loss(replica(tokens), targets)
            loss.backward()
            update(model, optimizer, workload.clip_norm)
            yield loss.detach()

    take_turns(steps(), device, folder, rank)


if __name__ == "__main__":
    name, folder, rank, workers = sys.argv[1:]
    train(GPU_WORKLOADS[name], Path(folder), int(rank), int(workers))
