"""A worker's side of the guards on a step: it says what bears on its gradient and weights, and names the examples."""

import math
import socket
from collections.abc import Callable

from paceline.backends.base import ModelState
from paceline.protocol.alerts import Alert
from paceline.protocol.comparison import HashWeights, WeightHashes
from paceline.protocol.outliers import RecentNorms, describe_norm, is_outside
from paceline.protocol.spec import Mode
from paceline.protocol.step import Decision, GradientCheck, Limits, Ready
from paceline.step.gradient import AssignedBatch, Gradient
from paceline.step.weight_hasher import WeightHasher
from paceline.tensors.rules import NEGLIGIBLE


class StepChecks:
    """The transaction calls it around each update. `loads` counts how often the worker's state has been replaced."""

    def __init__(self, model: ModelState, mode: Mode, loads: Callable[[], int]) -> None:
        self._context = model.context
        self._is_local = mode.is_local
        self._loads = loads
        self.is_on = model.context.settings.guards == "on"
        self._compares = mode.slices_batches and model.context.cluster.coordinator is not None
        self._hasher = WeightHasher(model.replica, model.replicated)
        self._norms = RecentNorms()
        self._judged: Gradient | None = None
        """Of the update that is being decided."""
        self._writes = model.replica.writes
        self._flipped: list[str] = []
        """Parameters of which one bit changed during a step that is being computed again."""
        self.limits: Limits | None = None

    def begin_step(self) -> None:
        """Before a batch's first pass."""
        if self._compares and self.is_on:
            self._hasher.begin_step(self._context.job.view.step)

    def add_to(self, ready: Ready, gradient: Gradient) -> None:
        """Before the gradient is offered."""
        ready.limits = None if self._is_local else self.limits
        if not self.is_on:
            return
        self._judged = gradient if gradient.weight > NEGLIGIBLE and not self._is_local else None
        if self._judged:
            slices = _slices_of(gradient.batch) if gradient.batch and gradient.is_repeatable else ()
            ready.check = GradientCheck(self._norms.usual_range(ready.optimizers), gradient.loss_scale > 1, slices)
        elif gradient.batch and gradient.is_repeatable:
            ready.check = GradientCheck(None, slices=_slices_of(gradient.batch), has_weight=False)
        if not self._is_local:
            ready.weight_sample = self._hasher.take_sample()
        if (self._flipped or self._writes.flipped) and ready.check and ready.check.slices:
            self._check_flips(ready)

    def on_decision(self, decision: Decision, own_norm: float | None) -> None:
        """Once it has been carried out."""
        gradient, self._judged = self._judged, None
        if gradient and decision.finding:
            self._raise(decision.finding, gradient.batch)
        if decision.reason is None and self.is_on:
            if gradient and own_norm is not None:
                self._norms.add(gradient.optimizers, own_norm)
            self._hasher.end_step(self._moment)

    def on_local_step(self, gradient: Gradient, loss: float, norm: float, reason: str | None) -> None:
        """No other worker has a part in it, so it can only be reported."""
        is_overflow = gradient.loss_scale > 1 and math.isfinite(loss) and not math.isfinite(norm)
        usual, index = self._norms.usual_range(gradient.optimizers), self._context.cluster.index
        if self.is_on and gradient.weight and not is_overflow and (reason == "nonfinite" or is_outside(norm, usual)):
            text = (
                f"In a local step, worker {index} gave a gradient {describe_norm(norm)}. Such a step cannot be "
                "computed again, so the worker or its data may be the cause."
            )
            self._raise(Alert("unchecked", index, self._context.job.view.step, text), gradient.batch)
        if reason is None:
            self._norms.add(gradient.optimizers, norm)

    def hash_weights(self, order: HashWeights) -> WeightHashes:
        """For the worker protocol."""
        has_changed = order.is_detailed and self._hasher.has_changed(self._moment)
        return WeightHashes(order.comparison, self._hasher.whole(order.is_detailed) if self.is_on else {}, has_changed)

    @property
    def _moment(self) -> tuple[int, int]:
        return self._context.job.view.step, self._loads()

    def _check_flips(self, ready: Ready) -> None:
        """A bit that flips during the passes looks like a write by the model, which would reach every worker.

        So the step is turned back once. A real write then comes again.
        """
        cluster, step = self._context.cluster, self._context.job.view.step
        for name in self._flipped:
            if name not in self._writes.pending:
                text = (
                    f"During step {step + 1}, one bit of {name} flipped in worker {cluster.index} on "
                    f"{socket.gethostname()}. It has been restored, and the step computed again."
                )
                self._context.job.alert(Alert("replica", cluster.index, step, text))
        self._flipped = self._writes.drop_flipped()
        ready.is_void = bool(self._flipped)

    def _raise(self, alert: Alert, batch: AssignedBatch | None) -> None:
        if batch:
            alert.text += f" It is of {batch.examples()}."
        self._context.job.alert(alert)


def _slices_of(batch: AssignedBatch) -> tuple[int, ...]:
    given = batch.assignment
    if not batch.is_shared or given.done:
        return ()
    portion = (given.portion.before, given.portion.own, given.portion.total) if given.portion else ()
    return given.parts, given.part, given.carries, int(batch.is_joined), *portion
