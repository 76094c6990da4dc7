"""The coordinator's state for one session: its seats, leases and open round."""

from typing import Literal

from msgspec import Struct, field

from paceline.protocol.journal import Progress
from paceline.protocol.ledger import Ledger, Span
from paceline.protocol.messages import (
    END,
    START,
    Answer,
    Closed,
    Group,
    Memory,
    Muster,
    Next,
    Place,
    Pool,
    Reading,
    Ready,
    Refused,
    Stream,
    Terms,
    Work,
)
from paceline.protocol.queues import Queues


class Seat(Struct):
    """A worker that has opened the session."""

    index: int
    gpu: str = ""
    place: Place = START
    step: int = 0
    """The global step that it was last told."""
    duty: int = 0
    """The ticket of the CatchUp that it is carrying out."""
    duty_catches_up: bool = False
    told_to_stop: bool = False
    overtaken_at: Place | None = None
    """Where it was told that the job is further on. It has not pulled there, so it must ask before each step."""
    remembers: bool = False
    told: tuple[int, int, int] = (0, 0, 0)
    """The history, and how many calls and results, that its copy of the journal has."""
    memory: Memory | None = None
    may_share: bool = False
    is_leaving: bool = False
    sat_out: bool = False
    """It is behind only since it had no slice of the latest batch."""


class Lease(Struct):
    """What is being worked on: one batch by all `holders` together, or by one worker all up to its exchange."""

    number: int
    spans: list[Span]
    holders: dict[str, None]
    passed: dict[str, None] = {}


class Round(Struct):
    """Gradients that will make one update, once `awaited` have reported the norm of their sum."""

    number: int
    parts: dict[str, Ready]
    awaited: dict[str, None] = {}
    """Workers in the collective, or the numbers of shards."""
    voted: dict[str, None] = {}
    squares: dict[str, float] = {}
    guess: float = 0.0
    """The weight that the workers' sum is a mean over, if they made it ahead of its order."""


class Ahead(Struct):
    pattern: tuple[tuple[int, ...], bytes] | None = None
    """The optimizers and the flags of the last sum that was ordered."""
    is_steady: bool = False
    weight: float = 0.0
    pause: float = 0.0
    """Rounds to go until workers may guess again."""
    next_pause: float = 0.0


class Balance(Struct):
    shares: dict[str, int] = {}
    """Empty while they are equal."""
    times: dict[str, list[float]] = {}
    """Each worker's latest seconds of work for a step, since the shares were last looked at."""
    seconds: float = 0.0
    moves: int = 0
    has_seen_gain: bool = False


class Parcel(Struct):
    ticket: int
    donor: str
    place: Place
    model: bool
    left: bool = False


class Task(Struct):
    """An evaluation or a save in progress."""

    version: str
    pieces: int | None
    own_copy: bool
    states: dict[int, bytes] = {}
    taken: dict[str, int] = {}
    """The piece that each worker has; -1 stands for the merge."""
    issued: int = 0
    returned: list[int] = []
    """The pieces below `issued` that came back unfinished, in order."""


class Flow(Struct):
    """A prediction in progress."""

    receiver: str
    version: str
    pieces: int | None
    cursor: int | None = None
    taken: dict[str, int] = {}
    made: dict[int, tuple[str, int]] = {}
    """The pieces from `cursor` on that are ready, each with its worker and slot."""


