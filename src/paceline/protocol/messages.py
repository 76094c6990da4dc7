"""What tasks and the coordinator say to each other.

A task has one request in flight, and repeats it under the same number until it is answered.
A task is known by its incarnation: a random name that it never uses again after it is retired.
"""

from typing import Literal

from msgspec import Struct

from paceline.protocol.journal import Loop, Progress
from paceline.protocol.ledger import Span as Span

VERSION = 1
UNNUMBERED = -1
"""The number of a refusal of something that could not be read."""

FAILED = -1.0
"""As the `guess` of a worker whose sum ahead of its order did not finish."""

Role = Literal["worker", "ps"]
Reason = Literal["retry", "stale", "nonfinite"]


class Message(Struct, tag=True, array_like=True):
    pass


class Place(Struct, frozen=True, order=True, array_like=True):
    """Where a script is: inside its `call`-th `batches` call, or after it. Places order as scripts run."""

    call: int
    after: bool


START = Place(0, True)
END = Place(2**62, True)


class Mode(Struct, frozen=True):
    """All that the coordinator knows of a strategy."""

    servers: bool
    quorum: int | None = None
    """Gradients in one update. None is lockstep: all members, on slices of one batch."""
    max_staleness: int | None = None
    anchored: bool = False
    """A server's death would take the job back to a checkpoint, so each `batches` call begins with one."""
    period: int | None = None
    """Local steps between exchanges. A lease then covers that many batches, all its holder's own."""
    ranks: int = 0
    """If the model is cut across the workers, their number. None can join then, and a loss ends the session."""
    max_slice: float = 1.0
    """How many times the equal slice of a batch a fast worker may get."""


class Terms(Struct, frozen=True):
    """What the workers of one session must agree on."""

    mode: Mode
    agreed: dict[str, str]
    """Descriptions to compare, by what they describe, such as "parameter fc.weight"."""
    strategy: str = ""
    optimizers: int = 1
    clip_norm: float | None = None
    scales_loss: bool = False
    directory: str | None = None
    stateful: bool = False
    """The script has state that only a worker or a checkpoint can supply."""


class Reading(Struct, frozen=True):
    """The arguments of a `batches` call."""

    signature: str
    """Must match the journal's."""
    fingerprint: str
    """Must match the other live workers', as far as both go."""
    length: int | None
    batch_size: int
    epochs: int | None
    lookahead: int = 0
    by_files: bool = False
    """A position is a file, which one worker reads on its own."""


class Group(Struct, frozen=True, array_like=True):
    """One member's view of those that reduce together. A number is never used again after a failure."""

    number: int
    first: str
    """The member of rank 0. With it, the group is unique even if a coordinator has lost its log."""
    size: int
    rank: int = 0
    own_gpus: bool = False
    """Each has a GPU to itself."""
    may_share: bool = False
    """All are willing to sum in shared memory, which they can if they turn out to be on one host."""


class Portion(Struct, frozen=True, array_like=True):
    """A worker's part of a batch that is not cut evenly: `own` of `total`, after `before`."""

    before: int
    own: int
    total: int


class Roster(Struct, frozen=True, array_like=True):
    """Where the shards are."""

    version: int
    era: int
    addresses: list[str | None]
    names: list[str | None]
    holders: list[list[int]]
    """For each shard, the servers that hold it whole. Workers read from the first."""
    filling: list[list[int]]
    """For each shard, the servers that are getting a copy."""


# Requests


class Hello(Message):
    role: Role
    index: int
    workers: int
    servers: int
    """0 from a server that was told only the coordinator's address."""
    copies: int = 1
    host: str = ""
    pid: int = 0
    address: str = ""
    """Where a server listens."""
    local_to: str = ""
    """Names the set of processes in which `pid` has a meaning."""
    version: int = VERSION
    job: str = ""
    evaluator: bool = False


class Memory(Struct):
    """What a worker that was in a session before still knows of it."""

    history: int
    stop_at: int | None
    progress: Progress | None
    """Only if the worker has the state that goes with it."""

    @property
    def rank(self) -> tuple[int, ...]:
        progress = self.progress or Progress()
        return self.history, progress.step, len(progress.calls), len(progress.results)


