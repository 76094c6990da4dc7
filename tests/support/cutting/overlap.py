"""Records the order in which sharded blocks compute, and in which their transfers start and are waited for."""

import torch
import torch.nn.functional as F
from torch import nn

import paceline
from paceline.hybrid.sharded_weights import ShardedWeights

BLOCKS = 4


class Noted(torch.autograd.Function):
    """A product with a weight, which both passes need."""

    @staticmethod
    def forward(context, x, weight, note):
        context.save_for_backward(x, weight)
        context.note = note
        note("forward")
        return x @ weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        context.note("backward")
        return gradient @ weight.t(), x.t() @ gradient, None


class Block(nn.Module):
    def __init__(self, note):
        super().__init__()
        self.weight, self.note = nn.Parameter(torch.randn(6, 6) / 3), note

    def forward(self, x):
        return Noted.apply(x, self.weight, self.note)


def under_way(worker, steps=2):
    """For each step and each computation in it: its direction, its block, and this worker's unfinished transfers."""
    events, unfinished = [], {}
    start = ShardedWeights.start

    def noting_start(self, fetched, added, gradients):
        transfer = start(self, fetched, added, gradients)
        if transfer:
            own = worker.index
            unfinished[transfer] = {("weights", i) for i in fetched[own]} | {("gradients", i) for i in added[own]}
            finish = transfer.finish
            transfer.finish = lambda: (finish(), unfinished.pop(transfer))
        return transfer

    def noting(number):
        return lambda direction: events[-1].append((direction, number, set().union(*unfinished.values())))

    model = nn.Sequential(*(Block(noting(number)) for number in range(BLOCKS)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ShardedWeights.start = noting_start
    try:
        with paceline.Session(model, optimizer, F.mse_loss, strategy=paceline.Hybrid(shard=True)) as session:
            for _ in range(steps):
                events.append([])
                session.step(torch.randn(4, 6) + worker.index, torch.randn(4, 6))
                events[-1].append(("end", None, set().union(*unfinished.values())))
    finally:
        ShardedWeights.start = start
    return events


class Clamping(nn.Module):
    """Between two blocks it changes the weight of the second, which has been asked for by then."""

    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x, y):
        x = self.first(x)
        self.head.weight.data.clamp_(-0.1, 0.1)
        return F.mse_loss(self.head(x), y)
