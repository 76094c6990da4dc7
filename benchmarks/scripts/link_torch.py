"""A worker of PyTorch's own over the slow link: plain DDP, the PowerSGD hook, or post-local SGD."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as post_local
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel

from benchmarks.link.recipes import RECIPES, Recipe
from benchmarks.link.snapshots import Photographer
from benchmarks.scripts.link_parts import build, flat_weights, training_data
from benchmarks.workloads import WORKERS


def shares(data: tuple[Tensor, Tensor], batch: int, rank: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """As DistributedSampler deals them: each example once an epoch, among all workers."""
    images, labels = data
    generator = torch.Generator().manual_seed(seed)
    while True:
        for rows in torch.randperm(len(labels), generator=generator)[rank::WORKERS].split(batch):
            yield images.index_select(0, rows), labels.index_select(0, rows)


def train(recipe: Recipe, folder: Path, counter: Path, seed: int) -> None:
    model, optimizer = build(recipe, seed)
    data = training_data()
    dist.init_process_group("gloo")
    replica = DistributedDataParallel(model, gradient_as_bucket_view=True)
    setting, period = recipe.method.partition("=")[2], 1
    if recipe.kind == "powersgd":
        # Step 2 is the earliest at which it can start with error feedback.
        state = power.PowerSGDState(None, matrix_approximation_rank=int(setting), start_powerSGD_iter=2)
        replica.register_comm_hook(state, power.powerSGD_hook)
    elif recipe.kind == "post-local":
        # No warm-up at DDP's pace, and no group within a host, since each has one worker.
        period = int(setting)
        state = post_local.PostLocalSGDState(None, None, start_localSGD_iter=0, post_local_gradient_allreduce=False)
        replica.register_comm_hook(state, post_local.post_localSGD_hook)
        optimizer = PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(period))

    photographer = Photographer(folder, counter, dist.get_rank(), partial(flat_weights, model))
    for step, (images, labels) in enumerate(shares(data, recipe.batch, dist.get_rank(), seed)):
        optimizer.zero_grad()
        F.cross_entropy(replica(images), labels).backward()
        optimizer.step()
        photographer.step(len(labels), has_exchanged=step % period == 0)


if __name__ == "__main__":
    name, folder, counter, seed = sys.argv[1:]
    train(RECIPES[name], Path(folder), Path(counter), int(seed))