class Open(Message):
    session: int
    terms: Terms
    device: str = "cpu"
    gpu: str = ""
    """Names the device among all the job's, if NCCL may be used on it."""
    home: str | None = None
    """The directory as this worker names it, also in a session that only reads."""
    remembers: bool = False
    """It keeps a copy of the journal, as the coordinator's host may not outlive the job."""
    memory: Memory | None = None
    may_share: bool = False


class Next(Message):
    """A worker is at a boundary between steps, and waits until it may go on."""

    place: Place
    wants: Literal["batch", "step", "look", "close"]
    reading: Reading | None = None
    passed: int = 0
    """The deal that it lets go by without a gradient."""
    exhausted: tuple[int, int] | None = None
    """An epoch, and how many ready batches it turned out to have."""
    done: int = 0
    """The ticket of the duty that it has just carried out."""
    needs_model: bool = False
    used: int | None = None
    """With `passed`, as in Ready."""


class Ready(Message):
    """A gradient is complete and, with servers, staged. It is a mean; `weight` says over how much."""

    gradient: int
    place: Place
    deal: int
    """0 for a step without a lease."""
    optimizers: tuple[int, ...]
    basis: int
    """How many updates of these optimizers the weights behind the gradient had seen."""
    weight: float
    loss: float
    examples: int = 0
    squares: float = 0.0
    """The squared norm. With a collective it is known only afterwards, in the vote."""
    rates: bytes = b""
    era: int = 0
    roster: int = 0
    scores: bytes = b""
    """Metric states, passed on to the lead."""
    digest: str = ""
    """Of a first hand-fed batch."""
    present: bytes = b""
    """For a collective: a byte of flags for each tensor, saying what this worker has for it."""
    sent: int = 0
    """Bytes of tensors that this worker has sent in the session."""
    alone: bool = False
    """From a lone process, which has no collective to wait for and so gives `squares` now."""
    tally: list[float] = []
    """Added to those of the other gradients that are applied."""
    used: int | None = None
    """How many of the lease's batches, or of its file's further examples, are behind it; None for all."""
    unpacked: int = 0
    """What `sent` would have been without compression."""
    spent: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)
    """Seconds on data, computing, exchanging and waiting, since its last gradient."""
    guess: float = 0.0
    """If it has the sum already: the total weight that was assumed. `squares` are then the sum's."""
    group: int = 0


class Pool(Message):
    """Adds `values` to those that other members send with the same key during this step."""

    key: str
    values: list[float]


class Muster(Message):
    """Asks all workers of a cut model to do a job together."""

    job: str
    about: bytes
    """What the others need to know of this worker's part."""
    trains: bool = False
    alone: bool = False
    """The job serves one caller at a time."""


class Vote(Message):
    round: int
    squares: float | None
    """None if the collective failed."""
    sent: int = 0
    unpacked: int = 0
    cause: str = ""
    """Why it failed, in the library's words."""


class Restored(Message):
    ticket: int
    progress: Progress | None
    """None if no step was lost."""


class Freeze(Message):
    """Asks for the progress, and for a snapshot of the servers at the same point."""

    unless_step: int | None = None
    optimizer: bool = False
    told: tuple[int, int, int] = (0, 0, 0)
    """The history, and how many calls and results, that the worker has from its last Freeze."""


class FreezeSoon(Message):
    """Lets the servers get the memory for a snapshot ready."""


class Work(Message):
    """Takes part in a task that whoever calls may share: an evaluation or a save."""

    key: str
    step: int
    lasting: bool
    """A restarted script will ask again, so the result goes into the journal."""
    version: str | None = None
    """Of the caller's weights. None only asks whether there is anything left to do."""
    pieces: int | None = None
    chief_first: bool = False
    finished: tuple[int, bytes] | None = None
    result: bytes | None = None


class Stream(Work):
    """Takes part in a prediction. The receiver ends it with a `result`."""

    made: int | None = None
    """The slot in which the sender has left the piece that it was given."""
    cursor: int | None = None
    """From the receiver: the piece that it needs next."""


