"""How far one call of `Estimator.train` goes, also when it is the restart of a call that was cut short."""

import logging
import os
import sys
from dataclasses import asdict, dataclass
from typing import Any

from paceline.errors import UsageError
from paceline.hooks.base import Hook
from paceline.session.session import Session
from paceline.timer import positive

_log = logging.getLogger("paceline")


@dataclass(frozen=True)
class Goal:
    """The limits that one training call was given. None is no limit."""

    epochs: int | None
    steps: int | None
    max_steps: int | None

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            positive(name, value)
        if self.steps is not None and self.max_steps is not None:
            raise UsageError("Give `steps`, which are additional, or `max_steps`, which is absolute, but not both.")

    @property
    def is_open(self) -> bool:
        """Whether no limit was given."""
        return self == Goal(None, None, None)


@dataclass
class _Unfinished:
    """The record of a `train` call that has begun and not ended, by which its restart finds its goal."""

    script: str
    call: int
    steps: int | None
    first_step: int


class StopAtGoal(Hook):
    """Stops at the goal's step. Its state is the call under way, so a checkpoint tells a restart from a new call."""

    def __init__(self, goal: Goal, call: int) -> None:
        """`call` counts this process's training calls on the directory."""
        self._goal = goal
        self._call = call
        self._script = os.path.basename(getattr(sys.modules["__main__"], "__file__", None) or "")
        self._unfinished: _Unfinished | None = None
        self._is_past = False

    def begin(self, session: Session) -> None:
        cut = self._unfinished
        steps = self._goal.steps
        if cut and self._script and cut.script == self._script and cut.call > self._call:
            self._is_past = True
            if session.is_chief:
                _log.info(
                    "%s was cut short in its training call %d, so call %d is done already.",
                    self._script, cut.call, self._call,
                )  # fmt: skip
            session.request_stop()
            return
        first_step = cut.first_step if cut and cut.steps == steps else session.global_step
        self._unfinished = _Unfinished(self._script, self._call, steps, first_step)
        if last_step := self._goal.max_steps if steps is None else first_step + steps:
            session.request_stop(at_step=last_step)

    def end(self, session: Session) -> None:
        if not self._is_past:
            self._unfinished = None

    def state_dict(self) -> dict[str, Any]:
        return {"unfinished": asdict(self._unfinished) if self._unfinished else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unfinished = _Unfinished(**state["unfinished"]) if state["unfinished"] else None
