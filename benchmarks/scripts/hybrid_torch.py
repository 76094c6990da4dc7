"""A worker that trains the Transformer under one layout, written by hand in PyTorch."""

import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from benchmarks.hybrid import BATCH, LAYERS, LENGTH, MICRO_BATCHES, WORDS
from benchmarks.scripts.hybrid_parts import Transformer, Turns, adam, next_word_loss
from benchmarks.workloads import WORKERS

Step = Callable[[Tensor, Tensor], float]


def replicated(model: Transformer, rank: int) -> Step:
    replica = DistributedDataParallel(_initialized(model), gradient_as_bucket_view=True)
    return stepper(replica, adam(model.parameters()), lambda batch: batch.chunk(WORKERS)[rank])


def stages(model: Transformer, rank: int) -> Step:
    halves = [model.words, *model.blocks[: LAYERS // 2]], [*model.blocks[LAYERS // 2 :], model.norm, model.head]
    half = _initialized(nn.Sequential(*halves[rank]))
    shape = BATCH // MICRO_BATCHES, LENGTH
    between = torch.empty(*shape, model.words.embedding_dim, requires_grad=True)
    ends = torch.zeros(shape, dtype=torch.int64), between, torch.empty(*shape, WORDS, requires_grad=True)
    stage = PipelineStage(half, rank, WORKERS, torch.device("cpu"), input_args=ends[rank], output_args=ends[rank + 1])
    schedule, optimizer = Schedule1F1B(stage, MICRO_BATCHES, next_word_loss), adam(half.parameters())

    def step(tokens: Tensor, targets: Tensor) -> float:
        losses: list[Tensor] = []
        optimizer.zero_grad()
        if stage.is_first:
            schedule.step(tokens)
        else:
            schedule.step(target=targets, losses=losses, return_outputs=False)
        optimizer.step()
        return sum(loss.item() for loss in losses) / MICRO_BATCHES

    return step


def split(model: Transformer, rank: int) -> Step:
    """As Megatron does: both workers take the whole batch, and each has half of the heads."""
    mesh = init_device_mesh("cpu", (WORKERS,))
    for block in model.blocks:
        plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
        parallelize_module(block, mesh, plan | {name: RowwiseParallel() for name in ("out", "down")})
    parameters = list(_initialized(model).parameters())
    # A fused optimizer cannot mix the two kinds in one group.
    groups = [{"params": [p for p in parameters if isinstance(p, DTensor) == is_cut]} for is_cut in (True, False)]
    for whole in groups[1]["params"]:
        dist.broadcast(whole.detach(), 0)
    return stepper(model, adam(groups), lambda batch: batch)


def shard(model: Transformer, rank: int) -> Step:
    optimizer = shard_over(model, init_device_mesh("cpu", (WORKERS,)))
    return stepper(model, optimizer, lambda batch: batch.chunk(WORKERS)[rank])


def shard_over(model: Transformer, mesh: DeviceMesh) -> torch.optim.Optimizer:
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return adam(_initialized(model).parameters())


def _initialized(model: nn.Module) -> nn.Module:
    for module in model.to_empty(device="cpu").modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    return model


def stepper(model: nn.Module, optimizer: torch.optim.Optimizer, own: Callable[[Tensor], Tensor]) -> Step:
    def step(tokens: Tensor, targets: Tensor) -> float:
        optimizer.zero_grad()
        loss = next_word_loss(model(own(tokens)), own(targets))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


LAYOUTS = {"replicated": replicated, "stages": stages, "split": split, "shard": shard}


def train(layout: str, width: int, folder: Path, rank: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    turns = Turns(folder, rank)
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), WORKERS), rank=rank, world_size=WORKERS)
    with torch.device("meta"):
        model = Transformer(width)
    turns.train(LAYOUTS[layout](model, rank))


if __name__ == "__main__":
    layout, width, folder, rank = sys.argv[1:]
    train(layout, int(width), Path(folder), int(rank))
