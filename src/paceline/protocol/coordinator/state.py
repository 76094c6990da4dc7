"""The parts of the coordinator's state for one session, by topic. `Run` holds one of each.

Dicts stand in for sets throughout: their order is the same when events are replayed.
"""

from typing import Literal

from msgspec import Struct, field

from paceline.protocol import messages as m
from paceline.protocol.coordinator.queues import Queues
from paceline.protocol.ledger import Span

Lag = Literal["script", "model"]
"""What a worker lacks: only its script's latest state, or the shared model too."""


class Member(Struct):
    """A worker that has opened the session."""

    index: int
    gpu: str = ""
    host: str = ""
    point: m.ProgramPoint = m.START
    moved_at: tuple[int, int] = (0, 0)
    """The run's `work_done` when it came to that point."""
    step: int = 0
    """The global step that it was last told."""
    command: int = 0
    """The id of the LoadState that it is carrying out."""
    load_makes_current: bool = False
    told_to_stop: bool = False
    overtaken_at: m.ProgramPoint | None = None
    """Where it was told that the job is further on. It has not pulled there, so it must ask before each step."""
    keeps_journal: bool = False
    told: tuple[int, int, int] = (0, 0, 0)
    """The history, and how many calls and results, that its copy of the journal has."""
    journal_copy: m.JournalCopy | None = None
    may_share: bool = False
    is_leaving: bool = False
    sat_out: bool = False
    """It is behind only since it had no slice of the latest batch."""
    opened: int = 0
    """The run's counter when it became a member."""
    follows: m.LoopPosition | None = None
    """As of its latest Next."""
    reported: tuple[str, int, m.Usage] = ("", 0, m.Usage())
    """The plan, the steps decided and the usage in its latest report."""


class Workers(Struct):
    """Who is in the session, and what each is doing."""

    expected: dict[int, None]
    """Listed workers that the first step waits for."""
    members: dict[str, Member] = {}
    admitted: dict[str, None] = {}
    """The members that take part in steps, by seniority. The first is the chief."""
    behind: dict[str, Lag] = {}
    running: dict[str, None] = {}
    """Admitted workers that are in none of the tables below, such as those in the script's own code."""
    waiting: dict[str, m.Next] = {}
    wait_queues: Queues = field(default_factory=Queues)
    """Those who are waiting. `Run.start_waiting`, `stop_waiting` and `set_behind` keep it true."""
    ready: dict[str, m.Ready] = {}
    reducing_stats: dict[str, m.AllReduceStats] = {}
    collective_requests: dict[str, m.CollectiveRequest] = {}


class Round(Struct):
    """Gradients that will make one update, once `awaited` have reported the norm of their sum."""

    number: int
    parts: dict[str, m.Ready]
    awaited: dict[str, None] = {}
    """Workers in the all-reduce, or the numbers of shards."""
    voted: dict[str, None] = {}
    squares: dict[str, float] = {}
    was_early: bool = False
    was_ordered: bool = False
    """These two are about its all-reduce, if it has one."""
    is_shown: bool = False
    """Its workers have been sent Summed, and `awaited` are those whose StepChoice is still to come."""
    passes_on: str | None = None
    """The worker that leaves the edited gradient for those who sit out."""
    choice: tuple[str, m.StepChoice] | None = None
    """The first, and whose it is."""
    lost: dict[str, None] = {}
    """Workers that have died since it was shown."""


class Speculation(Struct):
    """Whether steps are alike enough for workers to all-reduce before they are told to."""

    patterns: dict[tuple[int, ...], bytes] = {}
    """For the latest few sets of optimizers, the flags of their last sum that was ordered."""
    is_steady: bool = False
    is_on: bool = False
    pause: float = 0.0
    """Rounds to go until workers may sum early again."""
    next_pause: float = 0.0


class PlanState(Struct):
    """The latest plan. It is revoked once it should end, and settled once its last step is known."""

    plan: m.Plan
    ranks: dict[str, int]
    """Its workers that are still there."""
    standing: m.Standing
    stop_at: int | None
    moves: int
    """These two are the run's and its balance's when the plan was granted."""
    first_lease: int
    last: m.Agreement | None = None
    shown: m.Ballot | None = None
    """These two are as in the furthest report."""
    is_revoked: bool = False
    is_settled: bool = False
    doubting: dict[str, tuple[m.RequestBody, int, m.Doubt]] = {}
    """Requests that wait until it is settled, each with the votes whose end its worker has heard."""
    fewest_votes: int = 2**62
    """Of any worker in doubt. No vote but its next can have been agreed to."""
    lost: dict[str, None] = {}


class CommitState(Struct):
    """The update that is being decided, and the group that all-reduces."""

    round: Round | None = None
    group: m.Group | None = None
    ranks: list[str] = []
    """The group's workers."""
    speculation: Speculation = field(default_factory=Speculation)
    skipped_in_a_row: int = 0
    failed_rounds: int = 0
    scores: list[bytes] = []
    """Metric states that the leader has yet to get."""


class Lease(Struct):
    """What is being worked on: one batch by all `holders` together, or by one worker all up to its exchange."""

    number: int
    spans: list[Span]
    holders: dict[str, None]
    passed: dict[str, None] = {}
    done: int = 0
    """As in the Assignment."""
    is_resized: bool = False
    """Its slices are not of equal size."""