class Resume(Message):
    """Asks how many `batches` calls come before the one that reads this data."""

    signature: str


class HookState(Message):
    """Leaves the state of the chief's hooks for the next chief, or with None only asks. Also the answer."""

    state: bytes | None


class Epochs(Message):
    number: int
    loop: Loop


class Stop(Message):
    at_step: int = 0


class Withdraw(Message):
    """A worker is about to leave, so no gradient of its own may keep it waiting. It is also an event."""

    task: str


class Finish(Message):
    """The chief has put the session's final state where the others can get it."""

    where: str


class Fail(Message):
    error: str
    text: str


class Leave(Message):
    """Gives up the session without closing it."""

    error: str = ""
    """The class of the exception that made it."""


class Bye(Message):
    finished: bool


class Fetch(Message):
    """A server asks for the records that follow `after`, which acknowledges those before."""

    after: int
    measured: tuple[int, dict[int, float]] | None = None
    """A round, and the squared norm of its gradient on each shard."""
    filled: list[int] = []
    """The Refill records that it has completed."""
    draining: bool = False


# The servers' log


class Part(Struct, frozen=True, array_like=True):
    worker: str
    gradient: int
    weight: float


class Reset(Message):
    era: int


class Measure(Message):
    round: int
    parts: list[Part]


class Commit(Message):
    parts: list[Part]
    optimizers: tuple[int, ...]
    rates: bytes
    scale: float


class Drop(Message):
    worker: str
    gradient: int | None
    """None drops all that the servers keep for a retired task."""


class Snapshot(Message):
    reader: str
    optimizer: bool
    sources: list[str | None]
    """The server that takes it, for each shard."""


class SnapshotSoon(Message):
    sources: list[str | None]


class Refill(Message):
    shard: int
    source: str
    address: str
    target: str


class Trace(Message):
    """Starts or ends the recording of a profile. It is also an event."""

    name: str
    on: bool


Record = Reset | Measure | Commit | Drop | Snapshot | SnapshotSoon | Refill | Trace


# Answers


class Ok(Message):
    pass


class Refused(Message):
    error: str
    """The name of a class in `paceline.errors`."""
    text: str


class Retired(Message):
    """The job has gone on without this incarnation."""


class Taken(Message):
    """Another process has this role and index, or has not been missed yet."""

    host: str
    pid: int


class Opened(Message):
    replaying: bool


class Deal(Message):
    number: int
    span: Span
    part: int = 0
    parts: int = 1
    upcoming: list[Span] = []
    more: list[Span] = []
    """The batches of the further local steps before the exchange."""
    offset: int = 0
    size: int = 0
    """In a file: the example to go on from, and how many make a batch."""
    portion: Portion | None = None


class End(Message):
    """There is no more to do at this place."""

    step: int
    cut: bool = False
    """A stop came before the end of the data."""
    live: bool = False
    """The job itself is here; otherwise this is the journal speaking."""


class Decision(Message):
    reason: Reason | None
    """None if the update was applied."""
    loss: float | None = None
    norm: float | None = None
    scale: float = 1.0
    deal: Deal | None = None
    scores: list[bytes] = []
    rates: bytes | None = None
    """The update's, where they were not this worker's."""
    same_batches: bool = False
    weight: float = 0.0
    tally: list[float] = []


class Again(Message):
    """The gradient still counts, but has to be staged or reduced once more."""


class Reduce(Message):
    round: int
    group: Group
    share: float
    """This worker's weight over the round's; 0 if it sits out."""
    optimizers: tuple[int, ...]
    present: bytes
    """The union of the workers' flags."""
    weight: float = 0.0
    """The round's."""


class Assist(Message):
    """Take part in a job now. It may answer any request that waits."""

    job: str
    callers: dict[int, bytes]
    is_own: bool
    """Otherwise the request is to be made again afterwards."""
    gradient_waits: bool
    """Some worker has offered its gradient already."""
    group: str
    """Names these incarnations of the workers."""
    own_gpus: bool


