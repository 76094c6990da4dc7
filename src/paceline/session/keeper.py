"""Decides at which points a session's state is taken for a checkpoint, and leaves after SIGTERM or SIGHUP."""

import logging
import math
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress

from paceline.coordinator.link import RetiredError
from paceline.errors import PacelineError, UsageError
from paceline.protocol import messages as m
from paceline.session.seat import Seat
from paceline.session.sharing import Sharing, Task
from paceline.strategies.base import Unavailable
from paceline.termination import Termination

_log = logging.getLogger("paceline")
_GRACE_SECONDS = 2.0
"""For the step in progress to end by itself after SIGTERM. It may be waiting for a worker that hangs."""


class _NotSaved(Exception):
    pass


class Keeper:
    def __init__(
        self, seat: Seat, sharing: Sharing, after_save: Callable[[str], None], abandon: Callable[[], None]
    ) -> None:
        self._seat, self._sharing, self._after_save, self._abandon = seat, sharing, after_save, abandon
        self._termination = Termination(self._on_signal)
        self._leave_by = math.inf
        self.requested = False

    def open(self, undo: ExitStack) -> None:
        if self._seat.writer:
            self._termination.install()
            undo.callback(self._termination.remove)
            self._seat.idle = self._leave_if_overdue

    def between_steps(self) -> None:
        """Starts a checkpoint that was asked for."""
        if self._seat.writer is None:
            return
        if self._termination.received and self._seat.link.view.current:
            self._leave()
        self._leave_if_overdue()
        if self._seat.link.view.save:  # A server is about to stop, and waits for this.
            self._start(anchor=False)
            self._seat.writer.wait()
        elif self.requested:
            self.requested = not self._start(anchor=False)
        self.announce()

    def announce(self) -> None:
        for path in self._seat.writer.published() if self._seat.writer else ():
            self._after_save(path)

    def on_error(self, error: BaseException | None) -> None:
        """A signal to the whole process group ends the processes of the script's DataLoader, whose `next` raises."""
        if error and self._termination.received:
            modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
            if "torch.utils.data.dataloader" in modules:
                self._leave()

    def exit_if_terminated(self) -> None:
        if self._termination.received:
            raise SystemExit(128 + self._termination.received)

    def anchor(self) -> None:
        self._start(anchor=True)

    def save_now(self) -> str:
        """Empty if the state cannot be had just now, as a recovery is under way."""
        seat = self._seat
        if seat.writer is not None and seat.link.view.current:
            with suppress(Unavailable, RetiredError):
                return seat.writer.write(seat.gather()().contents(seat.replica.inventory))
        return ""

    def task(self) -> Task:
        """`Session.save`, of which any number of callers make one checkpoint."""
        seat, closed, replaying = self._seat, list[m.Closed](), False
        if seat.writer is None:
            raise UsageError('There is nowhere to save. Give the Session a directory="runs/name" and an optimizer.')

        def prepare() -> str:
            nonlocal replaying
            if isinstance(answer := seat.wait("look"), m.Closed):
                closed.append(answer)
            replaying = not seat.link.view.current
            return ""

        def merge(_: list[bytes]) -> bytes:
            if closed:
                return seat.store.reach(closed[0].where).encode()
            if replaying:  # The call is long past, and the state of now is not this worker's to save.
                return (seat.writer.newest() if seat.writer else "").encode()
            if path := self.save_now():
                return path.encode()
            raise Unavailable

        return Task("save", 0, prepare, merge, chief_first=True)

    def _start(self, anchor: bool) -> bool:
        seat = self._seat
        assert seat.writer is not None
        seat.writer.wait()  # First, so that there are never two copies.
        with suppress(Unavailable):
            fetch = seat.gather()
            whole = fetch() if anchor else None  # The job may have to go back to an anchor at once.
            seat.writer.start(lambda: (whole or fetch()).contents(seat.replica.inventory), anchor)
            return True
        return False

    def _on_signal(self) -> None:
        self._leave_by, mode = time.monotonic() + _GRACE_SECONDS, self._seat.terms.mode
        if getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith("torch."):
            signal.signal(signal.SIGCHLD, lambda *_: None)  # It would raise, anywhere, as a DataLoader's process ends.
        if self._seat.engine.context.cluster.coordinator and not mode.ranks:
            # Workers that are not in lockstep withdraw at once, so that all of them leave at one step.
            timer = threading.Timer(_GRACE_SECONDS if mode.quorum is None else 0, self._withdraw)
            timer.daemon = True
            timer.start()

    def _withdraw(self) -> None:
        if self._seat.idle:
            with suppress(PacelineError):
                self._seat.link.errand(m.Withdraw(self._seat.link.name))

    def _leave_if_overdue(self) -> None:
        if time.monotonic() > self._leave_by:
            self._leave()

    def _leave(self) -> None:
        seat, received, path = self._seat, self._termination.received, ""
        assert received is not None
        seat.idle = None
        with suppress(RetiredError, _NotSaved):
            path = self._save_once()
        self._abandon()
        _log.info(
            "Leaving at step %d after %s%s", seat.link.view.step, received.name, f"; saved {path}" if path else "."
        )
        self.exit_if_terminated()

    def _save_once(self) -> str:
        """Of the workers that leave at one step, the first writes. The others stay in case it fails."""

        def write(_: list[bytes]) -> bytes:
            if path := self.save_now():
                return path.encode()
            raise _NotSaved

        link = self._seat.link
        link.call(m.Withdraw(link.name))
        if not link.view.current:
            return ""
        key = f"leave {link.view.history} {link.view.step}"
        return self._sharing.run_as(Task("leave", 0, lambda: "", write), key, lasting=False).value.decode()