class UsedBatch(Struct):
    """The shared batch of the latest update. The script may make further updates on it."""

    assignment: int
    span: Span
    done: int
    holders: dict[str, None]
    """The workers that have slices of it, and are still there."""
    is_whole: bool = True
    is_returned: bool = False
    is_over: bool = False
    """A holder has gone on to the next batch."""


class LoadBalance(Struct):
    """The workers' shares of a batch, and the timings that they follow."""

    shares: dict[str, int] = {}
    """Numbers of slices, or where each worker has one, their sizes. Empty while the work is divided evenly."""
    times: dict[str, list[float]] = {}
    """Each worker's latest seconds of work for a step, since the shares were last looked at."""
    seconds: dict[str, float] = {}
    """Each worker's work in that time."""
    moves: int = 0
    has_seen_gain: bool = False
    slices: int = 0
    """The number that all this was measured with."""


class DataState(Struct):
    """The live `batches` call, and who has which of its spans."""

    spec: m.DataSpec | None = None
    exhausted: tuple[int, int] | None = None
    """The latest end of an epoch that a worker has found. The others find it too."""
    leases: dict[str, Lease] = {}
    """By holder; a lease that all share is under ""."""
    reserved: dict[str, list[Span]] = {}
    """Spans that a worker may prefetch. An idle worker takes them over. No list is empty."""
    balance: LoadBalance = field(default_factory=LoadBalance)
    slices: int = 1
    """Unless the user has fixed their number: the listed workers, or the most that there have been."""
    size_matters: bool = False
    """Some step has said so."""
    used: UsedBatch | None = None
    has_further_updates: bool = False
    batches: dict[str, tuple[int, int]] = {}
    """For the latest ready batches: the index of the first worker that read each, and its hash."""
    calls_before: dict[int, int] = {}
    """For the `batches` call that scripts make after the one of this number: how many come before it in the journal."""


class EpochLoop(Struct):
    """One `epochs` loop in this job. None of it is checkpointed, since a new launch decides anew."""

    began: int
    """The run's counter at that time."""
    exit: m.LoopExit | None = None
    opening: tuple[int, bytes] = (0, b"")
    """An epoch, and the state for its opening code."""


class StateTransfer(Struct):
    """One worker's state on its way to those that are behind."""

    command_id: int
    donor: str
    point: m.ProgramPoint
    helpers: list[str]
    """Other current workers, which serve the tensors that they have alike."""
    asked: dict[str, None] = {}
    """Those whose StateOffered is still to come."""
    senders: dict[str, str] = {}
    """Those that wait for its answer, with their addresses."""
    free: list[str] = []
    """The donor and the relays, once for each further receiver that they can take."""
    queue: dict[str, m.ProgramPoint] = {}
    """Receivers that wait for their turn, and where."""
    loading: dict[str, str] = {}
    """The other receivers, each with the donor or the relay that it reads from."""

    def awaits(self, worker: str) -> bool:
        """Whether `worker` may offer this state."""
        return worker in self.asked or worker in self.loading


class RecoveryState(Struct):
    """Whether the session has its state, and the commands under way. A pair is a worker and its command's id."""

    initialized: bool = False
    initialized_at: int = 0
    initializer: tuple[str, int] | None = None
    history: int = 0
    """Counts the times that the session was initialized, at its start or from a checkpoint."""
    oldest_history: int = 0
    """Steps of earlier ones may have been redone. A session that restarts counts on from the one that failed."""
    transfer: StateTransfer | None = None
    copying: tuple[str, int] | None = None
    has_copy: bool = False
    """A worker has a copy of the servers' present state."""
    finalizing: str | None = None
    must_resize: bool = False
    """The model is to be spread over other servers, so workers stop between steps."""
    resizer: str | None = None
    """Is `copying` for that. No update is made meanwhile."""


class FailedSlice(Struct):
    """A slice on which a worker has raised."""

    worker: str
    index: int
    where: str
    """The worker and its host, in words."""
    failure: m.SliceFailure


class PoisonState(Struct):
    """The latest slices that have failed, and the error that has ended the session for one."""

    failures: list[FailedSlice] = []
    verdict: m.Refused | None = None


class SharedJob(Struct):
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


class SharedPrediction(Struct):
    """A prediction in progress."""

    receiver: str
    version: str
    pieces: int | None
    cursor: int | None = None
    taken: dict[str, int] = {}
    made: dict[int, tuple[str, int]] = {}
    """The pieces from `cursor` on that are ready, each with its worker and slot."""
    being_made: dict[int, None] = {}
    full_slots: dict[str, dict[int, None]] = {}
    first_free: int = 0
    """These three follow from `taken` and `made`, and save a search through all workers' pieces."""


class WorkState(Struct):
    """The shared work in progress, by key, and the workers that wait for a piece of it."""

    jobs: dict[str, SharedJob] = {}
    predictions: dict[str, SharedPrediction] = {}
    working: dict[str, m.Work | m.Predict] = {}
    queues: Queues = field(default_factory=Queues)
    recent_results: dict[str, tuple[bytes, bool]] = {}
    outcomes: int = 0
    """Counts the results, and the predictions that have begun to give outputs."""