class Pooled(Message):
    values: list[float]


class Restore(Message):
    """Duty: begin an era, from memory, a checkpoint or the script's own weights."""

    ticket: int
    step: int | None
    """Where the session had got to; None at its start."""


class Share(Message):
    """Duty: leave a parcel with your state for those who are behind."""

    ticket: int
    model: bool


class CatchUp(Message):
    """Duty: take over the state in a parcel, or go on from the shared model alone if there is none."""

    ticket: int
    parcel: int | None


class Hold(Message):
    """Duty: keep a copy of the servers' state, as the scripts are about to pass a point of no return."""

    ticket: int


class Conclude(Message):
    """Duty: all members are closing; answer with Finish."""


class Closed(Message):
    where: str
    chief: int


class Frozen(Message):
    news: "News | None"
    """None while the servers have no state to give."""


class Piece(Message):
    number: int | None
    """None: get the shared weights, and ask again with their version."""
    slot: int = 0
    """Where a piece of a prediction may be left."""


class Receive(Message):
    """This worker gets the prediction's outputs. It says where to start."""


class Due(Message):
    where: tuple[str, int] | None
    """The worker and the slot that have the next piece; None after the last."""


class Resumed(Message):
    calls: int


class Merge(Message):
    states: list[bytes]


class Result(Message):
    value: bytes
    replayed: bool = False
    own_copy: bool = False


class Looped(Message):
    loop: Loop


class Records(Message):
    first: int
    records: list[Record]


class Exit(Message):
    pass


class News(Struct, array_like=True):
    """The progress, without so many calls and results at its start, which the worker has."""

    calls: int
    results: int
    progress: Progress


class View(Struct, array_like=True):
    """The session as one worker should see it, sent with every answer."""

    step: int = 0
    updates: list[int] = []
    examples: int = 0
    loss_scale: float = 1.0
    history: int = 0
    """Rises when the session goes back to a checkpoint."""
    stop: bool = False
    current: bool = False
    """This worker is a member, and has the session's state."""
    chief: bool = False
    lead: bool = False
    """Runs the chief's hooks: the chief, unless it sits out or is closing."""
    attention: bool = False
    """Come to a boundary before the next step."""
    save: bool = False
    index: int = 0
    """The end of the servers' log."""
    roster: Roster | None = None
    stop_at: int | None = None
    tally: list[float] = []
    """Of the `batches` call that this worker is in, or last left."""
    news: News | None = None
    guess: float = 0.0
    """The total weight with which to sum the next gradient ahead of its order; 0 to wait for that."""


WorkerRequest = (
    Open | Next | Ready | Pool | Muster | Vote | Restored | Freeze | FreezeSoon | Work | Stream
    | Resume | HookState | Epochs | Stop | Withdraw | Finish | Fail | Leave
)  # fmt: skip
Body = Hello | Bye | Fetch | WorkerRequest
Answer = (
    Ok | Refused | Retired | Taken | Opened | Deal | End | Decision | Again | Reduce | Pooled | Assist
    | Restore | Share | CatchUp | Hold | Conclude | Closed
    | Frozen | Piece | Merge | Receive | Due | Result | Resumed | HookState | Looped | Records | Exit
)  # fmt: skip


class Reply(Struct, array_like=True):
    number: int
    body: Answer
    view: View | None = None


# Events: everything that can change the machine


class Request(Message):
    sender: str
    number: int
    body: Body


class Lost(Message):
    task: str
    why: str


class Left(Message):
    """A worker has broken out of a `batches` call. Its next request would say so too, but may be far off."""

    task: str
    place: Place


class Absent(Message):
    """Do not wait for this listed worker, or with None for any."""

    index: int | None


class Published(Message):
    step: int


class Broken(Message):
    """The live session cannot go on, for a reason outside the machine."""

    error: str
    text: str


class Over(Message):
    """No worker is left or expected, so the servers may go. It is repeated until they have."""


Event = Request | Lost | Left | Absent | Published | Broken | Over | Trace | Withdraw
