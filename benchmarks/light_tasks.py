"""Workers and servers that speak the coordinator's protocol and do no arithmetic.

Each is a generator that yields requests and is sent the replies, so sockets or direct calls can drive it.
"""

from collections.abc import Generator
from dataclasses import dataclass, field

from msgspec import structs

from paceline.protocol import messages as m
from paceline.protocol.journal import Progress
from paceline.protocol.worker.planner import RECORDERS, Planner


@dataclass
class Reported:
    """A request that carries a plan's report."""

    body: m.RequestBody
    report: m.PlanReport


@dataclass
class UnderPlan:
    """In place of a request: the worker trains under this plan. It is sent a PlanEnd."""

    plan: m.Plan
    assignment: m.Assignment


@dataclass
class PlanEnd:
    """How far the plan has come, and whether a death has ended it or the coordinator's wish."""

    report: m.PlanReport
    is_broken: bool


class LightGroup:
    """Stands for all workers' sums and votes under one plan. One of them decides the steps, with the real code."""

    def __init__(self, first: UnderPlan, mode: m.Mode) -> None:
        self.size = first.plan.group.size
        self._planner = Planner(first.plan, first.assignment, m.SessionSpec(mode, {}))
        self._assignment = first.assignment
        self.view = m.View()

    def step(self, seconds: float) -> None:
        planner = self._planner
        ready = m.Ready(0, planner.plan.point, self._assignment.number, (0,), 0, 1.0, 0.5, 1, 1.0, _RATES)
        ready.present, ready.spent = _PRESENT, (0.0, seconds, 0.0, 0.0)
        self._assignment = planner.conclude(planner.ballot(ready), self.view).assignment
        self.view = planner.view_after(self.view)

    def report(self, rank: int) -> m.PlanReport:
        report = self._planner.report
        return report if rank < RECORDERS else structs.replace(report, records=())

    def note_receipt(self, receipt: m.Receipt) -> None:
        self._planner.note_recorded(receipt.step)


Script = Generator[m.RequestBody | Reported | UnderPlan, m.Reply | PlanEnd, None]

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
    takes_plans: bool = False
    """Otherwise every step goes through the coordinator, as in a job that is never steady."""
    stopping: bool = False
    """Set it to have worker 0 request a stop."""
    step: int = 0
    contributors: set[int] = field(default_factory=set)
    """The workers of which a gradient has been applied."""

    @property
    def data_spec(self) -> m.DataSpec:
        """The arguments of each `batches` call, with enough data for `steps_each` steps."""
        batch = 1 if self.mode.quorum == 1 or self.mode.is_local else self.workers
        length = self.workers * (1 if self.by_files else self.steps_each * (self.mode.period or 1))
        return m.DataSpec("data", "", length, batch, 1, self.lookahead, self.by_files)


