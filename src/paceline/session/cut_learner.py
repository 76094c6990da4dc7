"""Computes the gradient of a model that is cut across workers. Its scale is common to them, so the engine sets it."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from paceline.data import batch
from paceline.hybrid.logits import LogitsAreSplit
from paceline.hybrid.orders import Micro, Plea, Recipe
from paceline.session import losses
from paceline.session.learner import Gradient, Learner

if TYPE_CHECKING:
    from paceline.hybrid.runner import Runner


class CutLearner(Learner):
    def __init__(self, runner: "Runner", *arguments: Any) -> None:
        super().__init__(*arguments)
        self._runner, self._gathers = runner, False
        to_device = partial(batch.to_device, device=self._device, float_dtype=torch.get_default_dtype())
        forward = partial(losses.call_model, self._model)
        runner.recipe = Recipe(forward, partial(losses.weighted_loss, self._loss), to_device)

    def begin(self, optimizers: tuple[int, ...], loss_scale: float) -> Gradient:
        """Clears nothing: this worker's pieces may hold the gradient of its peers' examples already."""
        self.gradient = self.gradient or Gradient(optimizers, loss_scale)
        self.gradient.calls += 1
        return self.gradient

    def backward(self, loss: Tensor, weight: float, parts: int, is_last: bool = True) -> None:
        self._runner.back(loss, weight, self._plea(1))
        self._count(loss.item(), weight)

    def learn(self, inputs: Any, targets: Any, size: int, calls: int) -> Any:
        micros = [Micro(*micro) for micro in self._micro_batches_of(inputs, targets, size)]
        results = self._runner.train(micros, self._plea(len(micros)))
        for micro, (loss, weight, outputs) in zip(micros, results, strict=True):
            self._count(loss, weight)
            try:
                self._score(outputs, micro.targets)
            except LogitsAreSplit:  # The metrics miss this one step.
                self._gathers = True
                self.meter.reset()
        self._check_loss(results[0][2], micros[0].targets, micros[0].size)
        return batch.join([outputs for _, _, outputs in results])

    def finish(self) -> tuple[Gradient, float]:
        gradient, self.gradient = self.gradient, None
        assert gradient is not None
        return gradient, gradient.mean_loss()

    def _plea(self, batches: int) -> Plea:
        gradient = self.gradient
        assert gradient is not None
        return Plea(batches, self._gathers, gradient.examples, gradient.calls == 1, gradient.loss_scale)

    def _count(self, loss: float, weight: float) -> None:
        assert self.gradient is not None
        if weight:
            self.gradient.weight += weight
            self.gradient.losses.append((torch.tensor(loss, dtype=torch.float64), weight))
