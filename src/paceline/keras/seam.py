"""A Session's learner and meter, for gradients and metrics that Keras computes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from paceline.keras.steps import Learned
from paceline.keras.tally import Logs, added
from paceline.session.learner import Learner
from paceline.session.scores import Meter


class KerasLearner(Learner):
    source: Callable[[Any, int, float], Learned]
    """Gives a slice's gradients by index in the inventory, from the slice, its size and the job's loss scale."""

    def learn(self, inputs: Any, targets: Any, size: int, calls: int) -> Any:
        assert self.gradient is not None
        learned = self.source(inputs, size, self.gradient.loss_scale)
        self.add(learned.gradients, learned.loss, size, calls)
        self.gradient.tally = learned.tally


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
