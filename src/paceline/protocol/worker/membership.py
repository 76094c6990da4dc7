"""A worker's standing in a session: its state, its view, its point in the script, and its way back after eviction."""

from contextlib import suppress
from enum import Enum
from functools import partial

from msgspec import structs

from paceline.errors import PacelineError, public_name
from paceline.protocol import messages as m
from paceline.protocol.exceptions import EvictedError, GroupBroken
from paceline.protocol.journal import Progress
from paceline.protocol.worker.planner import Planner
from paceline.protocol.worker.ports import Operation, Ports, do


class WorkerState(Enum):
    """Eviction leads from any state to JOINING. Every other change follows from an answer, in `_state_after`."""

    JOINING = "It has asked to open the session."
    REPLAYING = "It is a member without the job's state, and its calls are answered from the journal."
    SYNCING = "It is getting the job's state, or has fallen behind and is about to."
    ACTIVE = "It has the job's state, and its gradients count."
    CLOSED = "The session has ended."


def _state_after(state: WorkerState, answer: m.Answer, view: m.View) -> WorkerState:
    if state is WorkerState.CLOSED or isinstance(answer, m.Closed):
        return WorkerState.CLOSED
    if view.current:
        return WorkerState.ACTIVE
    if state in (WorkerState.ACTIVE, WorkerState.SYNCING) or isinstance(answer, m.Initialize | m.LoadState):
        return WorkerState.SYNCING
    return WorkerState.REPLAYING


