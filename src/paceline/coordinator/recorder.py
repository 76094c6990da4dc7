"""Adds a session's steps, times and faults to the history of its directory. It does no I/O."""

import math
import time
from collections.abc import Iterable, Sequence
from operator import sub

import msgspec

from paceline.coordinator import rpcs as e
from paceline.coordinator.history import (
    MAX_LAYOUT,
    MAX_PARAMETERS,
    MAX_SERIES,
    MAX_TEXT,
    AlertTotal,
    Event,
    History,
    Interval,
    Locations,
    Worker,
)
from paceline.protocol import messages as m
from paceline.protocol.coordinator.machine import Machine
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.status import Fault

_LONGEST_RESTART = 300.0
"""A longer pause between two jobs is taken as meant, and is not on the run's clock."""


class _Sender(msgspec.Struct):
    """A worker's latest gradient."""

    totals: Worker
    gradient: int
    arrived: float
    undecided: m.Ready | None = None
    held: float | None = None
    """How long it lay here unanswered. Its worker cannot tell that from the exchange."""
    reported: tuple[str, int, m.Usage] = ("", 0, m.Usage())
    """The plan, the steps decided and the usage in its latest report."""


class Recorder:
    """Lives while the core holds the directory. `observe` is called for every event, so it is brief."""

    def __init__(self, history: History, machine: Machine, faults: Iterable[Fault]) -> None:
        self._history = history
        self._session = next(reversed(machine.runs))
        self._run: Run = machine.runs[self._session]
        """Looked up anew in each call, as the service replaces a machine that has raised."""
        pause = time.time() - history.time
        is_restart = history.state != "finished" and 0 <= pause <= _LONGEST_RESTART
        self._origin = time.monotonic() - history.at - pause * is_restart
        self._progressed_at = history.at
        """When training or an evaluation last made progress."""
        self._undisturbed_since = self._now()
        """The end of the last start or fault; infinite while a fault holds training up."""
        self._generation = 0
        """The run's `history` that is being recorded; 0 until it has a state."""
        self._senders: dict[str, _Sender] = {}
        self._workers = {worker.index: worker for worker in history.workers}
        self._alert_totals = {(total.kind, total.who): total for total in history.alert_totals}
        self._stride = 1
        self._planned = ("", 0)
        """The latest plan, and how many of its steps are recorded."""
        self._examples = 0
        self._loss = self._weight = 0.0
        self._open = Interval(history.step, history.step, history.at, history.at)
        if history.state == "open" and history.time and not self._run.recovery.history:
            text = "it was stopped without closing its session"
            history.add_event(Event("fault", history.at, history.time, history.step, "the job", text))
        if is_restart:
            self._undisturbed_since = math.inf
        for fault in faults:
            if fault.time > history.time:
                self.note_fault(fault, follows_a_gap=history.state == "open" and bool(history.time))
        history.state = "open"
        history.generation = history.generation if self._run.recovery.history else 0

    def observe(self, machine: Machine, event: m.Event, replies: list[tuple[str, m.Reply]]) -> None:
        """Records an event that `machine` has handled, and its replies."""
        now = time.monotonic() - self._origin
        run = self._run = machine.runs[self._session]
        if run.recovery.history != self._generation:
            self._begin(machine, now)
        if not self._generation:
            return
        if isinstance(event, m.Request | m.Heartbeat | m.LeftLoop) and event.report:
            self._on_report(event.sender if isinstance(event, m.Request) else event.task, event.report, now)
        if type(event) is m.Request:
            if type(event.body) is m.Ready:
                self._on_ready(machine, event.sender, event.body, now)
            else:
                self._on_request(machine, event.sender, event.body, now)
        elif type(event) is m.Lost:
            self._senders.pop(event.task, None)
        for name, reply in replies:
            if (sender := self._senders.get(name)) and (ready := sender.undecided):
                if sender.held is None:
                    sender.held = now - sender.arrived
                if type(reply.body) is m.Decision:
                    sender.undecided = None
                    self._on_decision(ready, reply.body)
        if run.progress.step > self._open.stop:
            self._on_commit(now, run.progress.step, run.progress.examples)

    def note_fault(self, fault: Fault, follows_a_gap: bool = False) -> None:
        """Records a fault or an alert. After a fault, training counts as held up until it next makes progress.

        If it `follows_a_gap`, earlier alerts may be neither in the history nor listed any more.
        """
        who = "the coordinator" if fault.role == "coordinator" else fault.who
        at = max(self._now() - max(time.time() - fault.time, 0), self._history.at)
        if fault.is_alert:
            total = self._alert_totals.setdefault((fault.kind, who), AlertTotal(fault.kind, who))
            total.count += max(fault.number - total.number, 1) if follows_a_gap else 1
            total.number = fault.number
            self._history.add_alert(Event(fault.kind, at, fault.time, fault.step, who, fault.what))
        else:
            self._history.add_event(Event("fault", at, fault.time, fault.step, who, fault.what[:MAX_TEXT]))
            self._undisturbed_since = math.inf

    def take(self, machine: Machine, rpc: e.Scored | e.Placed) -> None:
        """Records the scores, or the parameters' locations, that a worker has sent."""
        self._run = machine.runs[self._session]
        if isinstance(rpc, e.Placed):
            names = list(rpc.parameters)[:MAX_PARAMETERS]
            locations = {name[:MAX_TEXT]: [task[:MAX_TEXT] for task in rpc.parameters[name][:64]] for name in names}
            self._history.homes = Locations(locations, max(rpc.count - len(locations), 0), rpc.layout[:MAX_LAYOUT])
        elif rpc.history == self._generation and 0 <= rpc.step <= self._furthest_step:
            evaluation = rpc.evaluation and rpc.evaluation[:MAX_TEXT]
            for name, value in list(rpc.values.items())[:MAX_SERIES]:
                self._history.add_point(evaluation, name[:MAX_TEXT], rpc.step, value)

    def end(self, machine: Machine) -> None:
        """Records how the session ended."""
        run, history = machine.runs[self._session], self._history
        history.state = "finished" if run.closed else "left"
        if run.closed:
            self._note("finish")
        elif run.failure and not (history.events and history.events[-1].kind == "failure"):
            self._note("failure", text=run.failure.text)

    def encode(self) -> bytes:
        """The contents of `history.json`, with the unfinished interval."""
        history = self._history
        history.time, history.at = time.time(), self._now()
        history.workers = list(self._workers.values())
        history.alert_totals = list(self._alert_totals.values())
        unfinished = [self._with_loss()] if self._open.steps else []
        return msgspec.json.encode(msgspec.structs.replace(history, intervals=history.intervals + unfinished))

    @property
    def _furthest_step(self) -> float:
        """Under a plan, workers may be ahead of their reports."""
        plan = self._run.plan
        return math.inf if plan and not plan.is_settled else self._run.progress.step

    def _now(self) -> float:
        return time.monotonic() - self._origin

    def _note(self, kind: str, who: str = "", text: str = "", seconds: float = 0.0) -> None:
        step = self._run.progress.step
        self._history.add_event(Event(kind, self._now(), time.time(), step, who, text[:MAX_TEXT], 0, seconds))

    def _begin(self, machine: Machine, now: float) -> None:
        """The session has got its state: a new one, a checkpoint's, or that of workers who outlived a coordinator."""
        run, history = self._run, self._history
        step = run.progress.step
        self._close_interval()
        reached = history.step
        kept = step if history.generation == run.recovery.history else run.recovery.initialized_at
        history.generation = run.recovery.history
        seconds = history.rewind(kept)
        if reached > kept:
            history.add_event(Event("rollback", now, time.time(), kept, steps=reached - kept, seconds=seconds))
        if not self._generation:
            assert machine.first is not None
            shape = (run.spec.strategy[:MAX_TEXT], machine.first.workers, machine.first.servers)
            if shape != (history.strategy, history.listed, history.servers):
                history.strategy, history.listed, history.servers = shape
                history.lockstep = run.lockstep
                history.timed_since = step
                self._workers = {}
            self._note("resume" if step or reached else "start", text=run.spec.strategy)
        if not self._generation and (self._undisturbed_since != math.inf or step > reached):
            self._progressed_at = now  # Nothing was amiss, or unrecorded steps were taken meanwhile.
        self._generation = run.recovery.history
        self._examples = run.progress.examples
        self._open = Interval(step, step, self._progressed_at, self._progressed_at)

    def _on_request(self, machine: Machine, name: str, body: m.RequestBody, now: float) -> None:
        if isinstance(body, m.Work):
            self._on_progress(now)
        elif isinstance(body, m.TakeSnapshot) and body.optimizer:
            self._close_interval()  # A checkpoint, so a rollback may come to just this step.
        elif isinstance(body, m.Leave | m.Bye):
            self._senders.pop(name, None)
            if isinstance(body, m.Leave) and not body.error and self._run.live and name in machine.tasks:
                self._note("leave", f"worker {machine.tasks[name].hello.index}")
        elif isinstance(body, m.Hello) and name in machine.tasks and self._run.live:
            self._note("join", f"{body.role} {body.index}", body.host)

    def _on_ready(self, machine: Machine, name: str, ready: m.Ready, now: float) -> None:
        sender = self._senders.get(name)
        if sender is None:
            if name in self._run.workers.members:  # The times in a first gradient are those of starting up.
                self._senders[name] = _Sender(self._totals_of(machine.tasks[name].hello), ready.gradient, now, ready)
            return
        if ready.gradient == sender.gradient:
            return
        self._add_times(sender, ready.spent, 1, ready.examples, now)
        self._senders[name] = _Sender(sender.totals, ready.gradient, now, ready, reported=sender.reported)

    def _on_report(self, name: str, report: m.PlanReport, now: float) -> None:
        state, decided = self._run.plan, report.standing.decided
        if state is None or state.plan.name != report.plan or decided > state.standing.decided:
            return
        recorded = self._planned[1] * (self._planned[0] == report.plan)
        if decided > recorded:
            self._planned = (report.plan, decided)
            self._on_records(report.records[recorded - decided :], len(state.ranks) + len(state.lost), now)
        if sender := self._senders.get(name):
            _, before, was = sender.reported if sender.reported[0] == report.plan else ("", 0, m.Usage())
            if decided > before:
                spent = tuple(map(sub, report.usage.spent, was.spent))
                self._add_times(sender, spent, decided - before, report.usage.examples - was.examples, now)
                sender.arrived, sender.held, sender.reported = now, None, (report.plan, decided, report.usage)

    def _on_records(self, records: Sequence[m.PlannedStep], workers: int, now: float) -> None:
        """They end now, as far as the coordinator can tell."""
        at = now - sum(record.seconds for record in records)
        for record in records:
            at += record.seconds
            if record.reason == "nonfinite":
                self._open.nonfinite += workers
            elif record.reason is None and self._open.stop < record.step <= self._run.progress.step:
                self._open.gradients += workers
                self._loss += record.loss * record.weight
                self._weight += record.weight
                ended = at if self._open.ended <= at <= now else self._open.ended
                self._on_commit(ended, record.step, min(self._examples + record.examples, self._run.progress.examples))

    def _add_times(self, sender: _Sender, spent: Sequence[float], gradients: int, examples: int, now: float) -> None:
        data, compute, exchange, waiting = spent
        is_sane = min(spent) >= 0 and data + compute + exchange + waiting < 1e8
        if is_sane and sender.arrived >= self._undisturbed_since:
            if sender.held and (hidden := min(sender.held - waiting, exchange)) > 0:
                exchange, waiting = exchange - hidden, waiting + hidden
            totals = sender.totals
            totals.gradients += gradients
            totals.examples += examples
            totals.data += data
            totals.compute += compute
            totals.exchange += exchange
            totals.waiting += waiting
            # The rest, such as evaluating. A term may be below zero, so that the jitter of messages cancels out.
            totals.other = max(totals.other + now - sender.arrived - data - compute - exchange - waiting, 0.0)

    def _totals_of(self, hello: m.Hello) -> Worker:
        known = self._workers.get(hello.index)
        host = hello.host[:MAX_TEXT]
        if known is None or known.host != host:
            known = self._workers[hello.index] = Worker(hello.index, host)
        return known

    def _on_decision(self, ready: m.Ready, decision: m.Decision) -> None:
        interval, run = self._open, self._run
        if decision.reason is None:
            interval.gradients += 1
            if ready.weight:
                self._loss += ready.loss * ready.weight
                self._weight += ready.weight
            if not run.lockstep:
                staleness = -ready.basis
                for optimizer in ready.optimizers:
                    staleness += run.progress.updates[optimizer] - 1  # Less this update itself.
                if 0 < staleness < 2**32:
                    interval.staleness += staleness
                    interval.stalest = max(interval.stalest, staleness)
        elif decision.reason == "stale":
            interval.stale += run.takes_updates
        elif decision.reason == "nonfinite":
            interval.nonfinite += 1

    def _on_commit(self, now: float, step: int, examples: int) -> None:
        interval = self._open
        interval.steps += step - interval.stop
        interval.examples += examples - self._examples
        interval.stop, interval.ended = step, now
        self._examples = examples
        self._on_progress(now)
        if interval.steps >= self._stride:
            self._close_interval()

    def _on_progress(self, now: float) -> None:
        if self._undisturbed_since == math.inf:
            self._open.stalled += now - self._progressed_at
            self._undisturbed_since = now
            self._note("recovery", seconds=now - self._progressed_at)
        self._progressed_at = now

    def _with_loss(self) -> Interval:
        interval = self._open
        loss = self._loss / self._weight if self._weight else math.nan
        interval.seconds = interval.ended - interval.began
        interval.loss = loss if math.isfinite(loss) else None
        return interval

    def _close_interval(self) -> None:
        if (interval := self._open).steps:
            self._stride = self._history.add_interval(self._with_loss())
            self._open = Interval(interval.stop, interval.stop, interval.ended, interval.ended)
            self._loss = self._weight = 0.0
