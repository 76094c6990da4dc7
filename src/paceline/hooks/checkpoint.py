"""The hook that decides when to save. A session with a directory always has one."""

import time

from paceline.errors import UsageError
from paceline.hooks.base import Hook, HookSession
from paceline.step.result import Step
from paceline.storage.retention import Retention
from paceline.timer import Timer

_NOTICE_SECONDS = 5.0


class Checkpoint(Hook):
    """Saves in the background every so many steps or seconds (600 s by default), and at the end.

    The newest `keep` stay, all with None; and one for each `keep_every_hours` besides. Between two whole checkpoints
    come so many `deltas`, which have only those rows of tables that have changed.
    """

    chief_only = True

    def __init__(
        self,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        keep: int | None = 5,
        keep_every_hours: float | None = None,
        deltas: int = 0,
    ) -> None:
        self._timer = Timer(every_steps, 600.0 if every_steps is None and every_seconds is None else every_seconds)
        self.retention = Retention(keep, keep_every_hours, deltas)
        self._has_announced = False
        self._step_began = 0.0

    def begin(self, session: HookSession) -> None:
        self._timer.start(session.global_step)

    def before_step(self, session: HookSession) -> None:
        self._step_began = time.monotonic()  # By this time it is known beforehand whether a checkpoint follows.
        if self._timer.would_be_due(session.global_step + 1, self._step_began):
            session.expect_save(after_this_step=True)

    def after_step(self, session: HookSession, step: Step) -> None:
        if step.applied and self._timer.is_due(step.global_step, self._step_began):
            session.request_save()
            self._has_announced = False
        elif step.applied and not self._has_announced and self._timer.is_near(step.global_step, _NOTICE_SECONDS):
            session.expect_save()
            self._has_announced = True


def with_checkpoint(hooks: list[Hook], has_directory: bool) -> tuple[list[Hook], Retention]:
    """`hooks` with a default `Checkpoint` if a directory needs one, and the rule for which checkpoints stay."""
    given = [hook for hook in hooks if isinstance(hook, Checkpoint)]
    if given and not has_directory:
        raise UsageError('The Checkpoint hook has nowhere to save. Give the Session a directory="runs/name".')
    if len({hook.retention for hook in given}) > 1:
        raise UsageError("Two Checkpoint hooks keep different checkpoints. Use one: it takes both steps and seconds.")
    if given or not has_directory:
        return hooks, given[0].retention if given else Retention()
    return [*hooks, Checkpoint()], Retention()
