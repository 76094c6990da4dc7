"""The records that a transaction keeps: of the gradient that it accumulates, and of the batch that is for."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from paceline.collective.early_sum import Term
from paceline.data.examples import Examples
from paceline.protocol.ledger import Span
from paceline.protocol.step import Assignment, Reason
from paceline.tensors.buffers import BufferMean
from paceline.tensors.readings import Readings, Readout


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
    buffers: BufferMean | None = None
    """Over the slices so far, if the worker runs several."""
    weight_of_slices: float = 0.0
    begins_slice: bool = False
    """The call in progress is the first on its slice."""
    kept: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Parameters with their `grad` between two calls, out of reach of the script's `zero_grad`."""
    bare: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Parameters with what the script's own `loss.backward()` gave them before the call in progress."""
    is_in_backward: bool = False
    rates: bytes = b""
    """The optimizers', at the first of several slices."""
    size_matters: bool = False
    is_joined: bool = False
    draws: int = 0
    gathered_from: int = 0
    """These four are as in Ready."""
    batch: "AssignedBatch | None" = None
    is_measured: bool = False
    """As in Term."""
    is_repeatable: bool = False
    """Its slices draw the same random numbers on any worker."""
    is_scripts: bool = False
    """It comes from `backward`, so the script steps on it."""
    may_come_again: bool = False
    """If it is lost, the loop yields its batch again."""

    def count(self, loss: Tensor, weight: float, terms: int = 1) -> float:
        """Takes note of one of this call's `terms`, a mean over `weight`. Gives the factor for its gradients."""
        self.unit = self.unit or weight * (terms * self.expected_calls)
        self.weight += weight
        self.losses.append((loss, weight))
        return weight / self.unit * self.loss_scale

    @property
    def rescaling(self) -> float:
        """What makes `grad` a mean over the weight so far."""
        return self.unit / self.weight / self.loss_scale

    def term(self, scale: float = 1.0) -> Term:
        """For the backend."""
        return Term(self.optimizers, self.weight, self.may_come_again, scale, self.is_measured)

    def ask_losses(self, readings: Readings) -> Readout:
        """For `mean_loss`."""
        return readings.add([loss.reshape(()) if loss.ndim else loss for loss, _ in self.losses])

    def mean_loss(self, losses: Readout) -> float:
        """NaN without any weight."""
        terms = (loss * (part / self.weight) for loss, (_, part) in zip(losses.get(), self.losses, strict=True))
        return sum(terms, 0.0 if self.weight else torch.nan)


@dataclass
class Meeting:
    """The most workers, and examples, that a `gather` has had since the last update."""

    workers: int = 0
    examples: int = 0
    is_incomplete: bool = False
    """Some worker's rows could not be read."""


@dataclass
class AssignedBatch:
    """One batch of an assignment, on this worker. A count is what the coordinator hears as `used`."""

    assignment: Assignment
    span: Span
    is_last: bool
    used_before: int
    used_after: int | None
    naming: Callable[[bool], Examples]
    """Behind `examples`."""
    is_shared: bool = False
    """Other workers have the rest of it."""
    slices: int = 1
    """How many this worker runs in turn."""
    is_joined: bool = False
    is_random: bool = False
    updates: int = 0
    """Those that this worker has offered."""
    returned: Reason | None = None
    """Why the batch will come again. Until it does, a further update on it must not count."""
    is_unfinished: bool = False
    """The script has asked for a further update, which could not be made."""
    is_redone: bool = False
    """An error in one pass has cost the gradients of those before it, so the loop yields them all again."""

    def examples(self, whole: bool = False) -> Examples:
        """Those of the slices that this worker carries, or of the `whole` batch. They are worked out only now."""
        return self.naming(whole)


@dataclass
class BatchPart:
    """What the body of a `batches` loop has: a slice, or with `accumulate` one of its parts."""

    batch: AssignedBatch
    size: int
    number: int
    parts: int
    """Of its slice."""
    is_last: bool
    """Of all that this worker has of the batch."""
    calls: int = 0
    """Of `step` or `update`, so far."""
