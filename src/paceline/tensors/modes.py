"""Runs a model in a way that leaves no trace of training."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def own_generator(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """The block's draws leave PyTorch's generators as they were. They follow `seed`, if there is one."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        if seed is not None:
            seed_torch(device, seed)
        yield


def seed_torch(device: torch.device, seed: int) -> None:
    """Seeds the CPU's generator and this device's. `torch.manual_seed` would visit every device."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for the block. Each module then gets its own mode back, since some stay in eval during training."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:  # Parents come first, so their children are set after them.
            if module.training != training:
                module.train(training)


@contextmanager
def keeping_buffers(module: nn.Module) -> Iterator[None]:
    """Restores the buffers after the block, for a pass that must not count in the running statistics."""
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    try:
        yield
    finally:
        for name, buffer in module.named_buffers():
            if name in before and buffer.shape == before[name].shape:
                buffer.data.copy_(before[name])
