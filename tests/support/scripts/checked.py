"""A script for `paceline check`, with the mistake that its first argument names, or none."""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel

import paceline

mistake, directory = sys.argv[1:]
torch.manual_seed(0)
np.random.seed(0)
words = torch.randint(20, (160, 6))
labels = words.roll(1, 1).masked_fill(torch.arange(6) >= torch.randint(1, 7, (160, 1)), -100)
if mistake == "data":
    words = words.roll(paceline.Cluster.detect().index, 0)
layers = [nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 20)]
model = nn.Sequential(nn.Embedding(20, 16), *layers)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
average, progress, seen = AveragedModel(model), paceline.State(updates=0), 0
generator = np.random.default_rng()
state = {"progress": progress} | ({} if mistake == "average" else {"average": average})

with paceline.Session(model, optimizer, directory=directory, state=state) as session:
    for _ in session.epochs(3):
        for inputs, targets in session.batches((words, labels), 24):
            logits, tokens = model(inputs).transpose(1, 2), (targets != -100).sum()
            if mistake in ("generator", "numpy"):
                logits = logits + torch.tensor(
                    (generator if mistake == "generator" else np.random).normal(size=logits.shape)
                )
            if mistake == "counter":
                logits = logits * min(0.2 + seen / 20, 1)
            loss = F.cross_entropy(logits, targets, reduction="sum" if mistake == "sum" else "mean")
            step = session.update(loss, None if mistake in ("sum", "tokens") else tokens)
            if step.applied or mistake == "unguarded":
                average.update_parameters(model)
                progress.updates += 1
                seen += 1
torch.save(model.state_dict(), f"{directory}/final.pt")
