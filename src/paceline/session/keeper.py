"""Decides at which points a session's state is taken for a checkpoint."""

from contextlib import suppress

from paceline.coordinator.link import RetiredError
from paceline.errors import UsageError
from paceline.protocol import messages as m
from paceline.session.seat import Seat
from paceline.session.sharing import Task
from paceline.strategies.base import Unavailable


class Keeper:
    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self.requested = False

    def between_steps(self) -> None:
        """Starts a checkpoint that was asked for."""
        if self._seat.link.view.save:  # A server is about to stop, and waits for this.
            self.save_now()
        elif self.requested:
            self.requested = not self._start(anchor=False)

    def anchor(self) -> None:
        self._start(anchor=True)

    def save_now(self) -> str:
        """Empty if the state cannot be had just now, as a recovery is under way."""
        seat = self._seat
        if seat.writer is not None and seat.link.view.current:
            with suppress(Unavailable, RetiredError):
                return seat.writer.write(seat.gather().contents(seat.replica.inventory))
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
            seat.writer.start(seat.gather().contents(seat.replica.inventory), anchor)
            return True
        return False
