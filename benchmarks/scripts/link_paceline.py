"""A Paceline task over the slow link, written as a user would write it."""

import sys
from functools import partial
from pathlib import Path

import torch.nn.functional as F

import paceline
from benchmarks.link.recipes import RECIPES, Recipe
from benchmarks.link.snapshots import Photographer
from benchmarks.scripts.link_parts import build, flat_weights, training_data
from benchmarks.workloads import WORKERS


def train(recipe: Recipe, folder: Path, counter: Path, seed: int) -> None:
    model, optimizer = build(recipe, seed)
    data = training_data()
    batch_size = recipe.batch * (WORKERS if recipe.kind in ("allreduce", "sync") else 1)
    with paceline.Session(model, optimizer, F.cross_entropy, seed=seed) as session:
        photographer = Photographer(folder, counter, session.cluster.index, partial(flat_weights, model))
        for images, labels in session.batches(data, batch_size, epochs=None):
            before = session.global_step
            step = session.step(images, labels)
            photographer.step(len(labels), has_exchanged=step.global_step > before)


if __name__ == "__main__":
    name, folder, counter, seed = sys.argv[1:]
    train(RECIPES[name], Path(folder), Path(counter), int(seed))
