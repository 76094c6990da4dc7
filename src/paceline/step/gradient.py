"""The records that a transaction keeps: of the gradient that it accumulates, and of the batch that is for."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from paceline.data.base import Slice
from paceline.protocol.step import Reason


@dataclass
class Gradient:
    """What has gone into the parameters' `grad` since the last update. Executors add to it."""

    optimizers: tuple[int, ...]
    loss_scale: float
    unit: float = 0.0
    """The weight that `grad` is a mean over so far: an estimate of the final one, so that it cannot overflow."""
    weight: float = 0.0
    examples: int = 0
    calls: int = 0
    """Of `step` or `update`, so far."""
    expected_calls: int = 1
    is_last_call: bool = False
    losses: list[tuple[Tensor, float]] = field(default_factory=list)
    scored: bool = False
    tally: list[float] = field(default_factory=list)
    digest: str = ""
    """Of a worker's first hand-fed batch."""

    def count(self, loss: Tensor, weight: float, terms: int = 1) -> float:
        """Takes note of one of this call's `terms`, a mean over `weight`. Gives the factor for its gradients."""
        self.unit = self.unit or weight * (terms * self.expected_calls)
        self.weight += weight
        self.losses.append((loss, weight))
        return weight / self.unit * self.loss_scale

    def mean_loss(self) -> float:
        """NaN without any weight."""
        terms = (loss.item() * (part / self.weight) for loss, part in self.losses)
        return sum(terms, 0.0 if self.weight else torch.nan)


@dataclass
class AssignedBatch:
    """This worker's slice of one batch of an assignment. A count is what the coordinator hears as `used`."""

    loaded: Slice
    is_last: bool
    used_before: int
    used_after: int | None


@dataclass
class BatchPart:
    """What the body of a `batches` loop has: a slice, or with `accumulate` one of its parts."""

    assignment: int
    size: int
    parts: int
    is_last: bool
    batch: AssignedBatch
    stepped: bool = False
    offered: bool = False
    returned: Reason | None = None
    """Why the batch will come again. Until it does, a further update on it must not count."""
