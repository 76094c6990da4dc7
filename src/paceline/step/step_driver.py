"""`Session.step` and `Session.update`, as drivers of the transaction."""

from typing import Any

import torch
from torch import Tensor

from paceline.data import batch
from paceline.data.layout import size_of
from paceline.protocol.worker.protocol import WorkerProtocol
from paceline.step.gradient import Gradient
from paceline.step.padded_labels import PaddedLabels
from paceline.step.result import Step
from paceline.step.summing import Summing
from paceline.step.transaction import Transaction
from paceline.worker.driver import run


class StepDriver:
    """Also gives the model's layers what they need of a step in progress."""

    def __init__(self, protocol: WorkerProtocol, transaction: Transaction) -> None:
        self._protocol = protocol
        self._transaction = transaction
        self._executor = transaction.executor
        self._context = self._executor.backend.context
        self.labels = PaddedLabels(transaction.exchange.warn_once)
        self.summing = Summing(self._all_reduce_stats, self._unit)
        parameters = self._executor.replica.inventory.parameters
        self.float_dtype = next((p.dtype for p in parameters if p.is_floating_point()), torch.get_default_dtype())

    def step(self, inputs: Any, targets: Any) -> Step:
        """Runs the forward and backward passes, and ends the transaction if they were its last."""
        transaction = self._transaction
        if not (self._is_on_device(inputs) and self._is_on_device(targets)):
            inputs, targets = self.to_device((inputs, targets))
        size = size_of(inputs, targets, transaction.part.size if transaction.part else None)
        while True:
            if left_out := transaction.begin(size):
                return left_out
            has_bare = bool(transaction.gradient and transaction.gradient.bare)
            step = self._end(transaction.add(self._train, inputs, targets, size))
            self.labels.on_update(has_weight=True)
            # Inside `batches` the batch is assigned again. A batch fed by hand is ours to try again, if we have it all.
            if step.reason != "retry" or transaction.part is not None or has_bare:
                return step

    def update(self, loss: Tensor, weight: float | None, optimizers: tuple[int, ...] | None) -> Step:
        """As `step`, for a script that has run the forward pass itself."""
        return self.add_backward(loss, weight, optimizers) or self._end(None, loss)

    def add_backward(self, loss: Tensor, weight: float | None, optimizers: tuple[int, ...] | None) -> Step | None:
        """Gives a Step if the loss must be left out."""
        transaction = self._transaction
        size = transaction.part.size if transaction.part else 0
        self.labels.on_update(weight is not None, None if transaction.meeting.examples else loss, size)
        if left_out := transaction.begin(size, optimizers, can_redo=False):
            return left_out
        transaction.add(self._executor.backward, loss, (size or 1) if weight is None else weight)
        return None

    def pause_unless_last(self, outputs: Any, loss: Tensor | None) -> Step | None:
        """After a call's passes. None if the gradient is complete."""
        transaction = self._transaction
        gradient, part = transaction.gradient, transaction.part
        assert gradient is not None
        if part and part.batch.returned:  # The passes have found that the slices must be joined.
            return transaction.leave_out(part.batch.returned)
        if gradient.is_last_call:
            return None
        transaction.pause()
        own = loss if loss is not None else gradient.losses[-1][0] if gradient.losses else torch.tensor(torch.nan)
        transaction.last_step = Step(own.item(), outputs, self._protocol.membership.step, None, False, "accumulating")
        return transaction.last_step

    def to_device(self, data: Any) -> Any:
        """With floats in the model's own type."""
        return batch.to_device(data, self._context.device, self.float_dtype)

    def before_first_pass(self) -> None:
        """Gives a first hand-fed `update` masks of its own. Its forward pass is over when the session is called."""
        if self._transaction.part is None and not self._protocol.loops.hand_fed:
            step = self._protocol.membership.step
            self._transaction.seeding.hand_fed("first pass", self._context.cluster.index, step)

    def before_pass(self, keywords: dict[str, Any]) -> None:
        """The model is being called with these."""
        if self._executor.replica.is_deferred:
            self._executor.replica.follow()
        self._executor.replica.writes.begin_pass()
        if "labels" in keywords and torch.is_grad_enabled():
            self.labels.see(keywords["labels"])

    def _all_reduce_stats(self, key: str, values: Tensor) -> Tensor:
        return values.new_tensor(run(self._protocol.commits.share_numbers(key, values.tolist())).values)

    def _unit(self) -> float:
        """The weight that the backward pass in progress is a mean over. The script's own are plain sums."""
        gradient = self._transaction.gradient
        return gradient.unit / gradient.loss_scale if gradient and gradient.is_in_backward and gradient.unit else 1.0

    def _is_on_device(self, data: Any) -> bool:
        return type(data) is Tensor and data.device == self._context.device

    def _train(self, gradient: Gradient, inputs: Any, targets: Any, size: int) -> Any:
        is_first = self._transaction.part is None and not self._transaction.local_step
        if is_first and self._context.cluster.num_workers > 1:
            gradient.digest = batch.digest((inputs, targets))
        return self._executor.train(gradient, inputs, targets, size)

    def _end(self, outputs: Any, loss: Tensor | None = None) -> Step:
        if paused := self.pause_unless_last(outputs, loss):
            return paused
        self._transaction.reduce()
        return self._transaction.commit(outputs)
