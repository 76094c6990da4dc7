"""Plain PyTorch that runs a batch's slices in turn, by the formulas in docs/data.md."""

import random
from functools import cache

import numpy as np
import torch
import xxhash
from torch.utils.data import default_collate

from slicing.recipes import RECIPES


def hashed(*words):
    return xxhash.xxh32_intdigest(" ".join(map(str, words)).encode())


def seed_all(seed):
    random.seed(seed)
    np.random.seed(hashed("numpy", seed))
    torch.manual_seed(seed)


def cut(rows, count):
    return rows.tensor_split(min(count, max(len(rows) // 2, 1)))


@cache
def plain(name, slices, epochs=3, parts=1):
    """The state dict. The Session has no `seed`, and the script's PyTorch seed is 0. A slice has `parts` passes."""
    recipe = RECIPES[name]()
    model, length = recipe.model, len(recipe.data)
    for epoch in range(epochs):
        order = torch.randperm(length, generator=torch.Generator().manual_seed(hashed("order", 0, epoch)))
        for start in range(0, length, recipe.batch):
            rows = order[start : start + recipe.batch]
            before, after, weights = [buffer.clone() for buffer in model.buffers()], [], []
            model.zero_grad()
            for number, own in enumerate(cut(rows, slices)):
                seed_all(hashed("slice", 0, 0, epoch, start, start + len(rows), number))
                inputs, targets = default_collate([recipe.data[index] for index in own.tolist()])
                seed_all(hashed("step", 0, 0, epoch, start, number))
                for buffer, value in zip(model.buffers(), before, strict=True):
                    buffer.copy_(value)
                weights.append(0.0)
                for some in cut(torch.arange(len(own)), parts):
                    loss, weight = recipe.loss(model(inputs[some]), targets[some])
                    (loss * weight).backward()
                    weights[-1] += float(weight)
                after.append([buffer.clone() for buffer in model.buffers()])
            for buffer, *values in zip(model.buffers(), *after, strict=True):
                mean = sum(value * weight for value, weight in zip(values, weights, strict=True)) / sum(weights)
                buffer.copy_(mean if buffer.is_floating_point() else values[0])
            for parameter in model.parameters():
                parameter.grad /= sum(weights)
            recipe.optimizer.step()
    return model.state_dict()
