"""Evaluation as a task of pieces, whose sums and metric states are merged once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from paceline.data.sources import Exhausted
from paceline.errors import DataError, UsageError
from paceline.hybrid.logits import LogitsAreSplit
from paceline.inference.passes import Passes
from paceline.protocol.exceptions import Unavailable
from paceline.protocol.worker.work import SharedTask
from paceline.step import losses
from paceline.step.metrics import Meter
from paceline.tensors import tree

_PIECES = 64
_READY_BATCHES_IN_A_PIECE = 4


@dataclass
class Evaluation:
    """One call of `evaluate`. `with_scores` runs on the worker that merges."""

    passes: Passes
    loss: losses.LossFunction | None
    meter: Meter
    with_scores: Callable[[dict[str, Any]], None]

    def task(self, signature: str) -> SharedTask:
        """Its result is the scores, and the step of the weights that earned them."""
        passes = self.passes
        pieces = None if passes.batches is None else math.ceil(passes.batches / self._batches_in_a_piece)
        return SharedTask.of(signature, self._merge, passes.prepare, self._work, pieces, not passes.is_shared_model)

    @property
    def _batches_in_a_piece(self) -> int:
        batches = self.passes.batches
        return _READY_BATCHES_IN_A_PIECE if batches is None else math.ceil(batches / _PIECES)

    def _work(self, piece: int) -> tuple[bytes, int | None]:
        with torch.no_grad(), self.passes.seeded(piece):
            return self._score(piece)

    def _score(self, piece: int) -> tuple[bytes, int | None]:
        count, pieces = self._batches_in_a_piece, None
        total = weight = 0.0
        examples, has_loss = 0, False
        self.meter.reset()
        try:
            for inputs, targets, outputs, size in self.passes.run(piece * count, count):
                examples += size
                self.meter.update(outputs, targets)
                if self.loss or losses.has_own_loss(outputs):
                    mean, part = losses.weighted_loss(self.loss, outputs, inputs, targets, size)
                    total, weight, has_loss = total + (float(mean) * part if part else 0.0), weight + part, True
        except Exhausted as end:
            pieces = math.ceil(end.count / count)
        except LogitsAreSplit:
            self.passes.gathers = True
            raise Unavailable from None  # The piece is done again.
        return tree.dumps((examples, has_loss, total, weight, self.meter.take())), pieces

    def _merge(self, encoded: list[bytes]) -> bytes:
        states = [state for state in map(tree.loads, encoded) if state[0]]
        _, has_loss, totals, weights, metrics = zip(*states, strict=True) if states else [()] * 5
        scores = {"loss": math.fsum(totals) / sum(weights) if sum(weights) else math.nan} if any(has_loss) else {}
        scores |= self.meter.compute(metrics)
        if not states:
            raise DataError("There is nothing to evaluate, as the data has no examples. Check its files or its split.")
        if not scores:
            raise UsageError("There is nothing to evaluate. Give the Session a `loss`, or pass metrics={...}.")
        self.with_scores(scores)
        return tree.dumps((scores, self.passes.step))
