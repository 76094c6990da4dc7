"""Tasks that the workers who call them share piece by piece, such as an evaluation or a save."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from paceline.coordinator.link import RetiredError
from paceline.protocol import messages as m
from paceline.session.seat import Seat
from paceline.strategies.base import Unavailable


@dataclass
class Task:
    signature: str
    pieces: int | None
    prepare: Callable[[], str]
    """Gets the weights, and says which they are. Only workers with the same ones share."""
    merge: Callable[[list[bytes]], bytes]
    work: Callable[[int], tuple[bytes, int | None]] = lambda piece: (b"", None)
    """A piece's state, and the number of pieces if it has come to light."""
    chief_first: bool = False


class Sharing:
    """Names each task by where the script is, so that those who call it at the same point meet."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._point = ""
        self._counts: Counter[str] = Counter()

    def name(self, signature: str, hand_fed: bool) -> tuple[str, bool]:
        """The task's key, and whether a restarted script will come by it again."""
        seat = self._seat
        lasting = seat.place.after and not hand_fed
        point = f"{seat.place.call} {seat.step} {'' if lasting else seat.link.view.history}"
        if point != self._point:
            self._point, self._counts = point, Counter()
        self._counts[signature] += 1
        return f"{point} {self._counts[signature]} {signature}", lasting

    def run(self, task: Task, hand_fed: bool) -> m.Result:
        return self.run_as(task, *self.name(task.signature, hand_fed))

    def run_as(self, task: Task, key: str, lasting: bool) -> m.Result:
        seat = self._seat
        request, version = m.Work(key, seat.step, lasting), None
        while True:
            try:
                answer = seat.link.call(request, seat.idle if request.result is None else None)
                if isinstance(answer, m.Result):
                    return answer
                if isinstance(answer, m.Piece) and answer.number is None:
                    version = task.prepare()
                request = m.Work(key, seat.step, lasting, version, task.pieces, task.chief_first)
                if isinstance(answer, m.Merge):
                    request.result = task.merge(answer.states)
                elif isinstance(answer, m.Piece) and answer.number is not None:
                    state, pieces = task.work(answer.number)
                    request.finished, request.pieces = (
                        (answer.number, state),
                        task.pieces if pieces is None else pieces,
                    )
            except (RetiredError, Unavailable) as error:
                if isinstance(error, RetiredError):
                    seat.rejoin()
                request = m.Work(key, seat.step, lasting)
