"""Knows which workers wait for their peers in an early sum or a vote, since those make no request meanwhile."""

import time

_FORGET_SECONDS = 2.0
_SECONDS_A_WORKER = 0.004
"""In a large group a worker asks more rarely."""


class GroupWaits:
    """The core tells it of each question from such a worker. It is not part of the state machine."""

    def __init__(self) -> None:
        self._waits: dict[str, tuple[float, float]] = {}
        """By worker, and in the order of their latest questions: when it asked, and how long it had waited."""

    def note(self, worker: str, seconds: float) -> None:
        """It has waited so long for one operation."""
        self.forget(worker)
        self._waits[worker] = (time.monotonic(), seconds)

    def forget(self, worker: str) -> None:
        """It has gone on."""
        self._waits.pop(worker, None)

    def waiting(self, workers: int) -> dict[str, tuple[float, float]]:
        """Those of a group of so many that still wait."""
        long_ago = time.monotonic() - max(_FORGET_SECONDS, _SECONDS_A_WORKER * workers)
        while self._waits and next(iter(self._waits.values()))[0] < long_ago:
            del self._waits[next(iter(self._waits))]
        return self._waits

    def is_deadlocked(self, workers: int, seconds: float) -> bool:
        """Whether all have waited so long, which no slow script explains. They cannot reach each other."""
        waits = self.waiting(workers)
        return len(waits) >= workers and all(waited >= seconds for _, waited in reversed(waits.values()))
