"""Decides at which points a session's state is taken for a checkpoint, and leaves after SIGTERM."""

import logging
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress

from paceline.coordinator.link import RetiredError
from paceline.errors import UsageError
from paceline.protocol import messages as m
from paceline.session.seat import Seat
from paceline.session.sharing import Task
from paceline.session.termination import Termination
from paceline.strategies.base import Unavailable

_log = logging.getLogger("paceline")


class Keeper:
    def __init__(self, seat: Seat, after_save: Callable[[str], None], abandon: Callable[[], None]) -> None:
        self._seat, self._after_save, self._abandon = seat, after_save, abandon
        self._termination = Termination()
        self.requested = False

    def open(self, undo: ExitStack) -> None:
        if self._seat.writer:
            self._termination.install()
            undo.callback(self._termination.remove)
            self._seat.idle = self._leave_if_terminated

    def between_steps(self) -> None:
        """Starts a checkpoint that was asked for."""
        if self._seat.writer is None:
            return
        self._leave_if_terminated()
        if self._seat.link.view.save:  # A server is about to stop, and waits for this.
            self.save_now()
        elif self.requested:
            self.requested = not self._start(anchor=False)
        self.announce()

    def announce(self) -> None:
        for path in self._seat.writer.published() if self._seat.writer else ():
            self._after_save(path)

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

    def _leave_if_terminated(self) -> None:
        if self._termination.requested:
            self._seat.idle = None
            path = self.save_now()
            _log.info("Leaving at step %d after SIGTERM%s", self._seat.step, f"; saved {path}" if path else ".")
            self._abandon()
            raise SystemExit(128 + signal.SIGTERM)
