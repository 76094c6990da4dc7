"""The coordinator: one function from an event to the replies that it causes.

The state is plain data and no clock is read, so replaying the events rebuilds it exactly.
"""

from msgspec import Struct, structs

from paceline.protocol import messages as m
from paceline.protocol.coordinator import (
    boundaries,
    collectives,
    commits,
    comparisons,
    epoch_loops,
    leases,
    plans,
    poison,
    programs,
    recovery,
    replica_groups,
    requests,
    resizing,
    rounds,
    work,
)
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.servers import Servers
from paceline.protocol.coordinator.state import EpochLoop, Member, Workers
from paceline.protocol.coordinator.tasks import Departure, TaskRecord, objection
from paceline.protocol.program import ScriptCode

_REMEMBERED = 200
_LEFT_BEHIND = (
    "The job has lost touch with this worker, and with its part of the model. Start every worker again, "
    "as `paceline run` does; the job resumes."
)


class Machine(Struct):
    """All that the coordinator knows of a job. `CoordinatorCore` and the simulator feed it events."""

    tasks: dict[str, TaskRecord] = {}
    names: dict[tuple[m.Role, int], str] = {}
    """Of `tasks`, by role and index."""
    departed: dict[str, Departure] = {}
    """The latest, up to a few more than the job lists: for `status`, and so that a late Hello is not let in."""
    first: m.Hello | None = None
    servers: Servers | None = None
    expected: dict[int, None] = {}
    """Listed workers that the next session waits for."""
    runs: dict[int, Run] = {}
    """By the order in which a script opens its sessions."""
    opening: dict[int, dict[str, tuple[m.Open, m.PlanReport | None]]] = {}
    """By session, the workers that want it while others are still in an earlier one."""
    absent: list[int] = []
    replies: list[tuple[str, m.Reply]] = []
    alerts: list[m.Alert] = []
    """Those of the latest event."""
    scripts: list[ScriptCode] = []
    """Each different one that a worker has been let in with."""

    @property
    def latest(self) -> Run | None:
        """The newest session, live or not."""
        return next(reversed(self.runs.values()), None)

    @property
    def run(self) -> Run | None:
        """The session in progress."""
        run = self.latest
        return run if run and run.live else None

    def handle(self, event: m.Event) -> list[tuple[str, m.Reply]]:
        """Applies one event, and gives the replies that are due, each with the name of its task."""
        touched = self._apply(event)
        self._settle(touched)
        if run := self.latest:
            self.alerts, run.alerts = run.alerts, []
        replies, self.replies = self.replies, []
        return replies

    def run_of(self, name: str) -> Run | None:
        """The session of which a task is a member."""
        task = self.tasks.get(name)
        return None if task is None or task.session is None else self.runs[task.session]

    def _apply(self, event: m.Event) -> Run | None:
        run = self.run
        match event:
            case m.Request():
                return self._on_request(event.sender, event.number, event.body, event.report)
            case m.Heartbeat() if run and self.run_of(event.task) is run:
                self._on_report(run, event.task, event.report)
            case m.Lost() if event.task in self.tasks:
                run = self.run_of(event.task)
                self._remove_task(event.task, event.why)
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
                self.absent = [*self.absent[-_REMEMBERED:], index]
                self._stop_expecting(index)
                if run:
                    replica_groups.on_absent(run, [index])
            case m.ComparisonOverdue() if run:
                comparisons.on_overdue(run, event.comparison)
            case m.Published() if self.servers:
                self._release_draining(saved_step=event.step)
            case m.SessionFailed() if run:
                run.fail(event.error, event.text)
            case m.Trace() if self.servers:
                self.servers.append(event)
            case m.JobOver():
                for server in self.servers.slots if self.servers else ():
                    if server and server.fetching:  # An answer to a request that it has moved on from would be ignored.
                        self._reply(server.name, m.Exit())
                        self._remove_task(server.name, "finished")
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
                self._reply(name, m.Ok())
                self._remove_task(name, "finished" if body.finished else "left")
            case m.FetchLog() if task.hello.role == "ps":
                assert self.servers is not None
                self.servers.fetch(task.hello.index, body)
                if body.measured and self.run:
                    commits.on_measured(self.run, *body.measured)
            case m.Fail() if task.hello.role == "ps":
                if self.run:
                    self.run.fail(body.error, body.text)
                self._reply(name, m.Ok())
            case m.Open() if task.hello.role == "worker":
                self._remove_member(name)
                if body.rejoins_cut_model:  # It begins no session, so it waits for nobody.
                    self._open(name, body, report)
                else:
                    self.opening.setdefault(body.session, {})[name] = (body, report)
            case m.Leave():
                answer = poison.on_failure(run, name, body.failure) if run and body.failure else m.Ok()
                if not isinstance(answer, m.Resend):
                    self._remove_member(name)
                self._reply(name, answer)
            case _ if run is not None:
                if plans.on_request(run, name, body, report):
                    self._in_session(run, name, body)
            case _:
                self._reply(name, m.Refused("UsageError", f"{type(body).__name__} was sent outside a session."))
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
        self._reply(name, m.Ok())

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

    def _must_wait(self, request: m.Open) -> bool:
        """Whether the session has yet to begin, and cannot before some workers have left the one they are in."""
        run = self.runs.get(request.session)
        if run is None and request.session < max(self.runs, default=0):
            return False
        if run is not None and not run.must_restart:
            return False
        if request.journal_copy and self.run and not self.run.recovery.history:
            text = "The other workers are in a later Session, and the coordinator has lost its record of this one."
            self.run.fail("JobError", f"{text} They go on without this worker.")
            self._flush(self.runs[max(self.runs)])
        previous = run or self.run
        return previous is not None and bool(previous.workers.members)

    def _open(self, name: str, request: m.Open, report: m.PlanReport | None) -> None:
        task = self.tasks[name]
        index = task.hello.index
        run = self.runs.get(request.session)
        if run is None and request.session < max(self.runs, default=0):
            text = "The coordinator has lost its record of this session. Start the whole job again."
            self._reply(name, m.Refused("JobError", text))
            return
        if request.rejoins_cut_model and not (run and run.recovery.history):
            self._reply(name, m.Refused("RestartRequired", _LEFT_BEHIND))
            return
        earlier = run
        if run is None or (run.must_restart and not request.rejoins_cut_model):
            if self.run:
                self.run.fail("JobError", "The other workers gave this session up. See their errors.")
            if (last := self.latest) and last.failure:  # Some may not have heard of that yet.
                self.expected |= dict.fromkeys(member.index for member in last.workers.members.values())
            run = self.runs[request.session] = self._new_run(request.spec, run)
            self.expected = {}
        run.workers.expected.pop(index, None)
        refusal = run.failure or recovery.refusal_of_spec(run, index, request.spec)
        if refusal := refusal or self._compare_program(task.hello, request, earlier or run, earlier is not run):
            if not run.recovery.history:
                run.fail(refusal.error, refusal.text)
            if run.failure:
                self.expected[index] = None
            self._reply(name, refusal)
        else:
            if request.spec.slices and not run.recovery.history:  # A joined worker lacks the launcher's flag.
                run.spec = structs.replace(run.spec, slices=request.spec.slices)
            task.session = request.session
            task.device = request.device
            task.steps = task.examples = task.sent = task.unpacked = 0
            journal_copy = None if run.recovery.history else request.journal_copy
            run.workers.members[name] = Member(
                index,
                request.gpu,
                task.hello.host,
                keeps_journal=request.keeps_journal,
                journal_copy=journal_copy,
                may_share=request.may_share,
                opened=run.number(),
            )
            replica_groups.on_open(run, name)
            if journal_copy and journal_copy.stop_at is not None:
                run.stop_at = journal_copy.stop_at
            if run.directory is None or (index == 0 and not run.recovery.history):
                run.directory = request.directory
            is_replaying = run.live and run.donor is not None and run.data.spec is not None
            is_void = plans.on_open(run, report) or recovery.is_outdated(run, request.journal_copy)
            run.answer(name, m.Opened(is_replaying, is_void))
        self._flush(run)

    def _compare_program(self, hello: m.Hello, request: m.Open, run: Run, is_over: bool) -> m.Refused | None:
        """Raises an alert for a script or a model unlike those of `run`, and gives the refusal if one is due."""
        who, program, latest = f"worker {hello.index} on {hello.host}", request.spec.program, self.latest
        assert latest is not None
        others = "the workers before the restart" * is_over
        is_back = request.journal_copy is not None  # The same process has been let in before.
        model = None if is_back else programs.compare_models(who, program, run.spec.program, others)
        live = None if is_back else self.run
        script = None if model and model.refuses else programs.compare_scripts(who, program, self.scripts, live)
        for finding in filter(None, (model, script)):
            latest.alerts.append(m.Alert("script", hello.index, latest.progress.step, finding.text))
            if finding.refuses:
                return m.Refused("MismatchError", finding.text)
        return None

    def _new_run(self, spec: m.SessionSpec, failed: Run | None) -> Run:
        """A session, perhaps in place of one that has `failed`, whose scripts' decisions stand."""
        assert self.first is not None
        run = Run(spec, Workers({} if failed else self.expected))
        run.progress.updates = [0] * spec.optimizers
        run.data.slices = failed.data.slices if failed else max(self.first.workers, 1)
        replica_groups.on_absent(run, self.absent)
        if failed:
            run.recovery.oldest_history = max(failed.recovery.history + 1, failed.recovery.oldest_history)
            run.poison = failed.poison
            run.epoch_loops = {number: EpochLoop(0, loop.exit) for number, loop in failed.epoch_loops.items()}
            run.guards.went_back_for = failed.guards.went_back_for
        return run

    def _remove_member(self, name: str) -> None:
        run = self.run_of(name)
        task = self.tasks[name]
        for waiting in self.opening.values():
            waiting.pop(name, None)
        task.session = None
        if run is None:
            return
        assert self.servers is not None
        is_broken = replica_groups.on_loss(run, name)
        if run.failure or not run.recovery.history:
            self.expected[task.hello.index] = None
        underway = (run.commit.round is not None, leases.SHARED in run.data.leases)
        if not plans.on_loss(run, name):
            rounds.on_loss(run, self.servers, name)
        if run.live:
            recovery.on_done(run, name, m.Next(m.END, "close"))
        work.release(run, name)
        comparisons.drop(run, name)
        run.guards.forget(name)
        run.stop_waiting(name)
        workers = run.workers
        for table in (workers.members, workers.admitted, workers.behind, workers.running, workers.ready):
            table.pop(name, None)
        workers.reducing_stats.pop(name, None)
        workers.collective_requests.pop(name, None)
        # The others' gradients are affected only through those two, so many deaths at once cost one screening.
        if run.live and (is_broken or underway != (run.commit.round is not None, leases.SHARED in run.data.leases)):
            commits.screen_all(run, self.servers)

    def _remove_task(self, name: str, why: str) -> None:
        assert self.servers is not None and self.first is not None
        self._remove_member(name)
        task = self.tasks.pop(name)
        del self.names[task.hello.role, task.hello.index]
        if task.reply is None:
            self.replies.append((name, m.Reply(task.number, m.Evicted())))
        task.reply = None
        self.departed[name] = Departure(task, why, self.latest.progress.step if self.latest else 0)
        if len(self.departed) > _REMEMBERED + self.first.workers + self.first.servers:
            del self.departed[next(iter(self.departed))]
        if task.hello.role == "worker":
            self._stop_expecting(task.hello.index)
            self.servers.append(m.Drop(name, None))
            return
        self.servers.lose(task.hello.index)
        run = self.run
        if run and run.spec.mode.servers and task.hello.index in self.servers.members:
            rounds.abort(run, self.servers)
            if not (self.servers.has_every_shard and run.recovery.initialized):
                recovery.forget_state(run, self.servers)
                commits.screen_all(run, self.servers)

    def _stop_expecting(self, index: int) -> None:
        self.expected.pop(index, None)
        if self.run:
            self.run.workers.expected.pop(index, None)

    def _settle(self, touched: Run | None) -> None:
        """Makes every decision that the last event has made possible."""
        servers = self.servers
        if servers is None:
            return
        if touched is not None and touched is not self.run:
            while work.advance(touched):
                pass
            self._flush(touched)
        for session, waiting in list(self.opening.items()):
            # They all wait for the same thing, so ask only for the newest.
            if not (waiting and self._must_wait(waiting[next(reversed(waiting))][0])):
                for name, (request, report) in self.opening.pop(session).items():
                    self._open(name, request, report)
        if run := self.latest:
            while self._advance_plan(run) or (run.live and (
                recovery.copy_missing_shards(run, servers)
                or self._evict(run)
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
            self._flush(run)
        if servers.slots:
            if self.run is None:
                servers.end_generation()
            self._release_draining(saved_step=-1)
            for name, records in servers.deliveries():
                self._reply(name, records)

    def _advance_plan(self, run: Run) -> bool:
        parked = plans.advance(run)
        for name, body in parked:
            self._in_session(run, name, body)
        return bool(parked)

    def _evict(self, run: Run) -> bool:
        """Removes the workers that have been wrong too often. The answers that they were about to get are dropped."""
        evicted = run.guards.evicted.copy()
        for name, why in evicted.items():
            self._remove_member(name)
            self._reply(name, m.Refused("FaultyWorkerError", why))
        return bool(evicted)

    def _release_draining(self, saved_step: int) -> None:
        """A server that was told to stop goes once its shards are safe, or cannot be made so."""
        assert self.servers is not None
        run = self.run
        needed = run and run.spec.directory and run.recovery.initialized and run.donor
        step = run.progress.step if run else 0
        for index, server in enumerate(self.servers.slots):
            if not (server and server.draining):
                continue
            server.drained_at = step if server.drained_at is None else min(server.drained_at, step)
            # A session that has been stopped is about to close, for which it needs its servers.
            is_saved = saved_step >= server.drained_at and not (run and (run.stopped or run.recovery.must_resize))
            if not needed or is_saved or self.servers.is_spare(index):
                self._reply(server.name, m.Exit())
                self._remove_task(server.name, "left")

    def _flush(self, run: Run) -> None:
        """Turns a session's answers into replies, each with its worker's view."""
        assert self.servers is not None
        if not run.answers:
            return
        answers, run.answers = run.answers, []
        views = requests.ViewBuilder(run, self.servers)
        for name, answer in answers:
            if name not in run.workers.members:
                continue
            if isinstance(answer, m.Decision) and answer.reason is None:
                task = self.tasks[name]
                task.steps += 1
                task.examples, task.offered = task.examples + task.offered, 0
            run.workers.members[name].step = answer.step if isinstance(answer, m.End) else run.progress.step
            run.workers.members[name].told_to_stop |= run.stopped
            self._reply(name, answer, views.view(name))

    def _reply(self, name: str, answer: m.Answer, view: m.View | None = None) -> None:
        task = self.tasks[name]
        if view is None and task.hello.role == "ps" and isinstance(answer, m.Ok) and self.servers:
            view = m.View(index=self.servers.index, shard_map=self.servers.shard_map)
        task.reply = m.Reply(task.number, answer, view)
        self.replies.append((name, task.reply))
