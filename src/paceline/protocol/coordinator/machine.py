"""The coordinator: one function from an event to the replies that it causes.

The state is plain data and no clock is read, so replaying the events rebuilds it exactly.
"""

from msgspec import structs

from paceline.protocol import messages as m
from paceline.protocol.coordinator import (
    boundaries,
    collectives,
    commits,
    comparisons,
    departures,
    epoch_loops,
    opening,
    plans,
    poison,
    recovery,
    replica_groups,
    requests,
    resizing,
    rounds,
    work,
)
from paceline.protocol.coordinator.job import Job
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.servers import Servers
from paceline.protocol.coordinator.tasks import TaskRecord, objection


class Machine(Job):
    """All that the coordinator knows of a job. `CoordinatorCore` and the simulator feed it events."""

    def handle(self, event: m.Event) -> list[tuple[str, m.Reply]]:
        """Applies one event, and gives the replies that are due, each with the name of its task."""
        touched = self._apply(event)
        self._settle(touched)
        if run := self.latest:
            self.alerts, run.alerts = run.alerts, []
        replies, self.replies = self.replies, []
        return replies

    def _apply(self, event: m.Event) -> Run | None:
        run = self.run
        match event:
            case m.Request():
                return self._on_request(event.sender, event.number, event.body, event.report)
            case m.Heartbeat() if run and self.run_of(event.task) is run:
                self._on_report(run, event.task, event.report)
            case m.Lost() if event.task in self.tasks:
                run = self.run_of(event.task)
                departures.remove_task(self, event.task, event.why)
            case m.LeftLoop() if run and (member := run.workers.members.get(event.task)):
                if member.point == event.point and self.servers and plans.on_left_loop(run, event):
                    rounds.on_other_request(run, self.servers, event.task)
                    requests.move(run, event.task, m.ProgramPoint(event.point.call, True))
            case m.Withdraw() if run and self.servers and event.task in run.workers.members:
                if run.spec.mode.is_sharded:  # The others need it for their step, so that is not cut short.
                    run.topology.overdue[event.task] = None
                else:
                    commits.on_withdraw(run, self.servers, event.task)
            case m.Absent(index=None):
                self.expected = {}
                if run:
                    run.workers.expected = {}
                    replica_groups.on_absent(run, replica_groups.missing_workers(run))
            case m.Absent(index=int(index)):
                self.absent = [*self.absent[-departures.REMEMBERED :], index]
                departures.stop_expecting(self, index)
                if run:
                    replica_groups.on_absent(run, [index])
            case m.ComparisonOverdue() if run:
                comparisons.on_overdue(run, event.comparison)
            case m.Published() if self.servers:
                departures.release_draining(self, saved_step=event.step)
            case m.SessionFailed() if run:
                run.fail(event.error, event.text)
            case m.Trace() if self.servers:
                self.servers.append(event)
            case m.JobOver():
                for server in self.servers.slots if self.servers else ():
                    if server and server.fetching:  # An answer to a request that it has moved on from would be ignored.
                        self.reply(server.name, m.Exit())
                        departures.remove_task(self, server.name, "finished")
        return run

    def _on_request(self, name: str, number: int, body: m.RequestBody, report: m.PlanReport | None) -> Run | None:
        task = self.tasks.get(name)
        if task is None:
            if isinstance(body, m.Hello) and name not in self.departed:
                self._on_hello(name, number, body)
            else:
                self.replies.append((name, m.Reply(number, m.Evicted())))
            return None
        if number <= task.number:
            if number == task.number and task.reply:
                self.replies.append((name, task.reply))
            return None
        task.number, task.reply = number, None
        run = self.run_of(name)
        if run and report:
            self._on_report(run, name, report)
        match body:
            case m.Bye():
                self.reply(name, m.Ok())
                departures.remove_task(self, name, "finished" if body.finished else "left")
            case m.FetchLog() if task.hello.role == "ps":
                assert self.servers is not None
                self.servers.fetch(task.hello.index, body)
                if body.measured and self.run:
                    commits.on_measured(self.run, *body.measured)
            case m.Fail() if task.hello.role == "ps":
                if self.run:
                    self.run.fail(body.error, body.text)
                self.reply(name, m.Ok())
            case m.Open() if task.hello.role == "worker":
                departures.remove_member(self, name)
                if body.rejoins_cut_model:  # It begins no session, so it waits for nobody.
                    opening.on_open(self, name, body, report)
                else:
                    self.opening.setdefault(body.session, {})[name] = (body, report)
            case m.Leave():
                answer = poison.on_failure(run, name, body.failure) if run and body.failure else m.Ok()
                if not isinstance(answer, m.Resend):
                    departures.remove_member(self, name)
                self.reply(name, answer)
            case _ if run is not None:
                if plans.on_request(run, name, body, report):
                    self._in_session(run, name, body)
            case _:
                self.reply(name, m.Refused("UsageError", f"{type(body).__name__} was sent outside a session."))
        return run

    def _on_hello(self, name: str, number: int, hello: m.Hello) -> None:
        if hello.role == "ps" and not hello.servers:
            if self.first is None:
                self.replies.append((name, m.Reply(number, m.Resend())))
                return
            hello = structs.replace(hello, servers=self.first.servers, copies=self.first.copies)
        if problem := objection(hello, self.first or hello, self.run.spec if self.run else None):
            self.replies.append((name, m.Reply(number, m.Refused("ClusterError", problem))))
            return
        if (other := self.names.get((hello.role, hello.index))) is not None:
            theirs = self.tasks[other].hello
            self.replies.append((name, m.Reply(number, m.IndexTaken(theirs.host, theirs.pid))))
            return
        if self.servers is None:
            self.first = hello
            self.servers = Servers([None] * hello.servers, hello.copies)
            self.expected = {index: None for index in range(hello.workers) if index not in self.absent}
        self.tasks[name] = TaskRecord(hello, number)
        self.names[hello.role, hello.index] = name
        if hello.role == "ps":
            self.servers.join(hello.index, name, hello.address)
        self.reply(name, m.Ok())

    def _in_session(self, run: Run, name: str, body: m.RequestBody) -> None:
        assert self.servers is not None
        if isinstance(body, m.Ready):
            self.tasks[name].offered = body.examples
        if isinstance(body, m.Ready | m.Vote):
            self.tasks[name].sent, self.tasks[name].unpacked = body.sent, body.unpacked
        requests.on_request(run, self.servers, name, body)
        if isinstance(body, m.Finish) and run.closed:
            self.expected = {run.workers.members[member].index: None for member in run.workers.admitted}

    def _on_report(self, run: Run, name: str, report: m.PlanReport) -> None:
        plans.on_report(run, name, report)
        task, (steps, examples) = self.tasks[name], plans.on_usage(run, name, report)
        task.steps, task.examples = task.steps + steps, task.examples + examples
        task.sent, task.unpacked = max(task.sent, report.usage.sent), max(task.unpacked, report.usage.unpacked)

    def _settle(self, touched: Run | None) -> None:
        """Makes every decision that the last event has made possible."""
        servers = self.servers
        if servers is None:
            return
        if touched is not None and touched is not self.run:
            while work.advance(touched):
                pass
            self.flush(touched)
        opening.advance(self)
        if run := self.latest:
            while self._advance_plan(run) or (run.live and (
                recovery.copy_missing_shards(run, servers)
                or departures.evict(self, run)
                or comparisons.advance(run, servers)
                or epoch_loops.advance(run)
                or commits.advance(run, servers)
                or collectives.refuse_pointless(run)
                or replica_groups.advance(run)
                or replica_groups.release_overdue(run)
                or resizing.advance(run, servers)
                or boundaries.advance(run, servers)
                or work.advance(run)
                or collectives.advance(run)
            )):  # fmt: skip
                pass
            self.flush(run)
        if servers.slots:
            if self.run is None:
                servers.end_generation()
            departures.release_draining(self, saved_step=-1)
            for name, records in servers.deliveries():
                self.reply(name, records)

    def _advance_plan(self, run: Run) -> bool:
        parked = plans.advance(run)
        for name, body in parked:
            self._in_session(run, name, body)
        return bool(parked)
