"""Workers and servers that speak the coordinator's protocol and do no arithmetic.

Each is a generator that yields requests and is sent the replies, so sockets or direct calls can drive it.
"""

from collections.abc import Generator
from dataclasses import dataclass, field

from paceline.protocol import messages as m
from paceline.protocol.journal import Progress

Script = Generator[m.Body, m.Reply, None]

TENSORS = 300
"""Of the model that is pretended, about as many as GPT-2 medium has. Some messages grow with it."""
_AGREED = {f"parameter layers.{number}.weight": "float32 (1024, 1024)" for number in range(TENSORS)}
_RATES = bytes(100 + 3 * TENSORS)
_PRESENT = bytes([1] * TENSORS)
_PIECES_EACH = 2


@dataclass
class Plan:
    """The job, and what its workers have seen of it."""

    workers: int
    servers: int
    mode: m.Mode
    directory: str | None = None
    steps_each: int = 2**30
    """In a `batches` call."""
    calls: int = 1
    sessions: int = 1
    lookahead: int = 2
    by_files: bool = False
    evaluates: bool = False
    stopping: bool = False
    """Set it to have worker 0 request a stop."""
    step: int = 0
    contributors: set[int] = field(default_factory=set)
    """The workers of which a gradient has been applied."""

    @property
    def reading(self) -> m.Reading:
        batch = 1 if self.mode.quorum == 1 or self.mode.period else self.workers
        length = self.workers * (1 if self.by_files else self.steps_each * (self.mode.period or 1))
        return m.Reading("data", "", length, batch, 1, self.lookahead, self.by_files)


def server(plan: Plan, index: int) -> Script:
    reply = yield m.Hello("ps", index, plan.workers, plan.servers, address=f"127.0.0.1:{index}")
    applied = reply.view.index
    while isinstance(records := (yield m.Fetch(applied)).body, m.Records):
        applied = records.first + len(records.records) - 1


def worker(plan: Plan, index: int) -> Script:
    """It gives no process id, so the coordinator takes it for a worker on another host."""
    _expect((yield m.Hello("worker", index, plan.workers, plan.servers, host=f"host-{index}")).body, m.Ok)
    for session in range(plan.sessions):
        yield from _Session(plan, index).run(session)
    yield m.Bye(finished=True)


def _expect(answer: m.Answer, kind: type) -> None:
    if not isinstance(answer, kind):
        raise RuntimeError(f"A simulated worker cannot follow the answer {answer}.")


class _Session:
    def __init__(self, plan: Plan, index: int) -> None:
        self._plan, self._index, self._view, self._gradients = plan, index, m.View(), 0

    def run(self, session: int) -> Script:
        plan = self._plan
        terms = m.Terms(plan.mode, _AGREED, directory=plan.directory)
        opened = yield from self._call(m.Open(session, terms, home=plan.directory, remembers=True))
        _expect(opened, m.Opened)
        if not opened.replaying:
            yield from self._wait(m.START, "look")
        for call in range(1, plan.calls + 1):
            yield from self._batches(m.Place(call, False))
            if plan.evaluates:
                yield from self._evaluate(f"{call} evaluation")
        yield from self._wait(m.END, "close")

    def _batches(self, place: m.Place) -> Script:
        plan, deal, details = self._plan, None, {}
        while isinstance(deal := deal or (yield from self._wait(place, "batch", plan.reading, **details)), m.Deal):
            if plan.by_files and deal.offset >= plan.steps_each:
                deal, details = None, {"passed": deal.number}
                continue
            if plan.stopping and self._index == 0:
                yield from self._call(m.Stop())
            deal, details = (yield from self._step(place, deal)), {}
        _expect(deal, m.End)

    def _step(self, place: m.Place, deal: m.Deal) -> Generator[m.Body, m.Reply, m.Deal | None]:
        plan, view = self._plan, self._view
        self._gradients += 1
        ready = m.Ready(self._gradients, place, deal.number, (0,), view.updates[0], 1.0, 0.5, 1, rates=_RATES)
        ready.used = 1 if plan.by_files else None
        if view.roster:
            ready.era, ready.roster, ready.squares = view.roster.era, view.roster.version, 1.0
        else:
            ready.present = _PRESENT
        answer = m.Again()
        while isinstance(answer, m.Again):
            if isinstance(answer := (yield from self._call(ready)), m.Reduce):
                answer = yield from self._call(m.Vote(answer.round, 1.0))
        _expect(answer, m.Decision)
        if answer.reason is None:
            plan.step = max(plan.step, self._view.step)
            plan.contributors.add(self._index)
        return answer.deal

    def _evaluate(self, key: str) -> Script:
        step, pieces, details = self._view.step, _PIECES_EACH * self._plan.workers, {}
        while True:
            match (yield from self._call(m.Work(key, step, True, "weights", pieces, **details))):
                case m.Piece(number=number):
                    details = {"finished": (number, b"state")}
                case m.Merge():
                    details = {"result": b"scores"}
                case answer:
                    return _expect(answer, m.Result)

    def _wait(
        self, place: m.Place, wants: str, reading: m.Reading | None = None, **details: int
    ) -> Generator[m.Body, m.Reply, m.Answer]:
        while True:
            answer, details = (yield from self._call(m.Next(place, wants, reading, **details))), {}
            match answer:
                case m.Restore():
                    yield from self._call(m.Restored(answer.ticket, Progress(updates=[0])))
                case m.Share() | m.CatchUp() | m.Hold():
                    details = {"done": answer.ticket}
                case m.Reduce():
                    yield from self._call(m.Vote(answer.round, 1.0))
                case m.Conclude():
                    return (yield from self._call(m.Finish("")))
                case _:
                    _expect(answer, m.Deal | m.End | m.Ok | m.Closed)
                    return answer

    def _call(self, body: m.Body) -> Generator[m.Body, m.Reply, m.Answer]:
        reply = yield body
        self._view = reply.view or self._view
        return reply.body
