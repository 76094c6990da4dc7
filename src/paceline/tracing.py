"""Times what this task is doing. It is always in one phase, and a change costs one reading of the clock."""

import time
from collections import defaultdict, deque

MAX_SPANS = 200_000
Span = tuple[str, float, float]
"""A phase, and when it began and ended, by `time.perf_counter`."""


class Phases:
    """The time that this task has spent in each phase, for its metrics and the profiler.

    Only the task's main loop changes the phase.
    """

    def __init__(self) -> None:
        self._phase = "start"
        self._since = time.perf_counter()
        self._spans: deque[Span] | None = None
        self._totals: defaultdict[str, float] = defaultdict(float)

    @property
    def elapsed(self) -> float:
        """Seconds in the present phase."""
        return time.perf_counter() - self._since

    def enter(self, phase: str) -> str:
        """Starts `phase`, and returns the one that this ends."""
        ended, now = self._phase, time.perf_counter()
        self._totals[ended] += now - self._since
        if self._spans is not None:
            self._spans.append((ended, self._since, now))
        self._phase, self._since = phase, now
        return ended

    def restart(self) -> None:
        """Goes on in the same phase, with `elapsed` at 0."""
        self.enter(self._phase)

    def spent(self) -> tuple[float, float, float, float]:
        """Seconds on data, computing, exchanging and waiting, since the last call."""
        self.enter(self._phase)
        totals, self._totals = self._totals, defaultdict(float)
        return totals["data"], totals["compute"], totals["exchange"], totals["wait"]

    def record(self) -> None:
        """Keeps each phase's start and end from now until `take`, up to the last `MAX_SPANS`."""
        if self._spans is None:
            self.enter(self._phase)
            self._spans = deque(maxlen=MAX_SPANS)

    def take(self) -> list[Span] | None:
        """Ends the recording and returns its spans, or None if there was no recording."""
        self.enter(self._phase)
        spans, self._spans = self._spans, None
        return None if spans is None else list(spans)


phases = Phases()
