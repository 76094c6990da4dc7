"""A session's `evaluate` and `predict`, from their arguments to their results."""

import logging
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from paceline.backends.base import Backend
from paceline.data import batch
from paceline.data.sources import Source
from paceline.errors import PacelineWarning, UsageError
from paceline.inference import outputs
from paceline.inference.evaluation import Evaluation
from paceline.inference.parts import Parts, read_predictions
from paceline.inference.passes import Passes, without_training
from paceline.inference.prediction import Predictor
from paceline.protocol.worker.prediction import PredictionShare
from paceline.protocol.worker.protocol import WorkerProtocol
from paceline.step import devices, losses
from paceline.step.metrics import Meter
from paceline.step.seeding import Seeding
from paceline.storage.folder import Location
from paceline.tensors import tree
from paceline.worker.driver import run

_log = logging.getLogger("paceline")
Forward = Callable[[nn.Module, Any], Any]


class Inference:
    """Runs the model without training. `fire` calls the hooks."""

    def __init__(
        self, protocol: WorkerProtocol, backend: Backend, model: nn.Module, half: torch.dtype | None,
        to_device: Callable[[Any], Any], fire: Callable[..., None], leave_if_overdue: Callable[[], None],
        seeding: Seeding,
    ) -> None:  # fmt: skip
        self._protocol = protocol
        self._state = backend.state
        self._runner = backend.runner
        self._device = backend.context.device
        self._model = model
        self._half = half
        self._to_device = to_device
        self._fire = fire
        self._leave_if_overdue = leave_if_overdue
        self._seeding = seeding
        self._open: PredictionShare | None = None
        """One whose rows the script may not have read to the end."""
        self.scored_step = 0
        self._register_forward(None)

    def evaluate(
        self,
        source: Source,
        loss: losses.LossFunction | None,
        meter: Meter,
        model: nn.Module | None,
        fn: Forward | None,
        name: str,
    ) -> dict[str, Any]:
        """See `Session.evaluate`."""
        with self._passes(source, self._model if model is None else model, fn) as passes:
            evaluation = Evaluation(
                passes, loss, meter, lambda scores: self._fire("with_scores", name, scores, passes.model, passes.step)
            )
            about = (
                name,
                source.fingerprint(0),
                source.batch_size,
                list(meter.metrics),
                passes.is_shared_model,
                not fn,
            )
            result = run(self._protocol.share_work(evaluation.task(repr(about))))
        if result.own_copy:
            warnings.warn(
                "evaluate(model=...) means the chief's copy of that model, but the chief did not make this call, so "
                "another worker's copy was used. Call it on the chief too.",
                PacelineWarning,
                stacklevel=3,
            )
        value: tuple[dict[str, Any], int] = tree.loads(result.value)
        scores, self.scored_step = value
        if not result.replayed:
            self._fire("after_evaluate", name, scores)
        return scores

    def stream(
        self, source: Source, fn: Forward | None, keys: Sequence[str] | None, single: bool
    ) -> Generator[Any, None, None]:
        """`Session.predict` without a folder: it works as the outputs are read."""
        with self._passes(source, self._model, fn) as passes:
            prediction = self._begin(
                passes, f" {self._about(passes, fn, keys)}", Predictor(passes, keys, lambda version: 0)
            )
            rows = 0
            while piece := run(prediction.next_output()):
                for made, size in piece[1]:
                    for item in outputs.examples(made, size) if single else [made]:
                        yield item
                        if self._open is not prediction:
                            raise UsageError(
                                "This `predict` was ended by a later call of its Session. "
                                "Read its rows to the end first, or use `to`."
                            )
                    rows += size
                self._fire("after_predict", rows, passes.examples)
        self.leave()

    def write(
        self, source: Source, fn: Forward | None, keys: Sequence[str] | None, single: bool, to: Location
    ) -> Iterator[Any]:
        """`Session.predict` into a folder. It goes on after the parts that an earlier run has left."""
        parts, rows, made_from = Parts(to), 0, ""

        def start(version: str) -> int:
            nonlocal made_from
            code = getattr(fn, "__code__", None)
            program = code and [code.co_code, code.co_names, code.co_consts]
            made_from = batch.digest([version, self._about(passes, fn, keys), program, source.digest()])
            if done := parts.open(made_from):
                _log.info("%s has the first %d parts of this prediction already.", parts.url, done)
            return done

        with self._passes(source, self._model, fn) as passes:
            passes.needs_digest = True
            predictor = Predictor(passes, keys, start)
            prediction = self._begin(passes, f"to a folder {self._about(passes, fn, keys)}", predictor)
            while piece := run(prediction.next_output()):
                number, batches = piece
                parts.write(number, batches)
                rows = predictor.rows_in(number + 1) or rows + sum(size for _, size in batches)
                self._fire("after_predict", rows, passes.examples)
        if prediction.cursor is None:
            return iter(())
        parts.finish(made_from, prediction.cursor)
        self.leave()
        return read_predictions(parts.url, single_examples=single)

    def leave(self) -> None:
        """Ends a prediction that is open. Not its generator's finalizer, which also runs when the script fails."""
        if self._open is not None:
            prediction, self._open = self._open, None
            run(prediction.finish())
            self._state.end_inference()

    def _begin(self, passes: Passes, signature: str, predictor: Predictor) -> PredictionShare:
        self.leave()
        passes.gathers = True
        self._open = self._protocol.predict(f"predict {signature}", predictor)
        return self._open

    def _about(self, passes: Passes, fn: Forward | None, keys: Sequence[str] | None) -> str:
        source = passes.source
        return repr((source.fingerprint(0), source.length, source.batch_size, keys, getattr(fn, "__name__", bool(fn))))

    @contextmanager
    def _passes(self, source: Source, model: nn.Module, fn: Forward | None) -> Iterator[Passes]:
        is_shared = model is self._model
        if self._runner and is_shared:
            self._register_forward(fn)
        else:
            model.to(self._device)
        self._protocol.loops.note_evaluation()
        with closing(source):
            try:
                yield Passes(
                    self._protocol, self._state, self._leave_if_overdue, source, model, is_shared,
                    partial(self._forward, fn), self._to_device, self._seeding.for_inference(), self._runner,
                    _program(fn),
                )  # fmt: skip
            finally:
                self._state.end_inference()

    def _register_forward(self, fn: Forward | None) -> None:
        if self._runner:
            self._runner.register_forward(
                _program(fn), partial(without_training, partial(self._forward, fn), self._model)
            )

    def _forward(self, fn: Forward | None, model: nn.Module, inputs: Any) -> Any:
        with torch.autocast(self._device.type, self._half, enabled=self._half is not None):
            made = fn(model, inputs) if fn else losses.call_model(model, inputs)
        return devices.widen(made, self._half) if self._half else made


def _program(fn: Forward | None) -> str:
    """The same on every worker that runs the same script."""
    code = getattr(fn, "__code__", None)
    return f"{code.co_name}:{code.co_firstlineno}" if code else type(fn).__name__
