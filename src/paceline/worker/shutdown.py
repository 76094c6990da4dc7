"""Takes SIGTERM and SIGHUP for a session that saves, and ends its waits so that it can."""

import math
import signal
import threading
import time
import traceback
from contextlib import suppress

from paceline.coordinator.client import CoordinatorClient
from paceline.errors import PacelineError
from paceline.protocol import messages as m
from paceline.protocol.exceptions import Terminating
from paceline.termination import Termination

_GRACE_SECONDS = 2.0
"""For the step in progress to end by itself after SIGTERM. It may be waiting for a worker that hangs."""


class Shutdown:
    """The signal handler only takes note. The worker protocol saves and leaves, on the script's thread."""

    def __init__(self, client: CoordinatorClient, mode: m.Mode, is_alone: bool) -> None:
        self._client = client
        self._mode = mode
        self._is_alone = is_alone
        self._termination = Termination(self._on_signal)
        self._leave_by = math.inf

    @property
    def received(self) -> signal.Signals | None:
        """The first signal, once one has come."""
        return self._termination.received

    @property
    def is_overdue(self) -> bool:
        """The worker must leave now, wherever it is."""
        return time.monotonic() > self._leave_by

    def install(self) -> None:
        """Leaves alone the signals that the script handles itself."""
        self._termination.install()

    def remove(self) -> None:
        """At the session's end."""
        self._termination.remove()
        self._leave_by = math.inf

    def raise_if_overdue(self) -> None:
        """For a wait to call again and again."""
        if self.is_overdue:
            raise Terminating

    def explains(self, error: BaseException | None) -> bool:
        """A signal to the whole process group ends the processes of the script's DataLoader, whose `next` raises."""
        frames = traceback.walk_tb(error.__traceback__) if error and self.received else ()
        return any(frame.f_globals.get("__name__") == "torch.utils.data.dataloader" for frame, _ in frames)

    def exit_if_received(self) -> None:
        """With the status that the signal would have given."""
        if self.received:
            raise SystemExit(128 + self.received)

    def _on_signal(self) -> None:
        self._leave_by = time.monotonic() + _GRACE_SECONDS
        if getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith("torch."):
            signal.signal(signal.SIGCHLD, lambda *_: None)  # It would raise, anywhere, as a DataLoader's process ends.
        if not self._is_alone:
            # Workers that are not in lockstep withdraw at once, so that all of them leave at one step.
            timer = threading.Timer(_GRACE_SECONDS if self._mode.is_lockstep else 0, self._withdraw)
            timer.daemon = True
            timer.start()

    def _withdraw(self) -> None:
        if self._leave_by < math.inf:
            with suppress(PacelineError):
                self._client.rpc(m.Withdraw(self._client.name))
