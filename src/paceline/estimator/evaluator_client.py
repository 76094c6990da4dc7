"""The workers' side of working with an evaluator."""

import logging
import time
from typing import Any

from msgspec.structs import replace

from paceline.estimator.notes import POLL_SECONDS, CallNotes, TrainingRecord
from paceline.hooks.base import Hook
from paceline.session.session import Session
from paceline.settings import Settings
from paceline.step.result import Step
from paceline.tensors import tree
from paceline.timer import Timer

_log = logging.getLogger("paceline")


class EvaluatorClient(Hook):
    """Announces when training begins and ends, since there may be an evaluator of which the workers do not know.

    For one that they await, it has a checkpoint written whenever `saves` is due, and passes on its stop.
    """

    chief_only = True

    def __init__(self, training: TrainingRecord, notes: CallNotes, saves: Timer) -> None:
        self._training = training
        self._notes = notes
        self._saves = saves
        self._polls = Timer(None, POLL_SECONDS)

    def begin(self, session: Session) -> None:
        self._saves.start(session.global_step)
        if not (self._notes.read("begun") or self._notes.read("ended")):
            assert session.store is not None
            replace(self._training, time=time.time()).write(session.store)
            self._notes.post("begun")

    def after_step(self, session: Session, step: Step) -> None:
        if not self._training.awaits_evaluator:
            return
        if step.applied and self._saves.is_due(step.global_step):
            session.request_save()
        if self._polls.is_due(0) and self._notes.read("stop"):
            session.request_stop()

    def announce_end(self, session: Session, failure: str = "") -> None:
        """Records the call's final step, or its failure. Every worker calls it, so it is done whoever dies."""
        if not self._notes.read("ended"):
            assert session.store is not None
            replace(self._training, time=time.time(), final_step=session.global_step, failure=failure).write(
                session.store
            )
            self._notes.post("begun")
            self._notes.post("ended")


def await_scores(notes: CallNotes, step: int) -> dict[str, Any] | None:
    """The evaluator's final scores; None once it has shown no sign of life for PACELINE_PATIENCE."""
    settings = Settings.read()
    began = time.monotonic()
    sign = notes.read("alive")
    since = began
    notice = 0.0
    while (note := notes.read("scores")) is None:
        now = time.monotonic()
        if (latest := notes.read("alive")) != sign:
            sign, since = latest, now
        if now - since > settings.patience:
            _log.warning(
                "The evaluator has %s for %.0f s (PACELINE_PATIENCE), so the workers score step %d themselves.",
                "been silent" if sign else "not started", now - since, step,
            )  # fmt: skip
            return None
        if now - began >= notice:
            _log.info("Waiting for the evaluator%s to score step %d.", "" if sign else " (not started)", step)
            notice = max(2 * notice, 3 * settings.lease)
        time.sleep(POLL_SECONDS)
    scores: dict[str, Any] = tree.loads(note)
    return scores
