"""A session's `evaluate` and `predict`, from their arguments to their results."""

import logging
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from paceline.data import batch
from paceline.data.sources import Source
from paceline.errors import PacelineWarning, UsageError
from paceline.session import devices, losses, outputs
from paceline.session.evaluation import Evaluation
from paceline.session.parts import Parts, read_predictions
from paceline.session.passes import Passes, without_training
from paceline.session.prediction import Prediction
from paceline.session.scores import Meter
from paceline.session.seat import Seat
from paceline.session.sharing import Sharing
from paceline.session.stepper import Stepper
from paceline.storage.folder import Location
from paceline.tensors import tree

if TYPE_CHECKING:
    from paceline.hybrid.runner import Runner

_log = logging.getLogger("paceline")
Forward = Callable[[nn.Module, Any], Any]


class Inference:
    def __init__(
        self,
        seat: Seat,
        sharing: Sharing,
        stepper: Stepper,
        model: nn.Module,
        half: torch.dtype | None,
        fire: Callable[..., None],
    ) -> None:
        self._seat, self._sharing, self._stepper = seat, sharing, stepper
        self._model, self._half, self._fire = model, half, fire
        self._device = seat.engine.context.device
        self._open: Prediction | None = None
        """One whose rows the script may not have read to the end."""
        self.scored_step = 0
        if seat.engine.runner:
            self._teach(seat.engine.runner, None)

    def evaluate(
        self,
        source: Source,
        loss: losses.LossFunction | None,
        meter: Meter,
        model: nn.Module | None,
        fn: Forward | None,
        name: str,
    ) -> dict[str, Any]:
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
            result = self._sharing.run(evaluation.task(repr(about)), self._stepper.hand_fed)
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
        with self._passes(source, self._model, fn) as passes:
            prediction, rows = self._begin(passes, fn, keys, ""), 0
            for _, batches in prediction.run(lambda version: 0):
                for made, size in batches:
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
            prediction = self._begin(passes, fn, keys, "to a folder")
            for number, batches in prediction.run(start):
                parts.write(number, batches)
                rows = prediction.rows_done or rows + sum(size for _, size in batches)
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
            prediction.finish()
            self._seat.engine.hide()

    def _begin(self, passes: Passes, fn: Forward | None, keys: Sequence[str] | None, kind: str) -> Prediction:
        self.leave()
        passes.gathers = True
        key, lasting = self._sharing.name(f"predict {kind} {self._about(passes, fn, keys)}", self._stepper.hand_fed)
        self._open = Prediction(self._seat, passes, keys, key, lasting)
        return self._open

    def _about(self, passes: Passes, fn: Forward | None, keys: Sequence[str] | None) -> str:
        source = passes.source
        return repr((source.fingerprint(0), source.length, source.batch_size, keys, getattr(fn, "__name__", bool(fn))))

    @contextmanager
    def _passes(self, source: Source, model: nn.Module, fn: Forward | None) -> Iterator[Passes]:
        is_shared, runner, way = model is self._model, self._seat.engine.runner, _program(fn)
        if runner and is_shared:
            self._teach(runner, fn)
        else:
            model.to(self._device)
        self._stepper.is_out_of_date = True
        with closing(source):
            try:
                forward = partial(self._forward, fn)
                yield Passes(self._seat, source, model, is_shared, forward, self._stepper.to_device, runner, way)
            finally:
                self._seat.engine.hide()

    def _teach(self, runner: "Runner", fn: Forward | None) -> None:
        """Other workers may need this one to run the model for them."""
        runner.forwards[_program(fn)] = partial(without_training, partial(self._forward, fn), self._model)

    def _forward(self, fn: Forward | None, model: nn.Module, inputs: Any) -> Any:
        with torch.autocast(self._device.type, self._half, enabled=self._half is not None):
            made = fn(model, inputs) if fn else losses.call_model(model, inputs)
        return devices.widen(made, self._half) if self._half else made


def _program(fn: Forward | None) -> str:
    """The same on every worker that runs the same script."""
    code = getattr(fn, "__code__", None)
    return f"{code.co_name}:{code.co_firstlineno}" if code else type(fn).__name__
