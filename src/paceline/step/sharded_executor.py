"""Runs the passes of a model that is cut across workers, through its backend's runner."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from paceline.backends.sharded import ShardedBackend
from paceline.data import batch
from paceline.errors import UsageError
from paceline.hybrid.calls import CallSpec, MicroBatch
from paceline.hybrid.logits import LogitsAreSplit
from paceline.protocol.exceptions import Unavailable
from paceline.step.executor import Executor
from paceline.step.gradient import Gradient

if TYPE_CHECKING:
    from paceline.hybrid.runner import Runner


class ShardedExecutor(Executor):
    """The gradients' scale is common to the workers, so the runner sets it and the backend takes it out."""

    def __init__(self, runner: "Runner", *arguments: Any) -> None:
        super().__init__(*arguments)
        self._runner = runner
        self._gathers = False

    def clear(self) -> None:
        assert isinstance(self.backend, ShardedBackend)
        self.backend.fixed_model.check_parameters()
        super().clear()

    def train(self, gradient: Gradient, inputs: Any, targets: Any, size: int) -> Any:
        micros = [MicroBatch(*micro) for micro in self._micro_batches_of(inputs, targets, size)]
        try:
            results = self._runner.train(micros, self._call(gradient, len(micros)))
        except Unavailable:
            gradient.is_last_call = True  # It is offered at once, and turned away.
            return None
        inventory = self.replica.inventory
        for parameter, entry in zip(inventory.parameters, inventory.entries, strict=False):
            if parameter.grad is not None:  # The model or the loss has made it.
                self.check_bare(entry.name)
        for micro, (loss, weight, outputs) in zip(micros, results, strict=True):
            _count(gradient, loss, weight)
            try:
                self._score(gradient, outputs, micro.targets)
            except LogitsAreSplit:  # The metrics miss this one step.
                self._gathers = True
                self.meter.reset()
        self._check_loss(results[0][2], micros[0].targets, micros[0].size)
        return batch.join([outputs for _, _, outputs in results])

    def backward(self, gradient: Gradient, loss: Tensor, weight: float, terms: int = 1, is_last: bool = True) -> None:
        try:
            self._runner.backward(loss, weight, self._call(gradient, 1))
        except Unavailable:
            gradient.is_last_call = True
        _count(gradient, loss.item(), weight)

    def check_bare(self, name: str) -> None:
        raise UsageError(
            f"{name} has a gradient from a bare `backward()`, which cannot count in a model that Hybrid has cut. Add "
            "the losses, and pass their sum to `update`. To drop the gradient, call optimizer.zero_grad() first."
        )

    def end_slice(self, gradient: Gradient | None) -> None:
        if not self._runner.has_stages:  # There the runner does it, for the slices of a whole pipeline.
            super().end_slice(gradient)
            self._runner.end_slice()

    def _rescale(self, gradient: Gradient) -> None:
        """Scales nothing."""

    def _call(self, gradient: Gradient, batches: int) -> CallSpec:
        return CallSpec(
            batches, self._gathers, gradient.examples, gradient.calls == 1, gradient.loss_scale, gradient.begins_slice,
            gradient.is_last_call,
        )  # fmt: skip


def _count(gradient: Gradient, loss: float, weight: float) -> None:
    if weight:
        gradient.count(torch.tensor(loss, dtype=torch.float64), weight)
