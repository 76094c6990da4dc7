"""Says when something that recurs is due."""

import math
import time

from paceline.errors import UsageError


def positive(name: str, value: object, whole: bool = True, least: int = 1) -> None:
    """Raises UsageError unless `value` is None, an int from `least`, or without `whole` any number above 0."""
    if value is None:
        return
    if (
        isinstance(value, bool)
        or not isinstance(value, int if whole else int | float)
        or not (value >= least if whole else 0 < value < math.inf)
    ):
        raise UsageError(f"{name} is {value!r}. Use {f'an int from {least}' if whole else 'a number above 0'}.")


class Timer:
    """Due when the global step passes a multiple of `every_steps`, or `every_seconds` after it last was."""

    def __init__(self, every_steps: int | None, every_seconds: float | None) -> None:
        positive("every_steps", every_steps)
        positive("every_seconds", every_seconds, whole=False)
        self._steps = every_steps
        self._seconds = every_seconds
        self.start(0)

    def start(self, step: int) -> None:
        """Counts steps and seconds from `step` and from now."""
        self._step, self._started_at, self._time = step, step, time.monotonic()

    def is_near(self, step: int, seconds: float) -> bool:
        """Whether it will be due within `seconds`, at the pace since it last was, or else at the next step."""
        elapsed = time.monotonic() - self._time
        if self._seconds is not None and self._seconds - elapsed <= seconds:
            return True
        left = self._steps - step % self._steps if self._steps else math.inf
        return left == 1 or left * elapsed <= seconds * (step - self._started_at)

    def would_be_due(self, step: int, now: float) -> bool:
        """At that step, and that time of the monotonic clock."""
        # An asynchronous worker sees only some steps, and a rollback takes the step back.
        passed = self._steps is not None and step // self._steps > self._step // self._steps
        return passed or (self._seconds is not None and now - self._time >= self._seconds)

    def is_due(self, step: int, now: float | None = None) -> bool:
        """Whether it is due at `step`. If so, its next interval starts."""
        is_due, self._step = self.would_be_due(step, now or time.monotonic()), step
        if is_due:
            self.start(step)
        return is_due
