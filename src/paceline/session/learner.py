"""Computes this worker's gradient: the mean over whatever it is given for one update, and that mean's weight."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from paceline.data import batch
from paceline.data.slicing import bounds, filled_parts
from paceline.session import batch_norm, losses
from paceline.session.scores import Meter
from paceline.tensors.replica import Replica
from paceline.tensors.rules import NEGLIGIBLE


@dataclass
class Gradient:
    """What has gone into the parameters' `grad` since the last update."""

    optimizers: tuple[int, ...]
    loss_scale: float
    unit: float = 0.0
    """The weight that `grad` is a mean over so far: a guess at the final one, so that it cannot overflow."""
    weight: float = 0.0
    examples: int = 0
    calls: int = 0
    is_last_call: bool = False
    losses: list[tuple[Tensor, float]] = field(default_factory=list)
    scored: bool = False
    tally: list[float] = field(default_factory=list)

    def mean_loss(self) -> float:
        return sum(
            (loss.item() * (part / self.weight) for loss, part in self.losses), 0.0 if self.weight else torch.nan
        )


class Learner:
    def __init__(
        self,
        model: nn.Module,
        replica: Replica,
        loss: losses.LossFunction | None,
        meter: Meter,
        micro_batches: int,
        device: torch.device,
    ) -> None:
        self._model, self._replica, self._loss, self.meter = model, replica, loss, meter
        self._micro_batches, self._device = micro_batches, device
        self.gradient: Gradient | None = None
        self.overlapping: Callable[[tuple[int, ...], float], AbstractContextManager[None]] = lambda *_: nullcontext()
        self._steps = 0
        self._warned = False

    def begin(self, optimizers: tuple[int, ...], loss_scale: float) -> Gradient:
        if self.gradient is None:
            self._replica.clear_gradients()  # A generator's backward pass leaves some in the discriminator.
            self.gradient = Gradient(optimizers, loss_scale)
        self.gradient.calls += 1
        return self.gradient

    def backward(self, loss: Tensor, weight: float, parts: int, is_last: bool = True) -> None:
        """Adds one of about `parts` terms. One of weight 0 has no mean, and adds nothing to the loss."""
        gradient = self.gradient
        assert gradient is not None
        if not weight:
            # Through SyncBatchNorm, other workers' losses depend on these examples all the same.
            sums, zeros = batch_norm.sums_behind(loss)
            if sums:
                gradient.unit = gradient.unit or max(gradient.examples, 1)
                torch.autograd.backward(sums, zeros, inputs=self._inputs(gradient))
            return
        gradient.unit = gradient.unit or weight * parts
        gradient.weight += weight
        gradient.losses.append((loss.detach(), weight))
        factor = weight / gradient.unit * gradient.loss_scale
        is_last &= gradient.is_last_call
        with self.overlapping(gradient.optimizers, gradient.unit / gradient.loss_scale) if is_last else nullcontext():
            (loss if factor == 1 else loss * factor).backward(inputs=self._inputs(gradient))

    def add(self, gradients: dict[int, Tensor], loss: float, weight: float, parts: int) -> None:
        """As `backward`, for a framework that has made the gradients of `loss` itself. It keeps the tensors."""
        gradient = self.gradient
        assert gradient is not None
        if not weight:
            return
        gradient.unit = gradient.unit or weight * parts
        gradient.weight += weight
        gradient.losses.append((torch.tensor(loss, dtype=torch.float64), weight))
        factor = weight / gradient.unit * gradient.loss_scale
        for index, term in gradients.items():
            parameter, term = self._replica.inventory.parameters[index], term if factor == 1 else term * factor
            parameter.grad = term if parameter.grad is None else parameter.grad + term

    def learn(self, inputs: Any, targets: Any, size: int, calls: int) -> Any:
        """Forward and backward, in micro-batches; one of `calls` for this update. Gives the outputs."""
        assert self.gradient is not None
        parts, outputs = self._micro_batches_of(inputs, targets, size), list[Any]()
        for some, their_targets, rows in parts:
            self._replica.expect(some)
            output = losses.call_model(self._model, some)
            loss, weight = losses.weighted_loss(self._loss, output, some, their_targets, rows)
            self.backward(loss, weight, len(parts) * calls, is_last=len(outputs) == len(parts) - 1)
            outputs.append(batch.detach(output))
            self._score(outputs[-1], their_targets)
            if len(outputs) == 1:
                self._check_loss(outputs[0], their_targets, rows)
        return batch.join(outputs)

    def finish(self) -> tuple[Gradient, float]:
        """Leaves the true mean in `grad`, and gives the mean loss."""
        gradient, self.gradient = self.gradient, None
        assert gradient is not None
        if not gradient.weight:
            grads = (parameter.grad for parameter in self._replica.inventory.parameters)
            if not gradient.unit or not any(grad is not None and grad.any() for grad in grads):
                return gradient, float("nan")
            gradient.weight = NEGLIGIBLE
        factor = gradient.unit / gradient.weight / gradient.loss_scale
        if factor != 1:
            self._replica.scale_gradients(factor)
        return gradient, gradient.mean_loss()

    def discard(self) -> None:
        if self.gradient is not None:
            self.gradient = None
            self.meter.reset()
            self._replica.buffers.restore()

    def _micro_batches_of(self, inputs: Any, targets: Any, size: int) -> list[tuple[Any, Any, int]]:
        parts = filled_parts(size, self._micro_batches)
        if parts == 1:
            return [(inputs, targets, size)]
        spans = [bounds(size, part, parts) for part in range(parts)]
        cuts = [batch.cut((inputs, targets), start, stop, size) for start, stop in spans]
        return [(cut[0], cut[1], stop - start) for cut, (start, stop) in zip(cuts, spans, strict=True)]

    def _score(self, outputs: Any, targets: Any) -> None:
        if self.gradient and self.meter.metrics:
            self.meter.update(outputs, targets)
            self.gradient.scored = True

    def _inputs(self, gradient: Gradient) -> list[Tensor] | None:
        """The parameters to differentiate for, or None for all."""
        if len(gradient.optimizers) == len(self._replica.optimizers):
            return None
        return self._replica.trained_by(gradient.optimizers)

    def _check_loss(self, outputs: Any, targets: Any, size: int) -> None:
        """On early steps, and a few later ones: at first all examples have much the same loss."""
        self._steps += 1
        is_due = self._steps <= 4 or (self._steps <= 1024 and self._steps.bit_count() == 1)
        if is_due and self._loss and size >= 3 and not self._warned:
            self._warned = losses.warn_unless_additive(self._loss, outputs, targets, size, self._device)
