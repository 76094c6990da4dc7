"""Work that the workers who ask for it share piece by piece, such as an evaluation or a save."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

from paceline.protocol import messages as m
from paceline.protocol.exceptions import EvictedError, Terminating, Unavailable
from paceline.protocol.worker.membership import Membership
from paceline.protocol.worker.ports import HostPort, Operation, do
from paceline.protocol.worker.saving import Saving

PieceResult = tuple[bytes, int | None]
"""A piece's state, and the number of pieces if it has come to light."""


class WorkKey(NamedTuple):
    """Names shared work by where the script is, so that those who ask for it at the same point meet."""

    key: str
    lasting: bool
    """A restarted script will come by it again."""


@dataclass
class SharedTask:
    """Each function may raise Unavailable, after which the work is asked for again."""

    signature: str
    merge: Callable[[list[bytes]], Operation[bytes]]
    """Makes the result from all pieces' states, on one worker."""
    prepare: Callable[[], Operation[str]] | None = None
    """Gets the weights, and says which they are. Only workers with the same ones share."""
    work: Callable[[int], Operation[PieceResult]] | None = None
    pieces: int | None = 0
    chief_first: bool = True

    @classmethod
    def of(
        cls, signature: str, merge: Callable[[list[bytes]], bytes], prepare: Callable[[], str] = str,
        work: Callable[[int], PieceResult] | None = None, pieces: int | None = 0, chief_first: bool = True,
    ) -> Self:  # fmt: skip
        """From ordinary functions, which the driver will call."""
        doing = (lambda piece: do(work, piece)) if work else None
        return cls(signature, lambda states: do(merge, states), lambda: do(prepare), doing, pieces, chief_first)


class _NotSaved(Exception):
    """A worker that is leaving could not write its checkpoint."""


class SharedWork:
    """Takes part in shared work, of which the save before leaving is one kind."""

    def __init__(self, membership: Membership, saving: Saving, host: HostPort) -> None:
        self._membership = membership
        self._saving = saving
        self._host = host
        self._point = ""
        self._counts: Counter[str] = Counter()

    def key_for(self, signature: str, hand_fed: bool) -> WorkKey:
        """The same work at the same point gets a new key each time."""
        membership = self._membership
        lasting = membership.point.after and not hand_fed
        point = f"{membership.point.call} {membership.step} {'' if lasting else membership.view.history}"
        if point != self._point:
            self._point, self._counts = point, Counter()
        self._counts[signature] += 1
        return WorkKey(f"{point} {self._counts[signature]} {signature}", lasting)

    def share(self, task: SharedTask, name: WorkKey, interruptible: bool = True) -> Operation[m.Result]:
        """Does the pieces that it is given, until there is a result."""
        membership, version = self._membership, None
        request = m.Work(name.key, membership.step, name.lasting)
        while True:
            try:
                answer = yield from membership.request(request, interruptible and request.result is None)
                if isinstance(answer, m.Result):
                    return answer
                if isinstance(answer, m.WorkItem) and answer.number is None:
                    version = (yield from task.prepare()) if task.prepare else ""
                request = m.Work(name.key, membership.step, name.lasting, version, task.pieces, task.chief_first)
                if isinstance(answer, m.Merge):
                    request.result = yield from task.merge(answer.states)
                elif isinstance(answer, m.WorkItem) and answer.number is not None and task.work:
                    state, pieces = yield from task.work(answer.number)
                    request.finished = (answer.number, state)
                    request.pieces = task.pieces if pieces is None else pieces
            except (EvictedError, Unavailable, Terminating) as interruption:
                yield from self.handle(interruption)
                request = m.Work(name.key, membership.step, name.lasting)

    def handle(self, interruption: EvictedError | Unavailable | Terminating) -> Operation[None]:
        """What every wait does when it is interrupted. If this returns, the wait begins again."""
        if isinstance(interruption, EvictedError):
            yield from self._membership.rejoin()
        elif isinstance(interruption, Terminating):
            yield from self.leave()

    def leave(self) -> Operation[None]:
        """After SIGTERM: saves, and ends the process.

        Of the workers that leave at one step, the first writes. The others stay in case it fails.
        """
        membership, path = self._membership, ""
        with suppress(EvictedError, _NotSaved):
            yield from membership.request(m.Withdraw(self._host.name))
            if membership.view.current:
                name = WorkKey(f"leave {membership.view.history} {membership.view.step}", lasting=False)
                task = SharedTask("leave", self._write, chief_first=False)
                path = (yield from self.share(task, name, interruptible=False)).value.decode()
        yield from do(self._host.exit, path)

    def _write(self, _: list[bytes]) -> Operation[bytes]:
        if path := (yield from self._saving.save_now()):
            return path.encode()
        raise _NotSaved
