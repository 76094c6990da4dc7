"""Sums over the workers of a step, through which gradients pass."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from paceline.step.graphs import nodes_behind


class Summing(NamedTuple):
    """What such a sum needs of the session."""

    all_reduce: Callable[[str, Tensor], Tensor]
    """Adds a vector to those that other workers give for the same key."""
    unit: Callable[[], float]
    """The weight that this worker's backward pass is a mean over."""


def note_exchange(context: Any, output: Tensor) -> None:
    """Marks an autograd function whose backward pass waits for the other workers."""
    context.exchanged = (output.shape, output.dtype, output.device)


def exchanges_behind(loss: Tensor) -> tuple[list[GradientEdge], list[Tensor]]:
    """The marked functions in a loss's graph, and zeros for them: a backward pass for the others' losses alone."""
    marked = [(node, node.exchanged) for node in nodes_behind(loss) if hasattr(node, "exchanged")]
    zeros = [torch.zeros(shape, dtype=dtype, device=device) for _, (shape, dtype, device) in marked]
    return [GradientEdge(node, 0) for node, _ in marked], zeros


class SumOverWorkers(torch.autograd.Function):
    """Every worker's loss depends on the sum, so its gradient is their weighted sum.

    That sum is this function again, so derivatives of any order pass through it.
    """

    @staticmethod
    def forward(context: Any, values: Tensor, summing: Summing, key: str) -> Tensor:
        context.summing, context.key = summing, key
        note_exchange(context, values)
        return summing.all_reduce(key, values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        unit = context.summing.unit()
        return SumOverWorkers.apply(gradient * unit, context.summing, f"{context.key} backward") / unit, None, None
