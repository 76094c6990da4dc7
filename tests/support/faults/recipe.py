"""One training recipe with every kind of state, and its result in plain one-process PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from paceline.data.order import order

EXAMPLES, BATCH = 120, 12
STEPS = EXAMPLES // BATCH


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3))
        # Each applied update lowers the entries of its examples by 1, under any strategy.
        self.uses = nn.Parameter(torch.zeros(EXAMPLES))

    def forward(self, x):
        return self.layers(x)


class Recipe:
    def __init__(self):
        torch.manual_seed(0)
        self.train = (torch.randn(EXAMPLES, 5).double(), torch.randint(3, (EXAMPLES,)), torch.arange(EXAMPLES))
        self.valid = (torch.randn(50, 5).double(), torch.randint(3, (50,)))
        self.net = Net().double()
        self.adam = torch.optim.Adam(self.net.layers.parameters(), 0.05)
        self.optimizers = [self.adam, torch.optim.SGD([self.net.uses], BATCH)]
        self.decay = torch.optim.lr_scheduler.ExponentialLR(self.adam, 0.98)
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(self.adam, factor=0.5, patience=0)
        self.ema = AveragedModel(self.net, multi_avg_fn=get_ema_multi_avg_fn(0.9))

    def loss(self, x, y, ids):
        return F.cross_entropy(self.net(x), y) + self.net.uses[ids].mean()

    def outcome(self):
        return {
            "weights": self.net.state_dict(),
            "moments": [self.adam.state[p]["exp_avg"] for p in self.net.layers.parameters()],
            "ema": self.ema.state_dict(),
            "rate": self.adam.param_groups[0]["lr"],
            "best": self.plateau.best,
            "epochs scored": self.plateau.last_epoch,
        }


def plain(epochs):
    recipe = Recipe()
    for epoch in range(epochs):
        for ids in order(0, epoch, EXAMPLES).split(BATCH):
            recipe.net.zero_grad()
            recipe.loss(*(column[ids] for column in recipe.train)).backward()
            for optimizer in recipe.optimizers:
                optimizer.step()
            recipe.decay.step()
            recipe.ema.update_parameters(recipe.net)
        recipe.plateau.step(F.cross_entropy(recipe.ema(recipe.valid[0]), recipe.valid[1]).item())
    return recipe.outcome()
