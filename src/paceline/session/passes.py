"""Forward passes without training over numbered batches, on weights that the workers who share them agree on."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from paceline.data import batch
from paceline.data.sources import Source
from paceline.protocol import messages as m
from paceline.session.seat import Seat
from paceline.tracing import phases


@dataclass
class Passes:
    seat: Seat
    source: Source
    model: nn.Module
    is_shared_model: bool
    forward: Callable[[nn.Module, Any], Any]
    to_device: Callable[[Any], Any]
    needs_digest: bool = False
    step: int = 0
    """The global step of the weights, once they are prepared."""

    @property
    def batches(self) -> int | None:
        return None if self.source.length is None else math.ceil(self.source.length / self.source.batch_size)

    def prepare(self) -> str:
        """Gets the weights, and says which they are."""
        seat = self.seat
        closed = isinstance(seat.wait("look"), m.Closed)
        self.step = seat.link.view.step
        if self.is_shared_model and not closed:
            shared = None
            if seat.terms.mode.quorum is not None:
                shared, progress = seat.freeze(with_optimizers=False)
                self.step = progress.step
            seat.engine.show(shared)
        if seat.engine.context.cluster.coordinator is None and not self.needs_digest:
            return ""
        # By content, as the script may have changed the weights itself.
        return batch.digest(list(self.model.state_dict().values()))

    def run(self, first: int, count: int) -> Iterator[tuple[Any, Any, Any, int]]:
        """Inputs, targets, outputs and size of each batch. Raises Exhausted beyond the last ready batch."""
        for number, span in enumerate(self._spans(first, count)):
            if self.seat.idle:
                self.seat.idle()
            phases.enter("data")
            loaded = self.source.load(span, 0, 1, self._spans(first + number + 1, min(4, count - number - 1)))
            if loaded is not None:
                inputs, targets = batch.unpack(self.to_device(loaded.batch))
                phases.enter("evaluate")
                with torch.no_grad(), _evaluating(self.model):
                    outputs = self.forward(self.model, inputs)
                yield inputs, targets, outputs, loaded.size

    def _spans(self, first: int, count: int) -> list[m.Span]:
        size, length = self.source.batch_size, self.source.length
        stop = (first + count) * size if length is None else min((first + count) * size, length)
        return [m.Span(0, start, min(start + size, stop)) for start in range(first * size, stop, size)]


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Restores each module's own mode, since some may be kept in eval mode during training."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:  # Parents come first, so their children are set after them.
            if module.training != training:
                module.train(training)
