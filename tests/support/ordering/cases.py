"""A model that counts the uses of each example, and data in orders of its own."""

import random
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils import data as td

from paceline.data.grouped import Grouped

EXAMPLES = 240
X = torch.randn(EXAMPLES, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
ROWS = [{"id": index, "x": X[index]} for index in range(EXAMPLES)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3, dtype=torch.float64))
        self.uses = nn.Parameter(torch.zeros(EXAMPLES, dtype=torch.float64))

    def forward(self, batch):
        ids = batch["id"]
        return ((X[ids] @ self.weight - ids / EXAMPLES) ** 2 - self.uses[ids]).mean()


class Counting(torch.optim.Optimizer):
    """SGD on the weight, and one more use for each example that has a gradient."""

    def __init__(self, model):
        super().__init__([model.weight, model.uses], {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        weight, uses = self.param_groups[0]["params"]
        weight -= 0.05 * weight.grad
        uses -= uses.grad.sign()


def plain(loader, sampler, epochs):
    model = Net()
    optimizer = Counting(model)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
    return model.state_dict()


class Buckets:
    """Batches of varying size, more of them in each epoch. It has no length."""

    def __init__(self, seed=0):
        self.seed, self.epoch = seed, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        own = random.Random(self.epoch and self.seed + self.epoch)
        left = own.sample(range(EXAMPLES), EXAMPLES)
        while left:
            size = own.randint(1, 40 // (self.epoch + 1))
            yield left[:size]
            left = left[size:]


class Shuffling(td.Sampler):
    """Shuffles in place, with a generator that nobody has seeded."""

    def __init__(self):
        self.indices, self.rng = list(range(EXAMPLES)), np.random.default_rng()

    def __iter__(self):
        self.rng.shuffle(self.indices)
        return iter(self.indices)


class Stateful(td.IterableDataset):
    """Keeps its place until a pass ends. `note` hears of each example that it reads."""

    def __init__(self, note=lambda index: None):
        self.at, self.note = 0, note

    def __iter__(self):
        info = td.get_worker_info()
        order = torch.randperm(EXAMPLES).tolist() if info is None else range(info.id, EXAMPLES, info.num_workers)
        while self.at < len(order):
            self.at += 1
            self.note(order[self.at - 1])
            yield {"id": order[self.at - 1], "noise": random.random() if info is None else 0.0}
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def hugging_face(shards, note=lambda index: None):
    from datasets import Dataset

    def noted(row):
        note(row["id"])
        return row

    return Dataset.from_dict({"id": range(EXAMPLES)}).to_iterable_dataset(shards).map(noted)


def write_tars(folder):
    from webdataset import TarWriter

    for number in range(3):
        with TarWriter(str(Path(folder) / f"part-{number}.tar")) as tar:
            for index in range(number, EXAMPLES, 3):
                tar.write({"__key__": f"{index:04}", "cls": index})


def _with_id(sample):
    return {"id": sample["cls"]}


def web_dataset(folder, resampled=False):
    from webdataset import WebDataset

    urls = f"{folder}/part-{{0..2}}.tar"
    return WebDataset(urls, shardshuffle=0 if resampled else 3, resampled=resampled).shuffle(20).decode().map(_with_id)


def loader(name, folder, index, note):
    return {
        "buckets": lambda: td.DataLoader(ROWS, batch_sampler=Buckets()),
        "grouped": lambda: td.DataLoader(ROWS, batch_sampler=Grouped(Buckets(), 2), num_workers=1),
        "by rank": lambda: td.DataLoader(ROWS, batch_sampler=Buckets(seed=index)),
        "stateful": lambda: td.DataLoader(Stateful(note), 12),
        "hugging face": lambda: td.DataLoader(hugging_face(3, note), 12),
        "resampled": lambda: td.DataLoader(web_dataset(folder, resampled=True).with_epoch(EXAMPLES), 12),
    }[name]()
