"""A small classifier, and its losses as plain PyTorch finds them."""

import torch
import torch.nn.functional as F
from torch import nn

BATCH, EPOCHS, RATE, STEPS = 16, 6, 0.2, 36
_INPUTS = torch.randn(96, 4, generator=torch.Generator().manual_seed(1))
DATA = (_INPUTS, _INPUTS[:, :3].argmax(1))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def plain():
    """Each step's loss and accuracy, and the final loss over all the data."""
    net, losses, accuracies = network(), [], []
    optimizer = torch.optim.SGD(net.parameters(), RATE)
    for x, y in EPOCHS * list(zip(*(column.split(BATCH) for column in DATA), strict=True)):
        optimizer.zero_grad()
        (loss := F.cross_entropy(outputs := net(x), y)).backward()
        optimizer.step()
        losses.append(loss.item())
        accuracies.append((outputs.argmax(1) == y).float().mean().item())
    return losses, accuracies, F.cross_entropy(net(DATA[0]), DATA[1]).item()
