"""Evaluates during training."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from paceline.checkpoint.best import folder_name
from paceline.hooks.base import Hook, HookSession
from paceline.step.result import Step
from paceline.timer import Timer, positive

if TYPE_CHECKING:
    from torchmetrics import Metric


class Evaluate(Hook):
    """Calls `session.evaluate` every so many steps or seconds (600 s by default), and at the end.

    Workers in lockstep all reach each multiple of `every_steps`, so they share that work. Clocks differ, and
    other workers see only some steps, so otherwise the chief evaluates.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        metrics: "Mapping[str, Metric] | None" = None,
        model: nn.Module | None = None,
        fn: Callable[[nn.Module, Any], Any] | None = None,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        name: str = "eval",
    ) -> None:
        positive("batch_size", batch_size)
        self._data = data
        self._batch_size = batch_size
        self._model = model
        self._fn = fn
        self.metrics = metrics
        self.name = folder_name(name)
        self._every_steps = every_steps
        self._steps = Timer(every_steps, None)
        self._clock = Timer(None, 600.0 if every_steps is None and every_seconds is None else every_seconds)
        self._in_lockstep = self._due = False
        self._stepped_to: int | None = None
        self._scored: tuple[int, int] | None = None
        self.scores: dict[str, Any] | None = None
        """Of the latest evaluation of this name in which this worker took part."""

    def begin(self, session: HookSession) -> None:
        self._in_lockstep = session.strategy.mode(session.cluster.num_workers).quorum is None
        self._steps.start(session.global_step)
        self._clock.start(0)
        self._due = False
        self._stepped_to = None
        self._scored = None
        self.scores = None

    def after_step(self, session: HookSession, step: Step) -> None:
        if not step.applied:
            return
        self._stepped_to = step.global_step
        if self._in_lockstep:
            # Not the timer, which would send a worker that sat that step out to evaluate the next one.
            self._due |= self._every_steps is not None and step.global_step % self._every_steps == 0
        else:
            self._due |= self._steps.is_due(step.global_step) and session.is_chief
        self._due |= self._clock.is_due(0) and session.is_chief

    def between_steps(self, session: HookSession) -> None:
        due, self._due = self._due, False
        if due and not self.is_current(session):
            self.run(session)

    def after_evaluate(self, session: HookSession, name: str, scores: dict[str, Any]) -> None:
        if name == self.name:
            self._scored, self.scores = (session.history, session.scored_step), scores

    def end(self, session: HookSession) -> None:
        shares = self._in_lockstep and self._stepped_to == session.global_step
        leads = session.is_chief and session.is_active  # Not a restarted script that passes a closed session.
        if (shares or leads) and not self.is_current(session):
            self.run(session)

    def is_current(self, session: HookSession) -> bool:
        """Whether `scores` are of the present step."""
        return self._scored == (session.history, session.global_step)

    def run(self, session: HookSession) -> dict[str, Any]:
        """Evaluates now, and gives the scores."""
        scores = session.evaluate(
            self._data, self._batch_size, self.metrics, model=self._model, fn=self._fn, name=self.name
        )
        self.after_evaluate(session, self.name, scores)  # The session tells hooks nothing of a replayed one.
        self._clock.start(0)  # So that training gets its time, however long an evaluation takes.
        return scores
