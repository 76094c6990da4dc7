"""The coordinator's state for one session, and the changes that keep its parts consistent."""

from msgspec import Struct, field

from paceline.protocol.coordinator.state import CommitState, DataState, Lag, RecoveryState, Workers, WorkState
from paceline.protocol.journal import Progress
from paceline.protocol.ledger import Ledger
from paceline.protocol.messages import END, Answer, Closed, Next, ProgramPoint, Refused, SessionSpec


class Run(Struct):
    """One session. The other modules of this package are functions on it, one module for each topic."""

    spec: SessionSpec
    workers: Workers
    progress: Progress = field(default_factory=Progress)
    commit: CommitState = field(default_factory=CommitState)
    data: DataState = field(default_factory=DataState)
    recovery: RecoveryState = field(default_factory=RecoveryState)
    work: WorkState = field(default_factory=WorkState)

    directory: str | None = None
    """As worker 0 names it, which is on the coordinator's host."""
    counter: int = 0
    """Numbers leases, rounds, groups and commands."""
    stop_at: int | None = None
    hook_state: bytes | None = None
    closed: Closed | None = None
    failure: Refused | None = None
    answers: list[tuple[str, Answer]] = []
    """Emptied by the machine after every event."""

    @property
    def lockstep(self) -> bool:
        return self.spec.mode.is_lockstep

    @property
    def shares_batches(self) -> bool:
        return self.spec.mode.slices_batches and not self.by_files

    @property
    def by_files(self) -> bool:
        return self.data.spec is not None and self.data.spec.by_files

    @property
    def settled_directory(self) -> str | None:
        return None if 0 in self.workers.expected else self.directory

    @property
    def live(self) -> bool:
        return self.closed is None and self.failure is None

    @property
    def must_restart(self) -> bool:
        return self.failure is not None and self.failure.error == "RestartRequired"

    @property
    def stopped(self) -> bool:
        return self.stop_at is not None and self.progress.step >= self.stop_at

    @property
    def takes_updates(self) -> bool:
        """A stop that is not for an exact step lets in the local steps that workers have taken already."""
        return not self.stopped or (self.stop_at == 0 and self.spec.mode.period is not None)

    @property
    def ledger(self) -> Ledger:
        return self.progress.calls[-1].ledger

    @property
    def chief(self) -> str | None:
        return next(iter(self.workers.admitted), None)

    @property
    def leader(self) -> str | None:
        for worker in self.workers.admitted:
            if worker not in self.workers.behind and self.workers.members[worker].point != END:
                return worker
        return self.chief

    @property
    def donor(self) -> str | None:
        """The most senior member whose state is the session's."""
        return next((worker for worker in self.workers.admitted if worker not in self.workers.behind), None)

    def is_current(self, worker: str) -> bool:
        return worker in self.workers.admitted and worker not in self.workers.behind

    def needs_boundary(self, point: ProgramPoint) -> bool:
        """Whether someone has to join or catch up before the step after `place`."""
        return (
            not self.recovery.initialized
            or any(self.workers.members[worker].point <= point for worker in self.workers.behind)
            or any(
                head not in self.workers.admitted and self.workers.waiting[head].point <= point
                for head in self.workers.wait_queues.heads()
            )
        )

    def number(self) -> int:
        self.counter += 1
        return self.counter

    def start_waiting(self, worker: str, request: Next) -> None:
        self.workers.waiting[worker] = request
        self.workers.running.pop(worker, None)
        standing, has_caught_up = (worker in self.workers.admitted, self.workers.behind.get(worker)), bool(request.done)
        self.workers.wait_queues.put(worker, standing, request.point, request.wants, request.data, has_caught_up)

    def stop_waiting(self, worker: str) -> bool:
        """Says whether it was parked."""
        if self.workers.waiting.pop(worker, None) is None:
            return False
        self.workers.wait_queues.drop(worker)
        return True

    def stop_working(self, worker: str) -> None:
        if self.work.working.pop(worker, None):
            self.work.queues.drop(worker)

    def set_behind(self, worker: str, how: Lag, sat_out: bool = False) -> None:
        self.workers.behind[worker], self.workers.members[worker].sat_out = how, sat_out
        if request := self.workers.waiting.get(worker):
            self.start_waiting(worker, request)

    def answer(self, worker: str, answer: Answer) -> None:
        self.stop_waiting(worker)
        self.stop_working(worker)
        self.workers.ready.pop(worker, None)
        self.workers.reducing_stats.pop(worker, None)
        self.workers.collective_requests.pop(worker, None)
        if worker in self.workers.admitted:
            self.workers.running[worker] = None
        self.answers.append((worker, answer))

    def admit(self, worker: str) -> None:
        if worker not in self.workers.admitted:
            self.workers.admitted[worker] = None
            self.set_behind(worker, "model")

    def fail(self, error: str, text: str) -> None:
        """Ends the session. Those who wait hear of it now, and the others at their next request."""
        if not self.live:
            return
        self.failure = Refused(error, text)
        voted = self.commit.round.voted if self.commit.round else {}
        self.commit.round = None
        for worker in dict.fromkeys(
            [
                *self.workers.waiting,
                *self.workers.ready,
                *self.work.working,
                *self.workers.reducing_stats,
                *self.workers.collective_requests,
                *voted,
            ]
        ):
            self.answer(worker, self.failure)

    def name(self, worker: str) -> str:
        return f"worker {self.workers.members[worker].index}"
