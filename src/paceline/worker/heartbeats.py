"""Carries a worker's reports of its plan to the coordinator, beside the training."""

import threading
import time

from paceline.coordinator.client import CoordinatorClient
from paceline.errors import PacelineError
from paceline.protocol import messages as m

_SECONDS = 0.1
"""Between the heartbeats of the first rank, which so hears first when the plan is revoked."""
_SECONDS_A_WORKER = 0.04
"""The other ranks take turns, so that the coordinator gets about 25 a second from a job of any size."""
_SECONDS_ALONE = 0.25


class Heartbeats:
    """A thread, from the first report until `close`. A lone process has none, and sends its report when it is due."""

    def __init__(self, client: CoordinatorClient, is_alone: bool) -> None:
        self._client = client
        self._is_alone = is_alone
        self._latest: tuple[m.Heartbeat, m.Group] | None = None
        """The script's thread replaces it, and the other only reads it. With `receipt` it is the other way round."""
        self.receipt: m.Receipt | None = None
        self._due = 0.0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="paceline-heartbeats", daemon=True)

    def leave_report(self, plan: m.Plan, report: m.PlanReport) -> None:
        """It replaces the one before, whether or not that was sent."""
        self._latest = (m.Heartbeat(self._client.name, report), plan.group)
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + (_SECONDS_ALONE if self._is_alone else _SECONDS)
        if self._is_alone:
            self.send_now()
            return
        self._client.discard_probes()
        if self._thread.ident is None and threading.main_thread().is_alive():  # None may start at exit.
            self._thread.start()

    def send_now(self) -> None:
        """On the calling thread, which waits a second at most."""
        if self._latest and self._is_wanted(self._latest[0]):
            deadline = time.monotonic() + 1.0
            self.receipt = self._client.heartbeat(self._latest[0], lambda: time.monotonic() > deadline) or self.receipt

    def close(self) -> None:
        """Ends the thread."""
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()

    def _is_wanted(self, heartbeat: m.Heartbeat) -> bool:
        receipt = self.receipt
        return receipt is None or receipt.plan != heartbeat.report.plan or receipt.is_in_force

    def _run(self) -> None:
        assert self._latest is not None
        group = self._latest[1]
        pause = seconds_between(group) * (group.rank + 1) / group.size
        while not self._closed.wait(pause):
            heartbeat, group = self._latest
            pause = seconds_between(group)
            try:
                if self._is_wanted(heartbeat):
                    self.receipt = self._client.heartbeat(heartbeat, self._closed.is_set)
            except PacelineError:  # The script's thread meets the same error, with its next request.
                self.receipt = m.Receipt(heartbeat.report.plan, is_in_force=False, step=0)


def seconds_between(group: m.Group) -> float:
    """The heartbeats of this rank."""
    return max(4 * _SECONDS, _SECONDS_A_WORKER * group.size) if group.rank else _SECONDS
