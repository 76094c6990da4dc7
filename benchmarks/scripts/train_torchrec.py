"""A TorchRec worker under torchrun: a fused table with row-wise Adagrad, which is sharded over the workers."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from benchmarks.scripts.torch_parts import build, shuffled, tensors
from benchmarks.timeline import Recorder
from benchmarks.workloads import ADAGRAD_RATE, WORKERS, WORKLOADS, Workload


class Bags(nn.Module):
    def __init__(self, rows: int, width: int, mode: str) -> None:
        super().__init__()
        table = EmbeddingBagConfig(name="table", num_embeddings=rows, embedding_dim=width, feature_names=["ids"])
        self.tables = EmbeddingBagCollection([table], device=torch.device("meta"))

    def forward(self, ids: Tensor) -> Tensor:
        lengths = torch.full((len(ids),), ids.shape[1])
        pooled: Tensor = self.tables(KeyedJaggedTensor(["ids"], ids.flatten(), lengths=lengths)).values()
        return pooled


def train(workload: Workload, folder: Path, sharding: str) -> None:
    rank = int(os.environ["RANK"])
    recorder = Recorder(folder, rank)
    dist.init_process_group("gloo")
    model, _ = build(workload, Bags)
    bags, dense = model[0], list(model[1:].parameters())
    apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": ADAGRAD_RATE})
    constraints = {"table": ParameterConstraints(sharding_types=[sharding], compute_kernels=["fused"])}
    planner = EmbeddingShardingPlanner(Topology(WORKERS, "cpu"), workload.batch, constraints=constraints)
    plan = planner.collective_plan(model, [EmbeddingBagCollectionSharder()], dist.group.WORLD)
    sharded = DistributedModelParallel(model, device=torch.device("cpu"), plan=plan)
    optimizer = torch.optim.Adagrad(dense, ADAGRAD_RATE)
    for step, (ids, labels) in enumerate(shuffled(tensors(workload), workload.batch, rank), 1):
        optimizer.zero_grad()
        F.cross_entropy(sharded(ids), labels).backward()
        optimizer.step()
        recorder.step(step * workload.batch * WORKERS)


if __name__ == "__main__":
    name, folder, sharding = sys.argv[1:]
    train(WORKLOADS[name], Path(folder), sharding)
