"""Runs a backward pass for some of the parameters, whatever kind of checkpointing is in its graph."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction


def nodes_behind(loss: Tensor) -> Iterator[Any]:
    """Each node of a loss's graph, once."""
    pending: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                pending.append(child)


def backward_for(loss: Tensor, wanted: Sequence[Tensor], everything: Sequence[Tensor]) -> None:
    """Leaves the other parameters' gradients alone, and their part of the graph usable for a later update."""
    if not any(map(_runs_own_backward, nodes_behind(loss))):
        torch.autograd.backward(loss, inputs=wanted)
        return
    chosen = set(map(id, wanted))
    others = [(parameter, parameter.grad) for parameter in everything if id(parameter) not in chosen]
    for parameter, _ in others:
        parameter.grad = None
    torch.autograd.backward(loss, retain_graph=True)
    for parameter, grad in others:
        parameter.grad = grad


def _runs_own_backward(node: Any) -> bool:
    """A reentrant checkpoint or a reversible layer keeps code to run again, whose parameters are not in the graph."""
    if not isinstance(node, BackwardCFunction):
        return False
    kept = [item for value in vars(node).values() for item in (value if type(value) in (list, tuple) else [value])]
    return any(callable(item) and not isinstance(item, type) for item in kept)
