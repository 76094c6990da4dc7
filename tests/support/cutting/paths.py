"""Models in which the draws or the data of a slice decide which blocks run, how often and in which order."""

import weakref

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import paceline
from cutting.in_turn import prepared


def layers(count):
    """Like layers, so that any two could be mixed up without an error. The inner one has a row for only one worker."""
    return nn.ModuleList(
        nn.Sequential(nn.Linear(6, 5), nn.Dropout(0.2), nn.Tanh(), nn.Linear(5, 1), nn.Linear(1, 6))
        for _ in range(count)
    )


class Wandering(nn.Module):
    """It calls up to five layers, drawn with replacement, and sometimes reads a weight of another."""

    def __init__(self):
        super().__init__()
        self.layers, self.head = layers(5), nn.Linear(6, 6)
        self.layers[1].requires_grad_(False)
        self.layers[2][0].bias.requires_grad_(False)

    def through(self, layer, x):
        return layer(x)

    def loss(self, x, y):
        for number in torch.randint(5, (int(torch.randint(6, ())),)).tolist():
            x = x + self.through(self.layers[number], x)
        if torch.rand(()) < 0.5:
            x = x + self.layers[0][4].bias
        return F.mse_loss(self.head(x), y)


class Drawn(Wandering):
    def forward(self, x, y):
        return self.loss(x, y)


class Noisy(Wandering):
    """It always calls the same layers, and draws inside them and between them."""

    def forward(self, x, y):
        for layer in self.layers:
            x = x + layer(x) * torch.rand_like(x)
        return F.mse_loss(self.head(x), y)


class Checkpointing(Wandering):
    """Around whole layers and inside them, in both of PyTorch's ways."""

    def through(self, layer, x):
        x = x if x.requires_grad else x.clone().requires_grad_()
        around = checkpoint(layer, x, use_reentrant=bool(torch.randint(2, ())))
        return around + checkpoint(layer[3:], checkpoint(layer[0], x, use_reentrant=False), use_reentrant=True)

    def forward(self, x, y):
        return self.loss(x, y)


class Halting(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.body = nn.Linear(6, 1), nn.Linear(6, 6)

    def forward(self, x):
        self.halt = self.gate(x).square().mean()
        return self.body(x).tanh()


class Exiting(nn.Module):
    """It leaves early. Of the layer at which it does, only a term in an attribute counts."""

    def __init__(self):
        super().__init__()
        self.layers, self.heads = (
            nn.ModuleList(make() for _ in range(4)) for make in (Halting, lambda: nn.Linear(6, 6))
        )

    def forward(self, x, y):
        depth = int(y[0, 0].abs() * 100) % 4
        for layer in self.layers[:depth]:
            x = layer(x)
        self.layers[depth](x)
        return F.mse_loss(self.heads[depth](x), y) + self.layers[depth].halt


class Routing(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.branches = nn.Linear(6, 8), nn.ModuleList(nn.Linear(6, 6) for _ in range(8))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(1).max(1)
        out = x
        for number in dict.fromkeys(chosen.tolist()):
            (rows,) = torch.where(chosen == number)
            out = out.index_add(0, rows, self.branches[number](x[rows]) * weights[rows, None])
        return out


class Routed(nn.Module):
    """Each of its blocks calls the branches that get a row, in the order of their first rows."""

    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Routing(), Routing(), Routing()), nn.Linear(6, 6)

    def forward(self, x, y):
        return F.mse_loss(self.head(self.blocks(x)), y)


class Penalized(Wandering):
    """Its loss has the gradient of a loss in it."""

    def forward(self, x, y):
        loss = self.loss(x := x.clone().requires_grad_(), y)
        return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


def most_whole_weights(worker):
    """How many layers' whole weights are in memory at once, in the forward and in the backward pass."""
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(6)))
    storages, counts = [], []

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(weight.t())
            return note(x, weight)

        @staticmethod
        def backward(context, gradient):
            return note(gradient, *context.saved_tensors), torch.ones(6, 6)

    def note(x, weight):
        storages.append(weakref.ref(weight.untyped_storage()))
        counts.append(sum(storage() is not None for storage in storages))
        return x.clone()

    for layer in model:
        layer.forward = lambda x, layer=layer: Noting.apply(x, layer.weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with paceline.Session(model, optimizer, F.mse_loss, strategy=paceline.Hybrid(shard=True)) as session:
        session.step(torch.randn(4, 6) + worker.index, torch.randn(4, 6))
    return counts


def unlike_splits(worker, **plan):
    """Each worker leaves out another layer, or worker 1 the last."""

    class Leaving(Wandering):
        def forward(self, x, y):
            for layer in self.layers[chosen[worker.index % 2]]:
                x = layer(x)
            return F.mse_loss(self.head(x), y)

    errors = []
    for chosen in ([slice(0, 2), slice(2, 4)], [slice(0, 3), slice(0, 2)]):  # noqa: B007
        model, optimizer, data = prepared(Leaving)
        try:
            with paceline.Session(model, optimizer, strategy=paceline.Hybrid(split="layers", **plan)) as session:
                session.step(tuple(part[worker.index :: 4] for part in data))
        except paceline.UsageError as error:
            errors.append(str(error))
    return errors
