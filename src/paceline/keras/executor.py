"""The executor and the meter of a session whose gradients and metrics Keras computes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from paceline.keras.steps import SliceGradients
from paceline.keras.tally import Logs, added
from paceline.step.executor import Executor
from paceline.step.gradient import Gradient
from paceline.step.metrics import Meter


class KerasExecutor(Executor):
    """Trains on a slice by calling `compute_gradients` with the slice, its size and the loss scale.

    That gives the gradients by their parameters' indices in the inventory.
    """

    def __init__(self, compute_gradients: Callable[[Any, int, float], SliceGradients], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._compute_gradients = compute_gradients

    def train(self, gradient: Gradient, inputs: Any, targets: Any, size: int) -> Any:
        computed = self._compute_gradients(inputs, size, gradient.loss_scale)
        gradient.tally = added(gradient.tally, computed.tally)
        if size:
            factor = gradient.count(torch.tensor(computed.loss, dtype=torch.float64), size)
            for index, term in computed.gradients.items():
                parameter = self.replica.inventory.parameters[index]
                term = term if factor == 1 else term * factor
                parameter.grad = term if parameter.grad is None else parameter.grad + term
            for rows, term in computed.of_rows:
                rows.backward(term if factor == 1 else term * factor)


class KerasMeter(Meter):
    """Adds up tallies. In place of metrics it takes the function that turns the sum into logs."""

    def __init__(self, metrics: Any, device: torch.device) -> None:
        super().__init__(None, device)
        self._logs: Callable[[list[float]], Logs] = metrics
        self._sums: list[float] = []

    def reset(self) -> None:
        self._sums = []

    def update(self, outputs: Any, targets: Any) -> None:
        self._sums = added(self._sums, outputs["tally"])

    def take(self) -> Any:
        sums, self._sums = self._sums, []
        return sums

    def compute(self, states: Sequence[Any]) -> Logs:
        return self._logs([sum(column) for column in zip(*states, strict=True)])
