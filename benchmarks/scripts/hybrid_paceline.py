"""A Paceline worker that trains the Transformer under one layout."""

import sys
from pathlib import Path

import torch
from torch import Tensor

import paceline
from benchmarks.hybrid import MICRO_BATCHES
from benchmarks.scripts.hybrid_parts import Transformer, Turns, adam, global_batches, next_word_loss
from benchmarks.workloads import WORKERS

STRATEGIES = {
    "replicated": paceline.AllReduce(),
    "stages": paceline.Hybrid(stages=2),
    "split": paceline.Hybrid(split="blocks"),
    "shard": paceline.Hybrid(shard=True),
}


def train(layout: str, width: int, folder: Path) -> None:
    torch.set_num_threads(1)
    index = paceline.Cluster.detect().index
    turns = Turns(folder, index)
    with torch.device("cpu" if layout == "replicated" else "meta"):
        model = Transformer(width)
    with paceline.Session(
        model,
        adam(model.parameters()),
        next_word_loss,
        strategy=STRATEGIES[layout],
        micro_batches=MICRO_BATCHES // WORKERS if layout == "stages" else 1,
    ) as session:

        def step(tokens: Tensor, targets: Tensor) -> float:
            return session.step(tokens.chunk(WORKERS)[index], targets.chunk(WORKERS)[index]).loss

        with torch.no_grad():
            model(next(global_batches())[0][:2])  # Stages get their weights at the first batch, and that is start.
        turns.train(step)


if __name__ == "__main__":
    layout, width, folder = sys.argv[1:]
    train(layout, int(width), Path(folder))
