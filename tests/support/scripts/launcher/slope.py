"""A regression so slow to converge that every step shows in its weights, and plain PyTorch's answer to it."""

import torch
import torch.nn.functional as F

BATCH = 6


def recipe():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1, dtype=torch.float64)
    data = torch.randn(60, 4, dtype=torch.float64), torch.randn(60, 1, dtype=torch.float64)
    return model, torch.optim.SGD(model.parameters(), 1e-5, momentum=0.9), data


def plain_weights(steps):
    model, optimizer, (inputs, targets) = recipe()
    for step in range(steps):
        rows = slice(start := step * BATCH % len(inputs), start + BATCH)
        optimizer.zero_grad()
        F.mse_loss(model(inputs[rows]), targets[rows]).backward()
        optimizer.step()
    return model.weight.flatten().tolist()
