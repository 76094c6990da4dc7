"""Evaluation, and any other task that the workers who call it share piece by piece."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from paceline.coordinator.link import RetiredError
from paceline.data import batch
from paceline.data.sources import Exhausted, Source
from paceline.errors import PacelineWarning, UsageError
from paceline.protocol import messages as m
from paceline.session import losses
from paceline.session.scores import Meter
from paceline.session.seat import Seat
from paceline.strategies.base import Unavailable
from paceline.tensors import tree

_PIECES = 64
_READY_BATCHES_IN_A_PIECE = 4


@dataclass
class Task:
    signature: str
    pieces: int | None
    prepare: Callable[[], str]
    """Gets the weights, and says which they are. Only workers with the same ones share."""
    merge: Callable[[list[bytes]], bytes]
    work: Callable[[int], tuple[bytes, int | None]] = lambda piece: (b"", None)
    """A piece's state, and the number of pieces if it has come to light."""
    chief_first: bool = False


class Sharing:
    """Names each task by where the script is, so that those who call it at the same point meet."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._point = ""
        self._counts: Counter[str] = Counter()

    def run(self, task: Task, hand_fed: bool) -> m.Result:
        seat = self._seat
        lasting = seat.place.after and not hand_fed
        point = f"{seat.place.call} {seat.step} {'' if lasting else seat.link.view.history}"
        if point != self._point:
            self._point, self._counts = point, Counter()
        self._counts[task.signature] += 1
        key = f"{point} {self._counts[task.signature]} {task.signature}"
        request, version = m.Work(key, seat.step, lasting), None
        while True:
            try:
                answer = seat.link.call(request)
                if isinstance(answer, m.Result):
                    return answer
                if isinstance(answer, m.Piece) and answer.number is None:
                    version = task.prepare()
                request = m.Work(key, seat.step, lasting, version, task.pieces, task.chief_first)
                if isinstance(answer, m.Merge):
                    request.result = task.merge(answer.states)
                elif isinstance(answer, m.Piece) and answer.number is not None:
                    state, pieces = task.work(answer.number)
                    request.finished, request.pieces = (
                        (answer.number, state),
                        task.pieces if pieces is None else pieces,
                    )
            except (RetiredError, Unavailable) as error:
                if isinstance(error, RetiredError):
                    seat.rejoin()
                request = m.Work(key, seat.step, lasting)


@dataclass
class Evaluation:
    seat: Seat
    source: Source
    model: nn.Module
    is_shared_model: bool
    forward: Callable[[nn.Module, Any], Any]
    loss: losses.LossFunction | None
    meter: Meter
    to_device: Callable[[Any], Any]

    def task(self, signature: str) -> Task:
        pieces = None if self.source.length is None else math.ceil(self._batches / self._batches_in_a_piece)
        return Task(signature, pieces, self._prepare, self._merge, self._work, chief_first=not self.is_shared_model)

    @property
    def _batches(self) -> int:
        assert self.source.length is not None
        return math.ceil(self.source.length / self.source.batch_size)

    @property
    def _batches_in_a_piece(self) -> int:
        return _READY_BATCHES_IN_A_PIECE if self.source.length is None else math.ceil(self._batches / _PIECES)

    def _prepare(self) -> str:
        seat = self.seat
        closed = isinstance(seat.wait("look"), m.Closed)
        if seat.engine.context.cluster.coordinator is None:
            return ""
        if self.is_shared_model and seat.terms.mode.quorum is not None and not closed:
            seat.engine.overwrite(seat.freeze(with_optimizers=False)[0])
        # By content, as the script may have changed the weights itself.
        return batch.digest(list(self.model.state_dict().values()))

    def _spans(self, first: int, count: int) -> list[m.Span]:
        size, length = self.source.batch_size, self.source.length
        stop = (first + count) * size if length is None else min((first + count) * size, length)
        return [m.Span(0, start, min(start + size, stop)) for start in range(first * size, stop, size)]

    def _work(self, piece: int) -> tuple[bytes, int | None]:
        count, pieces = self._batches_in_a_piece, None
        total = weight = 0.0
        examples, has_loss = 0, False
        self.meter.reset()
        with torch.no_grad(), _evaluating(self.model):
            for number, span in enumerate(self._spans(piece * count, count)):
                if self.seat.idle:
                    self.seat.idle()
                try:
                    loaded = self.source.load(
                        span, 0, 1, self._spans(piece * count + number + 1, min(4, count - number - 1))
                    )
                except Exhausted as end:
                    pieces = math.ceil(end.count / count)
                    break
                if loaded is None:
                    continue
                inputs, targets = batch.unpack(self.to_device(loaded.batch))
                outputs = self.forward(self.model, inputs)
                examples += loaded.size
                self.meter.update(outputs, targets)
                if self.loss or losses.has_own_loss(outputs):
                    mean, part = losses.weighted_loss(self.loss, outputs, inputs, targets, loaded.size)
                    total, weight, has_loss = (
                        total + (float(mean) * part if part else 0.0),
                        weight + part,
                        True,
                    )
        return tree.dumps((examples, has_loss, total, weight, self.meter.take())), pieces

    def _merge(self, encoded: list[bytes]) -> bytes:
        states = [state for state in map(tree.loads, encoded) if state[0]]
        _, has_loss, totals, weights, metrics = zip(*states, strict=True) if states else [()] * 5
        scores = {"loss": math.fsum(totals) / sum(weights) if sum(weights) else math.nan} if any(has_loss) else {}
        scores |= self.meter.compute(metrics)
        if not scores:
            raise UsageError("There is nothing to evaluate. Give the Session a `loss`, or pass metrics={...}.")
        return tree.dumps(scores)


def warn_of_own_copy() -> None:
    warnings.warn(
        "evaluate(model=...) means the chief's copy of that model, but the chief did not make this call, so "
        "another worker's copy was used. Call it on the chief too.",
        PacelineWarning,
        stacklevel=3,
    )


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
