"""A training script with one example that raises. Its arguments: FOLDER, where it raises, and options."""

import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

import paceline

SIZE, BATCH, EPOCHS = 48, 8, 2
POISON, STEP = 29, 3
"""In the second half of its batch, and none of those that `batches` reads to know the data."""
X = torch.randn(SIZE, 4, generator=torch.Generator().manual_seed(0))
Y = X.sum(1, keepdim=True).tanh()


class Unreadable(Exception):
    pass


def refuse(ids):
    if POISON in list(ids):
        raise Unreadable("no good")


class Data:
    def __init__(self, where=""):
        self.where = where

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        refuse([index] * (self.where in ("dataset", "process")))
        return X[index], Y[index], index

    def collate(self, examples):
        refuse(index for *_, index in examples if self.where == "collate")
        return default_collate(examples)

    def ready(self):
        for ids in torch.arange(SIZE).split(BATCH):
            refuse(ids)
            yield X[ids], Y[ids], ids

    def read(self, file):
        for index in range(24 * file, 24 * file + 24):
            refuse([index])
            yield self[index]

    def arguments(self):
        if self.where == "files":
            return paceline.Shards([0, 1], self.read), BATCH
        loader = DataLoader(self, BATCH, collate_fn=self.collate, num_workers=int(self.where == "process"))
        return (self.ready if self.where == "ready" else loader,)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def plain_weights(steps=EPOCHS * SIZE // BATCH):
    model, optimizer = build()
    for ids in (torch.arange(SIZE).split(BATCH) * EPOCHS)[:steps]:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(X[ids]), Y[ids]).backward()
        optimizer.step()
    return model.state_dict()


def loop(session, where, folder=None):
    for x, y, ids in session.batches(*Data(where).arguments(), epochs=EPOCHS):
        loss = nn.functional.mse_loss(session.model(x), y)
        if where == "body":
            refuse(ids)
        if where == "bug" and session.global_step == STEP:
            raise Unreadable("a bug")
        if where == "once" and POISON in ids and not (folder / "failed").exists():
            (folder / "failed").touch()
            refuse(ids)
        session.update(loss)
        if where == "after":
            refuse(ids)


def main(folder, where, *options):
    model, optimizer = build()
    strategy = None
    if "hybrid" in options:
        strategy = paceline.Hybrid(shard=True, shard_size=2)
    with (folder / "lives").open("a") as lives:
        print(os.getpid(), file=lives)
    session = paceline.Session(model, optimizer, directory=folder / "run", strategy=strategy)
    if "unclosed" in options:
        loop(session, where, folder)
        return
    with session:
        loop(session, where, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
