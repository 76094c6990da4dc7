"""Under Hybrid: a worker's own collective operations, which it asks for again if a peer is lost in one."""

from collections.abc import Callable
from typing import TypeVar

from paceline.errors import JobError
from paceline.protocol import messages as m
from paceline.protocol.exceptions import EvictedError, GroupBroken, Unavailable
from paceline.protocol.worker.membership import Membership
from paceline.protocol.worker.ports import Operation, do
from paceline.protocol.worker.saving import Saving
from paceline.protocol.worker.work import SharedWork

_T = TypeVar("_T")


class CollectiveOperations:
    """`on_closed` takes the session's final state. Other workers' operations are served by `Membership.request`."""

    def __init__(
        self,
        membership: Membership,
        saving: Saving,
        work: SharedWork,
        on_closed: Callable[[m.Closed], Operation[None]],
    ) -> None:
        self._membership = membership
        self._saving = saving
        self._work = work
        self._on_closed = on_closed

    def run(self, request: m.CollectiveRequest, work: Callable[[m.RunCollective], _T]) -> Operation[_T]:
        """Waits until all can take part, and does `work`. Raises Unavailable if it has lost its purpose."""
        membership = self._membership
        while True:
            try:
                answer = yield from membership.request(request)
                if isinstance(answer, m.SaveAndEnd):
                    yield from self.save_and_end(answer)
                if isinstance(answer, m.Closed):
                    yield from self._on_closed(answer)
                if isinstance(answer, m.Resend) and request.purpose == "script":  # Only SIGTERM ends such a wait.
                    yield from self._work.leave()
                if not isinstance(answer, m.RunCollective):
                    raise Unavailable
                try:
                    return (yield from do(work, answer))
                except GroupBroken as broken:
                    yield from membership.request(m.OperationFailed(answer.number, str(broken)))
            except EvictedError:
                yield from membership.rejoin()
            if request.purpose == "update":
                raise Unavailable

    def announce_pieces(self) -> Operation[None]:
        """Within the operation that has distributed the model."""
        try:
            yield from self._membership.request(m.HoldsPieces())
        except EvictedError:
            raise GroupBroken("The job has gone on without this worker.") from None

    def save_and_end(self, command: m.SaveAndEnd) -> Operation[None]:
        """It always raises."""
        path = yield from self._saving.save_now()
        saved = f"The survivors have saved step {self._membership.view.step} as {path}. " if path else ""
        error = JobError(f"{command.cause} {saved}Start the job again; it resumes on any layout.")
        raise (yield from self._membership.fail(error)) or error
