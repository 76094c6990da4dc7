"""Runs the forward and backward passes of a PyTorch model. Other executors override how."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from paceline.backends.base import Backend
from paceline.data import batch
from paceline.data.layout import Cutter, find_obstacle
from paceline.data.slicing import bounds, filled_parts
from paceline.errors import UsageError
from paceline.step import batch_norm, graphs, losses
from paceline.step.gradient import Gradient
from paceline.step.metrics import Meter
from paceline.step.summing import exchanges_behind
from paceline.step.time_axis import TimeAxis
from paceline.tensors.buffers import BufferMean
from paceline.tensors.rules import NEGLIGIBLE

_UNWATCHED = nullcontext()


class Executor:
    """Leaves in `grad` the mean over whatever it is given for one update, and that mean's weight in a Gradient."""

    def __init__(
        self, model: nn.Module, backend: Backend, loss: losses.LossFunction | None, meter: Meter, micro_batches: int
    ) -> None:
        self.model = model
        self.backend = backend
        self.replica = backend.replica
        self.meter = meter
        self._loss = loss
        self.micro_batches = micro_batches
        self._cutter = Cutter("it runs in one pass, in spite of `micro_batches`, and needs more memory")
        self.time_axis = TimeAxis(model)
        self._steps = 0
        self.checks_loss = True
        """Until it has warned, or the script has shown that its loss is not of one slice alone."""

    def clear(self) -> None:
        """Before an update's first pass. A generator's backward pass leaves gradients in the discriminator."""
        self.replica.clear_gradients()

    def train(self, gradient: Gradient, inputs: Any, targets: Any, size: int) -> Any:
        """Forward and backward, in micro-batches. Gives the outputs."""
        parts, outputs = self._micro_batches_of(inputs, targets, size), list[Any]()
        for some, their_targets, rows in parts:
            self.replica.expect(some)
            with self.time_axis.after_cutting(some) if len(parts) > 1 and self.time_axis.is_due else _UNWATCHED:
                output = losses.call_model(self.model, some)
            loss, weight = losses.weighted_loss(self._loss, output, some, their_targets, rows)
            self.backward(gradient, loss, weight, len(parts), is_last=len(outputs) == len(parts) - 1)
            outputs.append(output.detach() if type(output) is Tensor else batch.detach(output))
            self._score(gradient, outputs[-1], their_targets)
            if len(outputs) == 1:
                self._check_loss(outputs[0], their_targets, rows)
        return batch.join(outputs)

    def backward(self, gradient: Gradient, loss: Tensor, weight: float, terms: int = 1, is_last: bool = True) -> None:
        """Adds one of this call's `terms`. One of weight 0 has no mean, and adds nothing to the loss."""
        is_for_all = len(gradient.optimizers) == len(self.replica.optimizers)
        parameters = None if is_for_all else self.replica.trained_by(gradient.optimizers)
        if not weight:
            # Through SyncBatchNorm or `gather`, other workers' losses depend on these examples all the same.
            sums, zeros = exchanges_behind(loss)
            if sums:
                gradient.unit = gradient.unit or max(gradient.examples, 1)
                gradient.is_in_backward = True
                torch.autograd.backward(sums, zeros, inputs=parameters)
                gradient.is_in_backward = False
            return
        factor = gradient.count(loss.detach(), weight, terms)
        is_last &= gradient.is_last_call
        for parameter, bare in gradient.bare:  # A mean over the same examples, so each term brings its share.
            _add_to_grad(parameter, bare * factor)
        with self.backend.overlap(gradient.term(gradient.rescaling)) if is_last else nullcontext():
            loss = loss if factor == 1 else loss * factor
            gradient.is_in_backward = True
            if parameters is None:
                loss.backward()
            else:
                graphs.backward_for(loss, parameters, self.replica.inventory.parameters)
            gradient.is_in_backward = False

    def put_aside(self, gradient: Gradient) -> None:
        """Between two calls that accumulate: takes `grad` out of the parameters."""
        gradient.kept = [(p, grad) for p in self.replica.inventory.parameters if (grad := p.grad) is not None]
        for parameter, _ in gradient.kept:
            parameter.grad = None

    def take_back(self, gradient: Gradient) -> None:
        """Undoes `put_aside`."""
        for parameter, kept in gradient.kept:
            parameter.grad = kept if parameter.grad is None else kept.add_(parameter.grad)
        gradient.kept = []

    def check_bare(self, name: str) -> None:
        """Raises if a gradient of the script's own `loss.backward()`, as `name` has, cannot count."""
        has_tables = bool(self.replica.inventory.tables)
        if has_tables or batch_norm.is_synchronized(self.model):
            raise UsageError(
                f"{name} has a gradient from a bare `backward()`, which cannot count in a model with "
                f"{'a table' if has_tables else 'SyncBatchNorm'}. Add the losses, and pass their sum to `update`. "
                "To drop the gradient, call optimizer.zero_grad() first."
            )

    def end_slice(self, gradient: Gradient | None) -> None:
        """Notes what one of several slices has done to the buffers, and undoes it."""
        if gradient:
            mean = gradient.buffers = gradient.buffers or BufferMean()
            if weight := gradient.weight - gradient.weight_of_slices:
                values = self.replica.buffers.values()
                self.replica.buffers.compare_slices(mean.values, values)
                mean.add(values, weight)
            gradient.weight_of_slices = gradient.weight
        self.replica.buffers.restore()

    def finish(self, gradient: Gradient) -> None:
        """After an update's last pass: leaves the true mean in `grad`, and the slices' mean in the buffers."""
        if gradient.buffers and gradient.buffers.values:
            self.replica.buffers.set(gradient.buffers.values)
        self._rescale(gradient)

    def _rescale(self, gradient: Gradient) -> None:
        if not gradient.weight:
            grads = (parameter.grad for parameter in self.replica.inventory.parameters)
            if not gradient.unit or not any(grad is not None and grad.any() for grad in grads):
                return
            gradient.weight = NEGLIGIBLE
        if gradient.rescaling != 1:
            self.replica.scale_gradients(gradient.rescaling)

    def _micro_batches_of(self, inputs: Any, targets: Any, size: int) -> list[tuple[Any, Any, int]]:
        parts = filled_parts(size, self.micro_batches)
        if parts == 1 or not self._cutter.may_cut((inputs, targets), size):
            return [(inputs, targets, size)]
        spans = [bounds(size, part, parts) for part in range(parts)]
        cuts = [self._cutter.cut((inputs, targets), start, stop, size) for start, stop in spans]
        return [(cut[0], cut[1], stop - start) for cut, (start, stop) in zip(cuts, spans, strict=True)]

    def _score(self, gradient: Gradient, outputs: Any, targets: Any) -> None:
        if self.meter.metrics:
            self.meter.update(outputs, targets)
            gradient.scored = True

    def _check_loss(self, outputs: Any, targets: Any, size: int) -> None:
        """On early steps, and a few later ones: at first all examples have much the same loss."""
        self._steps += 1
        is_due = self._steps <= 4 or (self._steps <= 1024 and self._steps.bit_count() == 1)
        if is_due and self._loss and size >= 3 and self.checks_loss and not find_obstacle((outputs, targets), size):
            device = self.backend.context.device
            self.checks_loss = not losses.warn_unless_additive(self._loss, outputs, targets, size, device)


def _add_to_grad(parameter: Tensor, term: Tensor) -> None:
    held = parameter.grad
    parameter.grad = term if held is None else term + held if held.is_sparse else held.add_(term)
