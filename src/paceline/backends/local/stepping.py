"""Takes a worker's local steps. A subclass exchanges them with the center."""

import math
import warnings

import torch
from torch import Tensor

from paceline.backends.base import Backend, Context
from paceline.backends.local.rule import CenterRule, Period
from paceline.backends.local.state import CenterState
from paceline.errors import PacelineWarning
from paceline.tensors import rules


class LocalSteppingBackend(Backend):
    """`LocalTransaction` calls `step_locally` for each step. To the coordinator a whole period is one update."""

    state: CenterState

    def __init__(self, context: Context, rule: CenterRule, state: CenterState) -> None:
        super().__init__(context, state)
        self._rule = rule
        self._center = state.shared
        self.must_drain = False
        """The next round that this worker offers is to leave nothing that the center lacks."""
        self._ever_stepped: set[int] = set()
        self._warned = False

    @torch.no_grad()
    def measure(self, numbers: tuple[int, ...]) -> float:
        """The norm of the replica's gradients for these optimizers."""
        self.replica.rates()
        return math.sqrt(rules.squared_norm(self.replica.gradients(numbers).values()))

    def step_locally(self, numbers: tuple[int, ...], scale: float) -> None:
        """After `measure`: applies those gradients, times `scale`, to this replica alone."""
        gradients, steps = self.replica.gradients(numbers), self.state.steps
        for index, gradient in gradients.items():
            gradient = gradient if scale == 1 else gradient.mul_(scale)
            period = steps.periods.setdefault(index, Period(self.context.cluster.num_workers))
            if self._rule.sums_gradients:
                period.gradient_sum = _added(period.gradient_sum, gradient)
            gradients[index] = self._rule.local_gradient(gradient, *self._local_and_center(index))
        steps.counts.update({number: steps.counts.get(number, 0) + 1 for number in numbers})
        self._write_locally()
        self.replica.apply(numbers, gradients, 1.0)
        self.replica.buffers.remember()
        self._after_local_step(set(gradients))

    def _after_local_step(self, stepped: set[int]) -> None:
        """These parameters had a gradient."""

    def _note_period(self) -> None:
        """Before a period is offered."""
        self._ever_stepped |= self.state.steps.periods.keys() | self.state.steps.written.keys()
        if not self._warned:
            self._warn_of_edits()

    def _write_locally(self) -> None:
        inventory, writes, written = self.replica.inventory, self.replica.writes, self.state.steps.written
        indices = [inventory.names[name] for name in writes.pending if name in inventory.names]
        before = [inventory.parameters[index].clone() for index in indices]
        self.replica.apply_writes(writes.pending)
        writes.settle()
        for index, old in zip(indices, before, strict=True):
            written[index] = _added(written.get(index), inventory.parameters[index] - old)

    def _local_and_center(self, index: int) -> tuple[Tensor, Tensor]:
        return self.replica.inventory.parameters[index], self._center.inventory.parameters[index]

    def _warn_of_edits(self) -> None:
        inventory = self.replica.inventory
        trained = set(self.replica.scope(range(len(self.replica.optimizers))))
        for index in range(len(inventory.parameters)):
            local, center = self._local_and_center(index)
            never_moved = index not in self._ever_stepped and not (index in trained and local.requires_grad)
            if never_moved and not torch.equal(local, center):
                self._warned = True
                warnings.warn(
                    f"The script changes {inventory.entries[index].name}, which has no gradient, so the change "
                    "never reaches the center. Keep such a copy outside the model, and pass it in `state`.",
                    PacelineWarning,
                    stacklevel=2,
                )
                return


def _added(total: Tensor | None, gradient: Tensor) -> Tensor:
    if total is None:
        return gradient.clone()
    return gradient + total if total.is_sparse else total.add_(gradient)