class Membership:
    """Every request of the other parts of the protocol goes through this."""

    def __init__(self, opening: m.Open, ports: Ports) -> None:
        self._opening = opening
        self._ports = ports
        self.spec = opening.spec
        self.state = WorkerState.JOINING
        self.view = m.View()
        self.point = m.START
        self.step = 0
        """The global step as the script should see it; during a replay, as it was then."""
        self.synced_step: int | None = None
        """The last step at which this worker had the session's state; None while it has only its own."""
        self.loads = 0
        """How often its state was replaced, which makes a gradient in the making worthless."""
        self.follows: m.LoopPosition | None = None
        self.loop_exit: m.LoopExit | None = None
        self.ran_ahead = False
        """These three are for the coordinator, as in Next."""
        self._journal: Progress | None = None
        self.planner: Planner | None = None
        """Of the latest plan, which may be over."""
        self._confirmed: m.PlanReport | None = None
        """The plan's last report, once the coordinator has answered it."""
        self._is_void = False
        """Its state is from a step that the job has redone, or its weights are not the other workers'."""

    @property
    def name(self) -> str:
        """This incarnation."""
        return self._ports.host.name

    @property
    def report(self) -> m.PlanReport | None:
        """What goes with the next request."""
        report = self.planner.report if self.planner else None
        return None if report is self._confirmed else report

    def request(self, body: m.RequestBody, interruptible: bool = False) -> Operation[m.Answer]:
        """Raises EvictedError, or the error with which the coordinator refused."""
        while True:
            # The answer may be an operation that the other workers of a cut model have begun, so it must be heard.
            becomes_current = isinstance(body, m.Next) and bool(body.done)
            must_hear = self.spec.mode.is_sharded and (self.view.current or becomes_current)
            if interruptible and must_hear:
                yield from do(self._ports.host.raise_if_overdue)
            report = self.report
            reply: m.Reply = yield partial(self._ports.host.exchange, body, interruptible and not must_hear, report)
            if view := reply.view:
                if self.planner and report:
                    self._note_answered(self.planner, view)
                self.view = view
                self.state = _state_after(self.state, reply.body, view)
                if view.delta:
                    self._journal = view.delta.applied_to(self._journal)
            if isinstance(reply.body, m.HashWeights):
                compared = yield from self._send_hashes(reply.body)
                if isinstance(body, m.Compare | m.WeightHashes):
                    return compared
                continue
            if not isinstance(reply.body, m.RunCollective) or reply.body.is_own:
                return reply.answer()
            try:
                yield from do(self._ports.backend.run_collective, reply.body)
            except GroupBroken as broken:
                yield from self.request(m.OperationFailed(reply.body.number, str(broken)))
            else:
                if reply.body.job == m.CONNECT:
                    yield from self.request(m.Connected(reply.body.number))

    def call(self, body: m.RequestBody) -> Operation[m.Answer]:
        """For a request that means the same from a new incarnation: it joins again if it has to."""
        while True:
            try:
                return (yield from self.request(body))
            except EvictedError:
                yield from self.rejoin()

    def rejoin(self, lost: m.FurtherUpdate | None = None) -> Operation[None]:
        """Opens the session under a new name. It brings its copy of the journal, in case the coordinator has none.

        In that copy, the batch of a further update that was `lost` is still to be finished.
        """
        yield from do(self._ports.backend.close)
        view, journal = self.view, self._journal
        if self.planner and self.leave_plan() and journal:
            self.planner.write(journal)
        is_synced = journal is not None and view.current and self.has_state_of(journal.step)
        if lost and journal and journal.calls and journal.calls[-1].ledger.unfinished != (lost.span, lost.done):
            journal.calls[-1].ledger.give_back_unfinished(lost.span, lost.done)
        copy = m.JournalCopy(view.history, view.stop_at, journal if is_synced else None)
        while True:
            self.state, self.view, self._journal = WorkerState.JOINING, m.View(), None
            with suppress(EvictedError):
                yield from do(self._ports.host.enter)
                opened = yield from self.request(structs.replace(self._opening, journal_copy=copy))
                self._is_void |= isinstance(opened, m.Opened) and opened.voids_state
                return

    def take_plan(self, assignment: m.Assignment | None) -> None:
        """After a Decision of the coordinator's, with which a plan may have come."""
        if plan := self.view.plan:
            self.planner = Planner(plan, assignment, self.spec)
            self._ports.host.leave_report(plan, self.planner.report)

    def ballot(self, ready: m.Ready) -> m.Ballot:
        """This worker's vote on a step whose sum it holds."""
        if self.planner is None:
            return m.Ballot(agrees=False)
        self.planner.note_receipt(self._ports.host.receipt())
        return self.planner.ballot(ready)

    def follow_plan(self, agreed: m.Agreement, is_late: bool = False) -> m.Decision | m.Summed:
        """Decides what all have agreed to. If that `is_late`, it is the coordinator's answer, and the plan is over."""
        planner, host = self.planner, self._ports.host
        assert planner is not None
        outcome = planner.conclude(agreed, self.view)
        if isinstance(outcome, m.Decision) and is_late:
            outcome.assignment = None
        elif isinstance(outcome, m.Decision):
            self.view = planner.view_after(self.view)
            host.show(self.view)
        host.leave_report(planner.plan, planner.report)
        return outcome

    def leave_plan(self) -> m.PlanReport | None:
        """This worker agrees to no further step. Gives what the coordinator has yet to confirm."""
        if self.planner:
            self.planner.revoke()
        return self.report

    def has_state_of(self, step: int) -> bool:
        """Whether this worker's model is the job's at that step."""
        return step == self.synced_step and not self._is_void

    def fail(self, error: PacelineError) -> Operation[PacelineError | None]:
        """Ends the session for all workers. Gives the error that had ended it already, if one had."""
        try:
            yield from self.request(m.Fail(public_name(error), str(error)))
        except PacelineError as earlier:
            return earlier
        except EvictedError:
            pass
        return None

    def mark_synced(self) -> None:
        """The model is at the view's step, so the script's schedulers follow."""
        if self.view.current:
            self._ports.script.advance(self.view.updates)
            self.synced_step, self._is_void = self.view.step, False

    def count_load(self) -> None:
        """The model or the script's state has been replaced."""
        self.loads += 1

    def require_boundary(self) -> None:
        """Makes the next step begin with Next."""
        self.view = structs.replace(self.view, needs_boundary=True)
        self.leave_plan()

    def move_to(self, point: m.ProgramPoint) -> None:
        """The script has entered or left a `batches` call."""
        self.point = point

    def show_step(self, step: int | None = None) -> None:
        """Sets the step that the script sees; by default the view's."""
        self.step = self.view.step if step is None else step

    def _send_hashes(self, order: m.HashWeights) -> Operation[m.Answer]:
        answer = yield from self.request((yield from do(self._ports.checks.hash_weights, order)))
        if isinstance(answer, m.Compared) and answer.is_void:
            self._is_void = True
            self._ports.model.distrust()
        return answer

    def _note_answered(self, planner: Planner, view: m.View) -> None:
        planner.note_recorded(view.step)
        if view.plan is None or view.plan.name != planner.plan.name:
            planner.revoke()
            planner.doubt("")
            self._confirmed = planner.report
