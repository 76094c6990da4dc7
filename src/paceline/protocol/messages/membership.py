"""Messages by which tasks join and leave a job, and workers a session."""

from typing import Literal

from msgspec import Struct

from paceline.protocol.failures import SliceFailure
from paceline.protocol.journal import Progress
from paceline.protocol.spec import SessionSpec
from paceline.protocol.step import Message

VERSION = 8

Role = Literal["worker", "ps"]


class Hello(Message):
    """An incarnation's first request. The answer is Ok, IndexTaken, or Resend if it is too early."""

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


class IndexTaken(Message):
    """Another process has this role and index, or has not been missed yet."""

    host: str
    pid: int


class JournalCopy(Struct):
    """What a worker that joins again still knows of the session, for a coordinator that has lost its log."""

    history: int
    stop_at: int | None
    progress: Progress | None
    """Only if the worker has the state that goes with it."""

    @property
    def rank(self) -> tuple[int, ...]:
        """Is greater for a copy that is further on."""
        progress = self.progress or Progress()
        return self.history, progress.step, len(progress.calls), len(progress.results)


class Open(Message):
    """A worker becomes a member of its script's `session`-th session. The answer is Opened."""

    session: int
    spec: SessionSpec
    device: str = "cpu"
    gpu: str = ""
    """Names the device among all the job's, if NCCL may be used on it."""
    directory: str | None = None
    """As this worker names it, also in a session that only reads."""
    keeps_journal: bool = False
    """It keeps a copy of the journal, as the coordinator's host may not outlive the job."""
    journal_copy: JournalCopy | None = None
    may_share: bool = False

    @property
    def rejoins_cut_model(self) -> bool:
        """Its process has had pieces of the model, so it can go on in this session but never begin it again."""
        return self.spec.mode.is_sharded and self.journal_copy is not None


class Opened(Message):
    """The worker is a member."""

    replaying: bool
    """The others are training already, so its script has to catch up with theirs."""
    voids_state: bool = False
    """It has applied a step that the job did not confirm, so its state is of no use."""


class Withdraw(Message):
    """A worker is about to leave, so no gradient of its own may keep it waiting. It is also an event."""

    task: str


class Fail(Message):
    """Ends the session for everyone, with an error from `paceline.errors`."""

    error: str
    text: str


class Leave(Message):
    """Gives up the session without closing it. See `poison.on_failure` for the answers to one with a `failure`."""

    error: str = ""
    """The class of the exception that made it."""
    failure: SliceFailure | None = None


class Bye(Message):
    """An incarnation's last request."""

    finished: bool


class Evicted(Message):
    """The job has gone on without this incarnation."""


class Exit(Message):
    """Tells a server that it may go."""


class Lost(Message):
    """Event: a task has died, or has been out of reach for a lease."""

    task: str
    why: str


class Absent(Message):
    """Event: do not wait for this listed worker, or with None for any."""

    index: int | None


class SessionFailed(Message):
    """Event: the live session cannot go on, for a reason outside the state machine."""

    error: str
    text: str


class JobOver(Message):
    """Event: no worker is left or expected, so the servers may go. It is repeated until they have."""
