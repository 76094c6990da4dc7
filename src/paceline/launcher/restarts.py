"""Decides whether, and how soon, a task that died starts again."""

REFILL_SECONDS = 600.0
"""A task regains one restart in this time."""
FIRST_DELAY = 0.5
LONGEST_DELAY = 30.0


class RestartBudget:
    """One task's restarts. A long job outlives any number of kills; a script that always crashes does not."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._left = float(limit)
        self._delay = 0.0
        self._last_time = 0.0
        self._last_step = 0

    def after_death(self, now: float, highest_step: int, *, by_signal: bool) -> float | None:
        """Seconds to wait before the restart, or None if the job should end."""
        self._left = min(self._limit, self._left + (now - self._last_time) / REFILL_SECONDS)
        free = by_signal and highest_step > self._last_step and self._limit > 0
        self._last_time, self._last_step = now, highest_step
        if free or self._left == self._limit:
            self._delay = 0.0
        if free:
            return 0.0
        if self._left < 1:
            return None
        self._left -= 1
        delay, self._delay = self._delay, min(LONGEST_DELAY, max(FIRST_DELAY, 2 * self._delay))
        return delay
