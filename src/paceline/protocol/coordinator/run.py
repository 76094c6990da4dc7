"""The coordinator's state for one session, and the changes that keep its parts consistent."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain

from msgspec import Struct, field

from paceline.protocol.alerts import NOBODY, Alert, AlertKind
from paceline.protocol.coordinator.guard_state import GuardState
from paceline.protocol.coordinator.state import (
    CommitState,
    DataState,
    EpochLoop,
    Lag,
    PlanState,
    PoisonState,
    RecoveryState,
    Workers,
    WorkState,
)
from paceline.protocol.coordinator.topology import Topology
from paceline.protocol.journal import Progress
from paceline.protocol.ledger import Ledger
from paceline.protocol.messages import END, Answer, Closed, Next, ProgramPoint, Refused, SessionSpec

_NAMED = 4


class Run(Struct):
    """One session. The other modules of this package are functions on it, one module for each topic."""

    spec: SessionSpec
    workers: Workers
    progress: Progress = field(default_factory=Progress)
    commit: CommitState = field(default_factory=CommitState)
    data: DataState = field(default_factory=DataState)
    recovery: RecoveryState = field(default_factory=RecoveryState)
    work: WorkState = field(default_factory=WorkState)
    topology: Topology = field(default_factory=Topology)
    poison: PoisonState = field(default_factory=PoisonState)
    guards: GuardState = field(default_factory=GuardState)
    epoch_loops: dict[int, EpochLoop] = {}
    plan: PlanState | None = None

    directory: str | None = None
    """As worker 0 names it, which is on the coordinator's host."""
    counter: int = 0
    """Numbers leases, rounds, groups and commands."""
    stop_at: int | None = None
    hook_state: bytes | None = None
    closed: Closed | None = None
    failure: Refused | None = None
    answers: list[tuple[str, Answer]] = []
    alerts: list[Alert] = []
    """The machine empties these two after every event."""

    @property
    def lockstep(self) -> bool:
        """Every update waits for all workers."""
        return self.spec.mode.quorum is None

    @property
    def shares_batches(self) -> bool:
        """The workers have one lease between them, and each trains on a slice of it."""
        mode, data = self.spec.mode, self.data.spec
        return mode.quorum is None and mode.period is None and not (data and data.by_files)

    @property
    def slices(self) -> int:
        """How many a shared batch is cut into. A death never changes it."""
        return self.progress.slices or self.data.slices

    @property
    def by_files(self) -> bool:
        """The live call's positions are files, each of which one worker reads."""
        return self.data.spec is not None and self.data.spec.by_files

    @property
    def settled_directory(self) -> str | None:
        """None while worker 0, whose name for the directory counts, may still come."""
        return None if 0 in self.workers.expected else self.directory

    @property
    def live(self) -> bool:
        """The session has neither closed nor failed."""
        return self.closed is None and self.failure is None

    @property
    def must_restart(self) -> bool:
        """The session has failed in a way that starting the scripts again will mend."""
        return self.failure is not None and self.failure.error == "RestartRequired"

    @property
    def stopped(self) -> bool:
        """A stop was requested, and its step has been reached."""
        return self.stop_at is not None and self.progress.step >= self.stop_at

    @property
    def takes_updates(self) -> bool:
        """A stop that is not for an exact step lets in the local steps that workers have taken already."""
        return not self.stopped or (self.stop_at == 0 and self.spec.mode.is_local)

    @property
    def has_pieces(self) -> bool:
        """A cut model's pieces may be passed on. Until a resumed script trains, they may have its replay's edits."""
        is_replayed = 0 < self.recovery.initialized_at == self.progress.step
        return self.recovery.history > 0 and not is_replayed and bool(self.topology.holders)

    @property
    def ledger(self) -> Ledger:
        """Of the latest `batches` call."""
        return self.progress.calls[-1].ledger

    @property
    def chief(self) -> str | None:
        """The most senior admitted worker."""
        return next(iter(self.workers.admitted), None)

    @property
    def leader(self) -> str | None:
        """The worker that runs the chief's hooks: the chief, unless it is behind, or closing while others do more.

        One that is only slower does not take over, or its hooks would hear again what the chief's have heard.
        """
        for worker in self.workers.admitted:
            member = self.workers.members[worker]
            if worker not in self.workers.behind and (member.point != END or member.moved_at == self.work_done):
                return worker
        return self.chief

    @property
    def work_done(self) -> tuple[int, int]:
        """Changes with each step, evaluation and prediction."""
        return self.progress.step, self.work.outcomes

    @property
    def donor(self) -> str | None:
        """The most senior worker whose state is the session's. It sends that to those who are behind."""
        return next((worker for worker in self.workers.admitted if worker not in self.workers.behind), None)

    @property
    def unanswered(self) -> tuple[Collection[str], ...]:
        """The workers that wait for an answer, by their kind of request. A round has those that have voted."""
        workers = self.workers
        senders = self.recovery.transfer.senders if self.recovery.transfer else {}
        in_step = workers.ready, workers.reducing_stats, workers.collective_requests
        return workers.waiting, *in_step, self.work.working, senders, self.guards.asking

    def is_current(self, worker: str) -> bool:
        """Whether `worker` is admitted and has the session's state."""
        return worker in self.workers.admitted and worker not in self.workers.behind

    def is_idle(self, worker: str) -> bool:
        """Whether `worker` waits for an answer, so that it can be told to take part in a collective operation."""
        return any(worker in table for table in self.unanswered)

    def complete_groups(self, workers: Iterable[str]) -> list[list[str]]:
        """The replica groups of a cut model that these members make up."""
        groups: dict[int, list[str]] = {}
        for worker in workers:
            groups.setdefault(self.workers.members[worker].index // self.spec.mode.group_size, []).append(worker)
        return [group for group in groups.values() if len(group) == self.spec.mode.group_size]

    def arrivals(self) -> list[str]:
        """The workers of the replica groups that could come in now."""
        topology = self.topology
        if len(topology.outside) < self.spec.mode.group_size or not self.has_pieces:
            return []
        return [worker for group in self.complete_groups(filter(self.is_idle, topology.outside)) for worker in group]

    def needs_boundary(self, point: ProgramPoint) -> bool:
        """Whether a task has to join, leave or catch up before the step after `point`."""
        if self.spec.mode.is_sharded and (not self.topology.can_step or self.arrivals()):
            return True
        if self.recovery.must_resize:
            return True
        if self.recovery.initialized and not (self.workers.behind or self.workers.waiting):
            return False
        workers = self.workers
        joining = (head for head in workers.wait_queues.heads() if head not in workers.admitted)
        joining = (head for head in joining if head not in self.topology.outside)
        return (
            not self.recovery.initialized
            or any(workers.members[worker].point <= point for worker in workers.behind)
            or any(workers.waiting[head].point <= point for head in joining)
        )

    def number(self) -> int:
        """A new id for a lease, a round, a group or a command."""
        self.counter += 1
        return self.counter

    def start_waiting(self, worker: str, request: Next) -> None:
        """Puts `worker` in the queue of those who would get the same answer."""
        workers = self.workers
        workers.waiting[worker] = request
        workers.running.pop(worker, None)
        standing = (worker in workers.admitted, workers.behind.get(worker))
        wish = (request.wants, request.data, bool(request.done), request.follows)
        workers.wait_queues.put(worker, standing, request.point, *wish)

    def stop_waiting(self, worker: str) -> bool:
        """Takes `worker` out of the wait queues, and says whether it was in one."""
        if self.workers.waiting.pop(worker, None) is None:
            return False
        self.workers.wait_queues.drop(worker)
        return True

    def stop_working(self, worker: str) -> None:
        """Forgets that `worker` waits for a piece of shared work."""
        if self.work.working.pop(worker, None):
            self.work.queues.drop(worker)

    def set_behind(self, worker: str, lag: Lag, sat_out: bool = False) -> None:
        """Records what `worker` lacks, and moves it to the matching queue if it waits."""
        self.workers.behind[worker] = lag
        self.workers.members[worker].sat_out = sat_out
        if request := self.workers.waiting.get(worker):
            self.start_waiting(worker, request)

    def answer(self, worker: str, answer: Answer) -> None:
        """Queues the reply to `worker`, which then counts as running and no longer as waiting for anything."""
        self.stop_waiting(worker)
        self.stop_working(worker)
        self.workers.ready.pop(worker, None)
        self.workers.reducing_stats.pop(worker, None)
        self.workers.collective_requests.pop(worker, None)
        self.guards.asking.pop(worker, None)
        if self.recovery.transfer:
            self.recovery.transfer.senders.pop(worker, None)
        if worker in self.workers.admitted:
            self.workers.running[worker] = None
        self.answers.append((worker, answer))

    def admit(self, worker: str) -> None:
        """Lets a member take part in steps. It lacks the model until it has loaded the state."""
        if worker not in self.workers.admitted and worker not in self.topology.outside:
            self.workers.admitted[worker] = None
            self.data.slices = max(self.data.slices, len(self.workers.admitted))
            self.set_behind(worker, "model")

    def fail(self, error: str, text: str) -> None:
        """Ends the session. Those who wait hear of it now, and the others at their next request."""
        if not self.live:
            return
        self.failure = Refused(error, text)
        voted = self.commit.round.voted if self.commit.round else {}
        self.commit.round = None
        comparison, self.guards.comparison = self.guards.comparison, None
        for worker in dict.fromkeys(chain(*self.unanswered, voted, comparison.hashes if comparison else ())):
            self.answer(worker, self.failure)

    def alert(self, kind: AlertKind, worker: str | None, text: str) -> None:
        """Tells the user what a guard has found, about `worker` if one is to blame."""
        index = NOBODY if worker is None else self.workers.members[worker].index
        self.alerts.append(Alert(kind, index, self.progress.step, text))

    def name_and_host(self, worker: str) -> str:
        """Such as "worker 2 on node-b"."""
        return f"{self.name(worker)} on {self.workers.members[worker].host}"

    def names_and_hosts(self, workers: Sequence[str], conjunction: str = "and") -> str:
        """Of the first few."""
        more = [f"{len(workers) - _NAMED} more"] * (len(workers) > _NAMED)
        first = sorted(workers, key=lambda worker: self.workers.members[worker].index)[:_NAMED]
        return f" {conjunction} ".join([*map(self.name_and_host, first), *more])

    def name(self, worker: str) -> str:
        """As messages call it, such as "worker 2"."""
        return f"worker {self.workers.members[worker].index}"
