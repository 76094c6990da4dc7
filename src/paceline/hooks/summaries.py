"""Writes training and evaluation curves, and the job's alerts, for TensorBoard."""

import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from paceline.checkpoint.best import folder_name
from paceline.errors import CheckpointError, PacelineWarning, UsageError
from paceline.hooks.base import Hook, HookSession
from paceline.hooks.events import EventWriter
from paceline.hooks.values import OwnValues, Values, scalars
from paceline.hooks.window import Window
from paceline.step.result import Step
from paceline.storage.folder import Folder
from paceline.timer import Timer

SUMMARIES = "summaries"
_UPLOAD_SECONDS = 10.0
_ALERT_SECONDS = 10.0
"""Between two looks at the job's alerts. It doubles while each look finds new ones, up to the next."""
_FLOOD_SECONDS = 600.0
_ALERT_TEXTS = 10
"""Of one kind, at one look."""


class Summaries(Hook):
    """Writes the mean loss, the metrics, the rates, the speed and `values` every 100 steps, and every evaluation.

    The guards' alerts are written as they come, by count and text.
    `tensorboard --logdir` the session's directory shows them. No step appears twice, whatever failed.
    """

    chief_only = True

    def __init__(
        self, every_steps: int | None = None, every_seconds: float | None = None, *, values: Values | None = None
    ) -> None:
        self._timer = Timer(100 if every_steps is None and every_seconds is None else every_steps, every_seconds)
        self._values = OwnValues(values)
        self._window = Window()
        self._uploads = Timer(None, _UPLOAD_SECONDS)
        self._logs: dict[str, EventWriter] = {}
        self._history = self._resumed_at = 0

    def begin(self, session: HookSession) -> None:
        if session.store is None:
            raise UsageError('Summaries has nowhere to write. Give the Session a directory="runs/name".')
        self._folder = Folder.at(session.store) / SUMMARIES
        self._logs = {}
        self._history = session.history
        self._resumed_at = session.global_step
        self._timer.start(session.global_step)
        self._window.start(session)
        self._alerts: tuple[int, Counter[str]] = (-1, Counter())
        """The step at which alerts were last written, and how many of each kind there had been."""
        self._alerts_pause = _ALERT_SECONDS
        self._alerts_due = time.monotonic() + _ALERT_SECONDS

    def before_step(self, session: HookSession) -> None:
        if session.history != self._history:
            self._flush()
            self.begin(session)

    def after_step(self, session: HookSession, step: Step) -> None:
        self._window.add(step)
        if step.applied and self._timer.is_due(step.global_step):
            self._report(session)
            if self._folder.is_local or self._uploads.is_due(0):
                self._flush()
        if time.monotonic() >= self._alerts_due:
            self._report_alerts(session)

    def after_save(self, session: HookSession, path: str) -> None:
        self._report_alerts(session)  # A job that a guard stops saves, and comes to no `end`.

    def after_evaluate(self, session: HookSession, name: str, scores: dict[str, Any]) -> None:
        run = "eval" if name == "eval" else f"eval_{folder_name(name)}"
        step = session.scored_step
        if not session.optimizers:
            # Scoring an old checkpoint must not drop the later points of a run.
            with _or_warn():
                if step < (EventWriter(self._folder / run).last_step() or 0):
                    return
        self._log(session, run).add(step, scalars(scores))
        self._flush()

    def end(self, session: HookSession) -> None:
        if self._window.count:
            self._report(session)
        if session.optimizers:
            self._report_alerts(session)
        self._flush()

    def _report(self, session: HookSession) -> None:
        loss = self._window.loss
        steps, examples = self._window.speeds(session)
        rates = [group["lr"] for optimizer in session.optimizers for group in optimizer.param_groups if "lr" in group]
        points = {"loss": loss} | self._window.start(session)
        points |= {"learning_rate": rates[0] if len(rates) == 1 else rates, "steps_per_second": steps}
        points |= {"examples_per_second": examples} if examples else {}
        own = self._values.read(session)
        for name, value in own.items():
            if value is not None and not scalars({name: value}):
                raise UsageError(f"Summaries cannot plot values[{name!r}], which is {value!r}. Return a number.")
        self._log(session, "train").add(session.global_step, scalars(points | own))

    def _report_alerts(self, session: HookSession) -> None:
        counts, alerts = session.telemetry.alerts()
        step, written = self._alerts
        self._alerts_pause = min(2 * self._alerts_pause, _FLOOD_SECONDS) if counts != written else _ALERT_SECONDS
        self._alerts_due = time.monotonic() + self._alerts_pause
        if counts == written:
            return
        if step >= session.global_step:  # This point replaces that one.
            written = Counter()
        new: dict[str, list[str]] = {}
        for kind, count in (counts - written).items():
            latest = [alert for alert in alerts if alert.kind == kind][-min(count, _ALERT_TEXTS) :]
            new[kind] = [f"Step {alert.step:,}: {alert.what}" for alert in latest]
        texts = {f"alerts/{kind}/text": "\n".join(lines) for kind, lines in new.items()}
        points = {f"alerts/{kind}": count for kind, count in counts.items()}
        self._log(session, "alerts").add(session.global_step, points, texts)
        self._alerts = (session.global_step, counts)
        self._flush()

    def _log(self, session: HookSession, run: str) -> EventWriter:
        if run not in self._logs:
            self._logs[run] = EventWriter(self._folder / run)
            if session.optimizers:
                self._logs[run].drop_from(self._resumed_at + 1)
        return self._logs[run]

    def _flush(self) -> None:
        for log in self._logs.values():
            with _or_warn():
                log.flush()


@contextmanager
def _or_warn() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        warnings.warn(f"{error} Training goes on.", PacelineWarning, stacklevel=2)