class Run(Struct):
    """Dicts stand in for sets throughout: their order is the same when events are replayed."""

    terms: Terms
    expected: dict[int, None]
    """Listed workers that the first step waits for."""
    progress: Progress = field(default_factory=Progress)
    home: str | None = None
    """The directory as worker 0 names it, which is on the coordinator's host."""
    counter: int = 0
    """Numbers deals, rounds, groups and tickets."""

    seats: dict[str, Seat] = {}
    members: dict[str, None] = {}
    """By seniority. The first is the chief."""
    behind: dict[str, Literal["script", "model"]] = {}
    """Members that sat a step out, and those that do not even have the shared model."""
    running: dict[str, None] = {}
    """Members that are neither ready, pooling nor parked."""
    parked: dict[str, Next] = {}
    lobby: Queues = field(default_factory=Queues)
    """Those who are parked. `park`, `unpark` and `set_behind` keep it true."""
    ready: dict[str, Ready] = {}
    pooling: dict[str, Pool] = {}
    mustering: dict[str, Muster] = {}

    founded: bool = False
    founded_at: int = 0
    founder: tuple[str, int] | None = None
    history: int = 0
    parcel: Parcel | None = None
    hold: tuple[str, int] | None = None
    held: bool = False
    concluding: str | None = None
    closed: Closed | None = None
    failure: Refused | None = None

    reading: Reading | None = None
    exhausted: tuple[int, int] | None = None
    """The latest end of an epoch that a worker has found. The others find it too."""
    leases: dict[str, Lease] = {}
    """By holder; a lease that all share is under ""."""
    reserved: dict[str, list[Span]] = {}
    """Spans that a worker may prefetch. An idle worker takes them over. No list is empty."""
    round: Round | None = None
    group: Group | None = None
    ranks: list[str] = []
    """The group's members."""
    ahead: Ahead = field(default_factory=Ahead)
    balance: Balance = field(default_factory=Balance)
    stop_at: int | None = None
    skipped_in_a_row: int = 0
    failed_rounds: int = 0
    scores: list[bytes] = []
    hook_state: bytes | None = None

    tasks: dict[str, Task] = {}
    flows: dict[str, Flow] = {}
    working: dict[str, Work | Stream] = {}
    work_queues: Queues = field(default_factory=Queues)
    recent_results: dict[str, tuple[bytes, bool]] = {}

    answers: list[tuple[str, Answer]] = []
    """Emptied by the machine after every event."""

    @property
    def lockstep(self) -> bool:
        return self.terms.mode.quorum is None

    @property
    def shares_batches(self) -> bool:
        return self.terms.mode.quorum is None and self.terms.mode.period is None and not self.by_files

    @property
    def by_files(self) -> bool:
        return self.reading is not None and self.reading.by_files

    @property
    def settled_home(self) -> str | None:
        return None if 0 in self.expected else self.home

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
        return not self.stopped or (self.stop_at == 0 and self.terms.mode.period is not None)

    @property
    def ledger(self) -> Ledger:
        return self.progress.calls[-1].ledger

    @property
    def chief(self) -> str | None:
        return next(iter(self.members), None)

    @property
    def lead(self) -> str | None:
        for worker in self.members:
            if worker not in self.behind and self.seats[worker].place != END:
                return worker
        return self.chief

    @property
    def donor(self) -> str | None:
        """The most senior member whose state is the session's."""
        return next((worker for worker in self.members if worker not in self.behind), None)

    def is_current(self, worker: str) -> bool:
        return worker in self.members and worker not in self.behind

    def needs_boundary(self, place: Place) -> bool:
        """Whether someone has to join or catch up before the step after `place`."""
        return (
            not self.founded
            or any(self.seats[worker].place <= place for worker in self.behind)
            or any(head not in self.members and self.parked[head].place <= place for head in self.lobby.heads())
        )

    def number(self) -> int:
        self.counter += 1
        return self.counter

    def park(self, worker: str, request: Next) -> None:
        self.parked[worker] = request
        self.running.pop(worker, None)
        standing, has_caught_up = (worker in self.members, self.behind.get(worker)), bool(request.done)
        self.lobby.put(worker, standing, request.place, request.wants, request.reading, has_caught_up)

    def unpark(self, worker: str) -> bool:
        """Says whether it was parked."""
        if self.parked.pop(worker, None) is None:
            return False
        self.lobby.drop(worker)
        return True

    def stop_working(self, worker: str) -> None:
        if self.working.pop(worker, None):
            self.work_queues.drop(worker)

    def set_behind(self, worker: str, how: Literal["script", "model"], sat_out: bool = False) -> None:
        self.behind[worker], self.seats[worker].sat_out = how, sat_out
        if request := self.parked.get(worker):
            self.park(worker, request)

    def answer(self, worker: str, answer: Answer) -> None:
        self.unpark(worker)
        self.stop_working(worker)
        self.ready.pop(worker, None)
        self.pooling.pop(worker, None)
        self.mustering.pop(worker, None)
        if worker in self.members:
            self.running[worker] = None
        self.answers.append((worker, answer))

    def admit(self, worker: str) -> None:
        if worker not in self.members:
            self.members[worker] = None
            self.set_behind(worker, "model")

    def fail(self, error: str, text: str) -> None:
        """Ends the session. Those who wait hear of it now, and the others at their next request."""
        if not self.live:
            return
        self.failure = Refused(error, text)
        voted = self.round.voted if self.round else {}
        self.round = None
        for worker in dict.fromkeys([*self.parked, *self.ready, *self.working, *self.pooling, *self.mustering, *voted]):
            self.answer(worker, self.failure)

    def name(self, worker: str) -> str:
        return f"worker {self.seats[worker].index}"
