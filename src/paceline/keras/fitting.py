"""One call of `fit`: Keras's epochs and callbacks around a Session's batches and steps.

Every epoch leaves two records, of its logs and of what the chief's callbacks decided. A restarted script gets
no batches for such an epoch, and its callbacks see the recorded logs, which brings them to the same state.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import keras
from paceline.errors import MismatchError, PacelineWarning
from paceline.keras import inference
from paceline.keras.callbacks import Callbacks, plain
from paceline.keras.data import Reader
from paceline.keras.epochs import Epoch, FileEpoch
from paceline.keras.guards import check_tables
from paceline.keras.session import KerasSession
from paceline.keras.steps import Steps, is_unbuilt
from paceline.keras.tally import Logs, added
from paceline.step.result import Step


@dataclass
class FitValidation:
    """How `fit` opens its validation data, and after which epochs it does."""

    open: Callable[[], Reader]
    is_due: Callable[[int], bool]


@dataclass
class FitLoop:
    """The loop of one call of `KerasJob.fit`. `is_shared` is False where each worker has data of its own."""

    session: KerasSession
    reader: Reader
    callbacks: Callbacks
    validation: FitValidation | None
    number: int
    """Which of the job's calls of fit this is, from 1."""
    is_shared: bool

    def run(self, epochs: range) -> Any:
        """Trains the epochs, and gives Keras's History."""
        session = self.session
        callbacks = self.callbacks
        history = self.callbacks.history
        model = session.keras_model
        logs = {}
        history.set_model(model)
        history.set_params(callbacks.params)
        history.on_train_begin()
        model.history = history
        model.stop_training = False
        callbacks.begin()
        for epoch in epochs:
            if session.should_stop and not (self.is_shared and session.is_past):
                break
            if epoch == epochs.start:
                if self.is_shared:
                    check_tables(model, session.inner)
                self.reader.begin_fit(self._builds)
            if (ended := self._epoch(epoch)) is None:
                break
            history.on_epoch_end(epoch, logs := ended)
            if model.stop_training:
                break
            if not session.should_stop:
                self.reader.read_on()
        self.reader.end_fit()
        self._end(logs, finalize=bool(history.epoch))
        return history

    def _builds(self) -> bool:
        """Whether plain Keras would build the loss now. The chief's script may have done more than the others'."""
        own = is_unbuilt(self.session.keras_model)
        return bool(self.session.once("builds the loss", lambda: own)) if self.is_shared else own

    def _epoch(self, epoch: int) -> Logs | None:
        """None if the job was stopped before it began."""
        session = self.session
        callbacks = self.callbacks
        source = self.reader.next_epoch()
        steps = session.steps("train", source.first)
        callbacks.begin_epoch(epoch)
        if session.is_chief and not (self.is_shared and session.is_past):
            callbacks.begin_on_chief()
        session.resume_training(together=self.is_shared)
        sums = self._train(source, steps)
        self.reader.end_epoch(may_be_cut=True)
        if not sums and session.should_stop:
            return None
        is_live = session.is_active and not session.is_past
        logs = steps.logs("train", sums)
        if session.compiled and session.compiled.has_averages:
            session.fetch_slots()
        if self.validation and self.validation.is_due(epoch):
            logs |= {f"val_{name}": value for name, value in self._validate(self.validation).items()}
        if not self.is_shared and not callbacks:
            callbacks.fire_on_chief("on_epoch_end", epoch, logs)
            return logs
        return self._finalize_epoch(epoch, logs, is_live)

    def _train(self, source: Epoch | FileEpoch, steps: Steps) -> list[float]:
        session, callbacks, model = self.session, self.callbacks, self.session.keras_model
        own: list[float] = []
        is_begun = False

        def logs(step: Step) -> Logs:
            so_far = steps.logs("train", session.tally if self.is_shared else own)
            has_diverged = step.reason == "nonfinite" and not math.isfinite(step.loss)
            return so_far | {"loss": step.loss} if has_diverged else so_far

        with closing(self._batches(source)) as batches:
            for number, data in batches:
                if session.is_chief:
                    callbacks.begin_on_chief()
                if not is_begun:  # A worker may carry several slices of a batch.
                    callbacks.begin_batch("train", number)
                if session.edits:
                    session.share_edits()
                step = session.step(data) if self.is_shared else session.feed(data)
                if is_begun := step.reason == "accumulating":
                    continue
                if step.applied and step.tally and not self.is_shared:
                    own = added(own, step.tally)
                if step.reason not in ("retry", "stale"):
                    callbacks.end_batch("train", number, lambda: logs(step))  # noqa: B023
                    if session.edits:
                        session.share_edits()
                    if callbacks.has_batch_callbacks and session.anyone(model.stop_training):
                        model.stop_training = True
                if model.stop_training or (session.should_stop and not self.is_shared):
                    break
        if not self.is_shared:
            return own
        began, session.reached = session.reached, session.global_step
        return [] if session.should_stop and began == session.reached else session.tally

    def _batches(self, source: Epoch | FileEpoch) -> Any:
        if not self.is_shared:
            yield from enumerate(source)
            return
        if source.length is None:
            source.fingerprint(0)  # A replay must open a tf.data.Dataset as often, since each opening reshuffles it.
        version = self.reader.version if source.length is None else None  # Other sources have it in their marks.
        batches: Iterator[Any] = self.session.batches(source, version=version)
        expected = self.session.call_number + 1
        with closing(batches):  # type: ignore[type-var]
            for own, (data,) in enumerate(batches):
                if not own and self.session.call_number != expected and not self.session.tally:
                    self.callbacks.set_rates_again()
                assert self.session.position is not None
                shared = math.ceil(self.session.position.done / source.batch_size) - 1
                yield own if isinstance(source, FileEpoch) else shared, data

    def _validate(self, validation: FitValidation) -> Logs:
        self.callbacks.fire_all("on_test_begin", {})
        with closing(validation.open()) as reader:
            logs = inference.evaluate(self.session, reader, self.callbacks, "validation")
        self.callbacks.fire_all("on_test_end", logs)
        return logs

    def _finalize_epoch(self, epoch: int, own_logs: Logs, is_live: bool) -> Logs:
        """Runs the callbacks' `on_epoch_end`, and has every worker take over what the chief's decided."""
        session, callbacks, model = self.session, self.callbacks, self.session.keras_model
        assert session.compiled is not None
        compiled = session.compiled
        key = (self.number, epoch, session.global_step)
        kept = session.memory.last.get(key) if self.is_shared else None
        label = "" if self.is_shared else f" of epoch {epoch}"
        logged_epoch, logs = session.once(f"logs{label}", lambda: kept["heard"] if kept else (epoch, own_logs))
        if logged_epoch != epoch:
            raise MismatchError(
                f"This is epoch {epoch} for the script, and epoch {logged_epoch} for the job. A job resumes by itself: "
                "leave initial_epoch as it was, or use a new directory."
            )
        record = {"heard": (epoch, dict(logs))}
        callbacks.fire(callbacks.everywhere, "on_epoch_end", epoch, logs)

        def write() -> None:
            callbacks.begin_on_chief()
            if any(isinstance(callback, keras.callbacks.ModelCheckpoint) for callback in callbacks.on_chief):
                session.fetch_slots()
            callbacks.fire_on_chief("on_epoch_end", epoch, logs)

        def decide() -> Any:
            if kept:
                return kept["decided"]
            if self.is_shared and session.is_chief:
                write()
            bests = [plain({"best": getattr(callback, "best", None)})["best"] for callback in callbacks.on_chief]
            return plain(logs), bool(model.stop_training), compiled.rates(), bests

        if not self.is_shared and session.is_chief:
            write()
        record["decided"] = decided, stop, rates, bests = session.once(f"decision{label}", decide)
        model.stop_training = stop
        compiled.set_rates(rates)
        for callback, best in zip(callbacks.on_chief, bests, strict=False):
            if best is not None:  # So that the next chief's ModelCheckpoint does not save a worse model.
                callback.best = best
        if is_live and self.is_shared:
            session.memory.last = {key: record}
            for number, callback in self._restorers():
                if callback.best_epoch == epoch and callback.best_weights is not None:
                    session.memory.keep_best(self.number, number, epoch, callback.best_weights)
        return dict(decided)

    def _end(self, logs: Logs, finalize: bool) -> None:
        session, callbacks, model = self.session, self.callbacks, self.session.keras_model
        if self.is_shared:
            session.catch_up()
            for number, callback in self._restorers():
                if callback.best_weights is not None:  # A replay has given it the weights of another time.
                    callback.best_weights = session.memory.best.get((self.number, number, callback.best_epoch))
                    if callback.best_weights is None and not session.is_past:
                        _warn_of_lost_weights()
        if finalize and (self.is_shared or (session.compiled and session.compiled.has_averages)):
            session.fetch_slots()
        session.was_stopped = self.is_shared and session.should_stop
        session.leave()
        if finalize:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        callbacks.fire_all("on_train_end", logs)

    def _restorers(self) -> list[tuple[int, Any]]:
        return [
            (number, callback)
            for number, callback in enumerate(self.callbacks.everywhere)
            if isinstance(callback, keras.callbacks.EarlyStopping) and callback.restore_best_weights
        ]


def _warn_of_lost_weights() -> None:
    warnings.warn(
        "The best epoch's weights were lost with the workers that had them, so the last ones stay. "
        "Give the job a `directory`.",
        PacelineWarning,
        stacklevel=2,
    )