def server(plan: Plan, index: int) -> Script:
    """Acknowledges the log's records until it is told to exit."""
    reply = yield m.Hello("ps", index, plan.workers, plan.servers, address=f"127.0.0.1:{index}")
    applied = reply.view.index
    while isinstance(records := (yield m.FetchLog(applied)).body, m.Records):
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
    """One light worker's way through one session."""

    def __init__(self, plan: Plan, index: int) -> None:
        self._plan = plan
        self._index = index
        self._view = m.View()
        self._gradients = 0
        self._report: m.PlanReport | None = None
        self._summed_in = self._broken = 0

    def run(self, session: int) -> Script:
        plan = self._plan
        spec = m.SessionSpec(plan.mode, _AGREED, directory=plan.directory)
        opened = yield from self._call(m.Open(session, spec, directory=plan.directory, keeps_journal=True))
        _expect(opened, m.Opened)
        if not opened.replaying:
            yield from self._wait(m.START, "look")
        for call in range(1, plan.calls + 1):
            yield from self._batches(m.ProgramPoint(call, False))
            if plan.evaluates:
                yield from self._evaluate(f"{call} evaluation")
        yield from self._wait(m.END, "close")

    def _batches(self, point: m.ProgramPoint) -> Script:
        plan, assignment, details = self._plan, None, {}
        while isinstance(
            assignment := assignment or (yield from self._wait(point, "batch", plan.data_spec, **details)), m.Assignment
        ):
            if plan.by_files and assignment.offset >= plan.steps_each:
                assignment, details = None, {"passed": assignment.number}
                continue
            if plan.stopping and self._index == 0:
                yield from self._call(m.Stop())
            assignment, details = (yield from self._step(point, assignment)), {}
            if plan.takes_plans and self._view.plan and assignment:
                assignment = yield from self._follow(self._view.plan, assignment)
        _expect(assignment, m.End)

    def _follow(self, plan: m.Plan, first: m.Assignment) -> Generator[UnderPlan, PlanEnd, m.Assignment]:
        """Gives the assignment whose gradient goes to the coordinator."""
        end = yield UnderPlan(plan, first)
        self._report = end.report
        self._summed_in, self._broken = (0, plan.group.number) if end.is_broken else (plan.group.number, 0)
        return structs.replace(first, number=m.lease_number(first.number, end.report.standing.batches))

    def _step(
        self, point: m.ProgramPoint, assignment: m.Assignment
    ) -> Generator[m.RequestBody, m.Reply, m.Assignment | None]:
        plan, view = self._plan, self._view
        self._gradients += 1
        ready = m.Ready(self._gradients, point, assignment.number, (0,), view.updates[0], 1.0, 0.5, 1, rates=_RATES)
        ready.used = 1 if plan.by_files else None
        if view.shard_map:
            ready.generation, ready.shard_map, ready.squares = view.shard_map.generation, view.shard_map.version, 1.0
        else:
            ready.present, ready.summed_in, ready.broken_group = _PRESENT, self._summed_in, self._broken
            self._summed_in = self._broken = 0
        answer = m.Resend()
        while isinstance(answer, m.Resend):
            if isinstance(answer := (yield from self._call(ready)), m.Reduce):
                answer = yield from self._call(m.Vote(answer.round, 1.0))
        _expect(answer, m.Decision)
        if answer.reason is None:
            plan.step = max(plan.step, self._view.step)
            plan.contributors.add(self._index)
        return answer.assignment

    def _evaluate(self, key: str) -> Script:
        step, pieces, details = self._view.step, _PIECES_EACH * self._plan.workers, {}
        while True:
            match (yield from self._call(m.Work(key, step, True, "weights", pieces, **details))):
                case m.WorkItem(number=number):
                    details = {"finished": (number, b"state")}
                case m.Merge():
                    details = {"result": b"scores"}
                case answer:
                    return _expect(answer, m.Result)

    def _wait(
        self, point: m.ProgramPoint, wants: str, data_spec: m.DataSpec | None = None, **details: int
    ) -> Generator[m.RequestBody, m.Reply, m.Answer]:
        while True:
            answer, details = (yield from self._call(m.Next(point, wants, data_spec, **details))), {}
            match answer:
                case m.Initialize():
                    yield from self._call(m.Initialized(answer.command_id, Progress(updates=[0])))
                case m.SendState():
                    yield from self._call(m.StateOffered(answer.command_id, "nowhere"))
                case m.LoadState(relays=True):
                    yield from self._call(m.StateOffered(answer.transfer, "nowhere"))
                    details = {"done": answer.command_id}
                case m.LoadState() | m.CopyServerState():
                    details = {"done": answer.command_id}
                case m.Reduce():
                    yield from self._call(m.Vote(answer.round, 1.0))
                case m.Finalize():
                    return (yield from self._call(m.Finish("")))
                case _:
                    _expect(answer, m.Assignment | m.End | m.Ok | m.Closed)
                    return answer

    def _call(self, body: m.RequestBody) -> Generator[m.RequestBody, m.Reply, m.Answer]:
        report, self._report = self._report, None
        reply = yield Reported(body, report) if report else body
        self._view = reply.view or self._view
        return reply.body
