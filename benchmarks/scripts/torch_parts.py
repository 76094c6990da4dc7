"""A workload in PyTorch: the model, the optimizer and the data that every PyTorch entry uses."""

import os
import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.scripts.gpt import LanguageModel, next_word_loss
from benchmarks.workloads import ADAGRAD_RATE, ADAMW_RATE, LEARNING_RATE, MOMENTUM, Gpt, Workload

Loss = Callable[[Tensor, Tensor], Tensor]
_SPARSE_BAG = partial(nn.EmbeddingBag, sparse=True)


def build(workload: Workload, bag: Callable[..., nn.Module] = _SPARSE_BAG) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if isinstance(workload, Gpt):
        model = LanguageModel(workload)
        return model, torch.optim.AdamW(model.parameters(), ADAMW_RATE, fused=True)
    after = nn.Sequential(nn.ReLU(), nn.Dropout(workload.dropout)) if workload.dropout else nn.ReLU()
    layers = [module for shape in workload.layers for module in (nn.Linear(*shape), deepcopy(after))]
    if workload.rows:
        model = nn.Sequential(bag(workload.rows, workload.widths[0], mode="sum"), *layers[:-1])
        return model, torch.optim.Adagrad(model.parameters(), ADAGRAD_RATE)
    model = nn.Sequential(*layers[:-1])
    return model, torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM, fused=True)


def loss_of(workload: Workload) -> Loss:
    return next_word_loss if isinstance(workload, Gpt) else F.cross_entropy


def slow_down(model: nn.Module, index: int) -> None:
    """With SLOWDOWN, worker 1 spins in each layer, so that its passes take that many times as long."""
    extra, began = (float(os.environ.get("SLOWDOWN", 1)) - 1) * (index == 1), 0.0

    def start(*_: object) -> None:
        nonlocal began
        began = time.perf_counter()

    def spin(*_: object) -> None:
        until = time.perf_counter() + extra * (time.perf_counter() - began)
        while time.perf_counter() < until:  # A sleep would overshoot, and leave the core cold.
            os.sched_yield()
        start()

    if extra:
        model.register_forward_pre_hook(start)
        for layer in (layer for layer in model.modules() if isinstance(layer, nn.Linear)):
            layer.weight.register_hook(spin)


def tensors(workload: Workload) -> tuple[Tensor, Tensor]:
    inputs, labels = workload.data()
    return torch.from_numpy(inputs), torch.from_numpy(labels)


def shuffled(data: tuple[Tensor, Tensor], batch: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches for ever, by a shuffled index: cheaper than a DataLoader."""
    inputs, labels = data
    generator = torch.Generator().manual_seed(seed)
    while True:
        for rows in torch.randperm(len(labels), generator=generator).split(batch):
            yield inputs.index_select(0, rows), labels.index_select(0, rows)


def update(model: nn.Module, optimizer: torch.optim.Optimizer, clip_norm: float | None) -> None:
    if clip_norm:
        nn.utils.clip_grad_norm_(model.parameters(), clip_norm, foreach=True)
    optimizer.step()


def plain_step(
    workload: Workload, model: nn.Module, optimizer: torch.optim.Optimizer, inputs: Tensor, labels: Tensor
) -> None:
    optimizer.zero_grad()
    loss_of(workload)(model(inputs), labels).backward()
    update(model, optimizer, workload.clip_norm)
