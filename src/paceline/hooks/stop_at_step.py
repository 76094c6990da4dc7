"""Ends training at an exact global step."""

from typing import Any

from paceline.errors import UsageError
from paceline.hooks.base import Hook, HookSession
from paceline.timer import positive


class StopAtStep(Hook):
    """Stops at `last_step`, or `num_steps` after the step at which the run started or last finished.

    The coordinator enforces it, so no worker takes a step too many, under any strategy.
    """

    def __init__(self, last_step: int | None = None, num_steps: int | None = None) -> None:
        if (last_step is None) == (num_steps is None):
            raise UsageError("StopAtStep takes exactly one of last_step and num_steps.")
        positive("last_step", last_step, least=0)
        positive("num_steps", num_steps, least=0)
        self._last_step = last_step
        self._num_steps = num_steps
        self._counted_from: int | None = None

    def begin(self, session: HookSession) -> None:
        if self._num_steps is not None:
            self._counted_from = session.global_step if self._counted_from is None else self._counted_from
            self._last_step = self._counted_from + self._num_steps
        assert self._last_step is not None
        session.request_stop(at_step=self._last_step)

    def end(self, session: HookSession) -> None:
        self._counted_from = None

    def state_dict(self) -> dict[str, Any]:
        """So that a restart does not count `num_steps` again."""
        return {} if self._num_steps is None else {"counted_from": self._counted_from}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._counted_from = state["counted_from"]
