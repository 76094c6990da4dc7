"""Loops that clip and step by themselves. With no session, each is the plain PyTorch that it must equal."""

from collections import Counter
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn

import paceline


def nothing(point):
    pass


class Plain:
    """Stands in for a session, on whole batches."""

    def batches(self, data, size, epochs=1, shuffle=False):
        return epochs * list(zip(*(column.split(size) for column in data), strict=True))

    def backward(self, loss, weight=None, optimizer=None):
        loss.backward()

    def gather(self, rows):
        return rows

    def reduce(self, value, op="sum"):
        return value


class Recipe:
    """43 examples in batches of 10, so that slices are unequal and some worker has none of the last batch."""

    def __init__(self):
        torch.manual_seed(0)
        self.data = tuple(torch.randn(2, 43, 4).double())
        self.left, self.right = (nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)) for _ in range(2))
        self.model = nn.ModuleDict({"left": self.left, "right": self.right})
        self.model.temperature = nn.Parameter(torch.tensor(0.5))
        self.model.double()
        self.optimizers = [torch.optim.SGD(self.model.parameters(), 0.2, momentum=0.9)]

    def loss(self, session, a, b):
        return F.mse_loss(self.left(a), b)

    def edit(self):
        return nn.utils.clip_grad_norm_(self.model.parameters(), 0.3)

    def train(self, session, scheduler, reach):
        for a, b in session.batches(self.data, 10, epochs=3, shuffle=False):
            reach("body")
            session.backward(self.loss(session, a, b))
            reach("shown")
            self.edit()
            for optimizer in self.optimizers:
                optimizer.step()
            scheduler.step()
            self.model.zero_grad()
            yield


class Clamps(Recipe):
    def edit(self):
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.grad.data.clamp_(-0.02, 0.02)


class TwoOptimizers(Recipe):
    def __init__(self):
        super().__init__()
        first, last = self.left[0].parameters(), self.left[2].parameters()
        self.optimizers = [torch.optim.SGD(first, 0.2), torch.optim.Adam(last, 0.01)]


class Skips(Recipe):
    def train(self, session, scheduler, reach):
        for a, b in session.batches(self.data, 10, epochs=3, shuffle=False):
            self.model.zero_grad()
            session.backward(self.loss(session, a, b))
            if self.edit() < 0.7:
                self.optimizers[0].step()
                scheduler.step()
            yield


class Contrastive(Recipe):
    """As CLIP, with parameters before the gather and one after it."""

    def loss(self, session, a, b):
        left, right = (session.gather(F.normalize(rows)) for rows in (self.left(a), self.right(b)))
        scores = left @ right.T * self.model.temperature.exp()
        return F.cross_entropy(scores, torch.arange(len(scores))) + F.cross_entropy(scores.T, torch.arange(len(left)))


class OwnRows(Recipe):
    """Each worker has the loss of its own rows against all."""

    def loss(self, session, a, b):
        left, right = self.left(a), self.right(b)
        return ((left @ session.gather(right).T).logsumexp(1) - (left * right).sum(1)).mean()


class Statistics(Recipe):
    def loss(self, session, a, b):
        outputs = self.left(a)
        mean = session.reduce(outputs.sum(0)) / session.reduce(len(a))
        spread = session.reduce(outputs.max(), "max") - session.reduce(outputs.min(), "min")
        return F.mse_loss((outputs - mean) / spread, b) + session.reduce(outputs.mean(), "mean").square()


class Unclipped(Recipe):
    def edit(self):
        pass


RECIPES = {
    "clips": Recipe, "clamps": Clamps, "two_optimizers": TwoOptimizers, "skips": Skips, "contrastive": Contrastive,
    "own_rows": OwnRows, "statistics": Statistics, "unclipped": Unclipped,
}  # fmt: skip


def schedule(own):
    return torch.optim.lr_scheduler.ExponentialLR(own.optimizers[0], 0.9)


@cache
def plain(name):
    own = RECIPES[name]()
    list(own.train(Plain(), scheduler := schedule(own), nothing))
    return own.model.state_dict(), scheduler.last_epoch


def train(reach=nothing, name="clips", **options):
    own, reasons = RECIPES[name](), Counter()
    scheduler = schedule(own)
    with paceline.Session(own.model, own.optimizers, scheduler=scheduler, **options) as session:
        for _ in own.train(session, scheduler, reach):
            reasons[session.last_step and session.last_step.reason] += 1
    return own.model.state_dict(), {"step": session.global_step, "reasons": dict(reasons)}
