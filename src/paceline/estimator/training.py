"""One training call of an Estimator, as a worker and as an evaluator go through it."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from paceline.checkpoint.select import Which
from paceline.data.batch import unpack
from paceline.errors import DivergedError, PacelineError, PacelineWarning, UsageError
from paceline.estimator.evaluator import Evaluator, Scoring
from paceline.estimator.evaluator_client import EvaluatorClient, await_scores
from paceline.estimator.goal import Goal, StopAtGoal
from paceline.estimator.notes import CallNotes, TrainingRecord, read_evaluator_state
from paceline.estimator.session_factory import SessionFactory, listening, with_defaults
from paceline.estimator.training_watcher import TrainingWatcher
from paceline.hooks import EarlyStopping, Evaluate, StopAtStep
from paceline.hooks.base import Hook, HookSession
from paceline.hooks.ranking import RankingHook
from paceline.session.session import Session
from paceline.timer import Timer

_log = logging.getLogger("paceline")


@dataclass(frozen=True)
class Validation:
    """The data that `train_and_evaluate` scores, and how often."""

    data: Any
    batch_size: int | None
    every_steps: int | None
    every_seconds: float | None


class _Validate(Evaluate):
    """Evaluates during training, and a last time before the session closes, so every worker returns the scores."""

    def end(self, session: HookSession) -> None: ...

    def final_scores(self, session: Session) -> dict[str, Any]:
        scores = session.once("final scores", lambda: self.scores if self.is_current(session) else None)
        return (scores or self.run(session)) | {"global_step": session.global_step}


class TrainingCall:
    """One call of `train` or `train_and_evaluate`. Workers train in it, and an evaluator follows them."""

    calls: ClassVar[Counter[str]] = Counter()
    """By directory. Every task runs the same script, so these counts name a call across the job."""

    def __init__(
        self, factory: SessionFactory, directory: str, goal: Goal, hooks: list[Hook], validation: Validation | None
    ) -> None:
        self._factory = factory
        self._goal = goal
        self._validation = validation
        self.directory = directory
        self.is_chief = False
        self.session_number: int | None = None
        self._keywords = factory.keywords(hooks)
        if not self._keywords.get("optimizer"):
            raise UsageError("model_fn returned no `optimizer`, so the Estimator cannot train. Add one to its dict.")
        self._hooks = with_defaults(self._keywords["hooks"])
        self._listeners = listening(self._hooks, "after_evaluate", "with_scores")
        self._validate = validation and _Validate(
            validation.data,
            validation.batch_size,
            every_steps=validation.every_steps,
            every_seconds=validation.every_seconds,
        )
        self._check_ranking_hooks()
        self.calls[directory] += 1
        self._call = self.calls[directory]
        self._notes = CallNotes(factory.cluster, self.calls.total())

    def run(self, data: Any, batch_size: int | None, shuffle: bool | None, version: str | None) -> dict[str, Any]:
        """Does this task's part, and gives the final scores if there is validation data."""

        def batches(session: Session, epochs: int | None) -> Iterator[Any]:
            return session.batches(data, batch_size, epochs=epochs, shuffle=shuffle, resume=True, version=version)

        with closing(self._notes):
            if self._factory.cluster.role == "evaluator":
                return self._follow()
            if self._validation and self._factory.cluster.has_evaluator:
                self._train(batches, awaits_evaluator=True)
                return self._evaluators_scores(self._validation)
            return self._train(batches, awaits_evaluator=False)

    def _train(self, batches: Callable[[Session, int | None], Iterator[Any]], awaits_evaluator: bool) -> dict[str, Any]:
        valid = self._validation
        validate = None if awaits_evaluator else self._validate
        saves = Timer(valid.every_steps, valid.every_seconds) if valid else Timer(None, None)
        evaluator_client = EvaluatorClient(TrainingRecord(self._call, self._goal, awaits_evaluator), self._notes, saves)
        hooks = [StopAtGoal(self._goal, self._call), evaluator_client, *self._hooks, *([validate] if validate else [])]
        epochs = self._goal.epochs
        if self._goal.is_open and not any(isinstance(hook, StopAtStep | EarlyStopping) for hook in hooks):
            epochs = 1
        session = self._factory.trainer(self._keywords, self.directory, hooks)
        try:
            with session:
                self._stay_stopped(session, awaits_evaluator)
                first_step = session.global_step
                for batch in batches(session, epochs):
                    session.step(*unpack(batch))
                if session.global_step == first_step and session.is_leader:
                    _log.info("The run is at step %d already, so this call has trained no further.", first_step)
                scores = validate.final_scores(session) if validate else {}
                evaluator_client.announce_end(session)
        except DivergedError as error:
            with suppress(PacelineError):
                evaluator_client.announce_end(session, failure=str(error))
            raise
        self.is_chief = session.is_chief
        self.session_number = session.number
        return scores

    def _stay_stopped(self, session: Session, awaits_evaluator: bool) -> None:
        """On every worker, since under `Async` one could take a step before the chief has said so."""
        stoppers = [hook for hook in self._hooks if isinstance(hook, EarlyStopping)]
        if stoppers and awaits_evaluator:
            assert session.store is not None
            read_evaluator_state(session.store, list(stoppers))
        if session.global_step and any(hook.has_stopped for hook in stoppers):
            session.request_stop()

    def _evaluators_scores(self, valid: Validation) -> dict[str, Any]:
        """In a session, so that the workers agree on whether the evaluator has failed them."""
        with self._reader(self.directory, "latest") as session:
            step = session.global_step
            scores = session.once("the evaluator's scores", lambda: await_scores(self._notes, step))
            scores = scores or session.evaluate(valid.data, valid.batch_size) | {"global_step": step}
        self.is_chief = session.is_chief
        self.session_number = session.number
        return dict(scores)

    def _follow(self) -> dict[str, Any]:
        watcher = TrainingWatcher(self.directory, self._call, self._goal, self._notes)
        valid = self._validation
        scores: dict[str, Any] = {}
        if valid is None:
            watcher.wait_for_end()
        else:
            scoring = Scoring(self._reader, valid.data, valid.batch_size, valid.every_steps, self._listeners)
            scores = Evaluator(watcher, self._notes, scoring).run()
        self.directory = watcher.store
        return scores

    def _reader(self, directory: str, checkpoint: Which) -> Session:
        return self._factory.reader(self._keywords, directory, checkpoint, self._listeners)

    def _check_ranking_hooks(self) -> None:
        """Checks what the ranking hooks watch now, and not after the first hour of training."""
        evaluations = [hook for hook in (*self._hooks, self._validate) if isinstance(hook, Evaluate)]
        for ranker in (hook for hook in self._hooks if isinstance(hook, RankingHook)):
            watched = [evaluation for evaluation in evaluations if evaluation.name == ranker.name]
            for evaluation in watched:
                metrics = self._keywords.get("metrics") if evaluation.metrics is None else evaluation.metrics
                ranker.ranking.check(["loss", *(metrics or ())])
            if not watched:
                warnings.warn(
                    f"{type(ranker).__name__} watches the evaluation {ranker.name!r}, but this call has "
                    f"{sorted({e.name for e in evaluations}) or 'none'}. Use train_and_evaluate, or an Evaluate hook.",
                    PacelineWarning,
                    stacklevel=4,
                )
