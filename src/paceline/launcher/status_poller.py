"""Talks to the coordinator on a thread, so that a dead or frozen one never holds up the supervisor."""

import threading
import time
from collections import deque
from contextlib import suppress
from typing import Self

from paceline.coordinator.remote import pass_strike, report_absent, status
from paceline.coordinator.rpcs import Strike
from paceline.errors import ClusterError
from paceline.protocol.coordinator.status import Status

_ANSWER_SECONDS = 1.0


class StatusPoller:
    """Keeps the job's latest status, and tells the coordinator which workers will not come back."""

    def __init__(self, address: str, interval: float) -> None:
        # Only the thread writes these four.
        self.status: Status | None = None
        """None while the coordinator does not answer."""
        self.last: Status | None = None
        self.last_time = time.monotonic()
        self.highest_step = 0
        self._address = address
        self._interval = interval
        self._lock = threading.Lock()  # guards _unreported
        self._unreported: set[int] = set()
        self._absent: set[int] = set()
        self._strikes: deque[Strike] = deque(maxlen=64)
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._poll, name="paceline-status-poller", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join()

    def absent(self, index: int) -> None:
        """Has the thread tell the coordinator that worker `index` will not come back."""
        self._absent.add(index)
        with self._lock:
            self._unreported.add(index)
        self._wake.set()

    def strike(self, strike: Strike) -> None:
        """Has the thread send a fault of `--chaos` to a worker, through the coordinator."""
        self._strikes.append(strike)
        self._wake.set()

    def coordinator_restarted(self) -> None:
        """Has the thread tell the new coordinator of every absent worker again."""
        with self._lock:
            self._unreported |= self._absent

    def ask_now(self) -> Status | None:
        """Asks on the calling thread, for a decision that is made once and must not miss the latest events."""
        with suppress(ClusterError):  # whatever has the port now is not this job's coordinator
            return status(self._address, _ANSWER_SECONDS)
        return None

    def has_seen_session(self) -> bool:
        """Whether any worker has opened a Session. It asks again, as a short one may have followed the last poll."""
        latest = self.last if self.last and self.last.strategy else self.ask_now()
        return bool(latest and latest.strategy)

    def _poll(self) -> None:
        while not self._closing:
            self._wake.clear()
            self.status = latest = self.ask_now()
            if latest is not None:
                self.last, self.last_time = latest, time.monotonic()
                self.highest_step = max(self.highest_step, latest.global_step)
                with self._lock:
                    unreported, self._unreported = self._unreported, set()
                for index in sorted(unreported):
                    if not self._closing:
                        report_absent(self._address, index)
                while self._strikes and not self._closing and pass_strike(self._address, self._strikes[0]):
                    self._strikes.popleft()
            if not self._closing:
                self._wake.wait(self._interval)
