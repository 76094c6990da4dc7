"""A plan lets the workers of a steady all-reduce job decide steps among themselves, until it is revoked.

They tell the coordinator afterwards, in reports. A report says where the job stands, and not what has changed, so any
worker's will do, and one may be lost or come twice.
"""

from typing import Literal

from msgspec import Struct, structs

from paceline.protocol.journal import Progress
from paceline.protocol.ledger import Span
from paceline.protocol.peers import Ballot, Choice
from paceline.protocol.spec import ProgramPoint
from paceline.protocol.step import FurtherUpdate, Group, Message

Doubt = Literal["", "holds", "dropped"]
"""A worker has agreed to a step, and has not heard the vote's end. It holds the sum, or its script has dropped it."""
Agreement = Ballot | Choice
"""The merger of a vote to which all have agreed."""


class Standing(Struct, frozen=True, array_like=True):
    """How far a plan has come. It is the same on every worker that has heard the end of as many votes."""

    progress: Progress
    """Of the journal's calls, it has only the one that the plan is in, if any."""
    skipped_in_a_row: int = 0
    span: Span | None = None
    """The shared batch that is next, which the ledger has given out already."""
    used: FurtherUpdate | None = None
    """The one before it, as a further update would name it."""
    has_further_updates: bool = False
    votes: int = 0
    decided: int = 0
    """Steps, whether applied or skipped."""
    batches: int = 0
    """Those of them that were no further update."""
    shown: tuple[tuple[int, ...], bool] | None = None
    """While scripts that step by themselves have a sum: its optimizers, and whether it is for a further update."""


class Plan(Struct, frozen=True, array_like=True):
    """Steps that are like the last ones may be decided by a vote in `group`. Each worker keeps its slices."""

    number: int
    group: Group
    point: ProgramPoint
    patterns: dict[tuple[int, ...], bytes]
    """For some optimizers, the flags of their latest ordered sum."""
    size_matters: bool
    start: Standing
    batch_size: int = 0
    lookahead: int = 0
    """These two are for shared batches."""
    files: dict[int, tuple[int, int]] = {}
    """By `serial`: the offset at the start, and the examples that a step uses. Only with a copy of the journal."""

    @property
    def name(self) -> str:
        """Unique even if a coordinator has lost its log."""
        return f"{self.group.first} {self.number}"

    def write(self, standing: Standing, journal: Progress) -> None:
        """Brings the journal to `standing`. Its ledger then counts `standing.span` as given out."""
        now = standing.progress
        journal.step, journal.updates, journal.examples = now.step, now.updates, now.examples
        journal.loss_scale, journal.steps_at_scale = now.loss_scale, now.steps_at_scale
        if not now.calls:
            return
        call, theirs = journal.calls[-1], now.calls[-1]
        call.last_step, call.tally = theirs.last_step, theirs.tally
        if self.batch_size:
            call.ledger = structs.replace(theirs.ledger.copy(), bookmarks=call.ledger.bookmarks)
        for serial, (offset, size) in self.files.items():
            call.ledger.within[serial] = offset + size * standing.batches


def lease_number(first: int, batches: int) -> int:
    """Of a plan's shared batch after so many others. It is none that the coordinator gives out."""
    return first + (batches << 32)


def may_be_short(span: Span, slices: int) -> bool:
    """Some worker may have no slice of such a batch, and would not come to its sum."""
    return span.stop - span.start < 2 * slices


class PlannedStep(Struct, frozen=True, array_like=True):
    """One step of a plan, for the run's history."""

    step: int
    """The global step after it."""
    reason: str | None
    loss: float
    weight: float
    examples: int
    seconds: float
    """What it took on the worker that reports it."""


class Usage(Struct, frozen=True, array_like=True):
    """One worker's own figures, summed since the plan began."""

    steps: int = 0
    examples: int = 0
    """These two are of applied updates."""
    spent: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)
    busy: tuple[float, ...] = ()
    """The seconds of work in each of its latest steps. Empty if it runs its slices as one."""
    sent: int = 0
    unpacked: int = 0
    """These two are of the whole session, as in Ready."""


class PlanReport(Struct, frozen=True, array_like=True):
    """It goes with a worker's heartbeats, and with each of its requests."""

    plan: str
    standing: Standing
    last: Agreement | None = None
    """For a worker that is in doubt about that vote."""
    shown: Ballot | None = None
    doubt: Doubt = ""
    usage: Usage = Usage()
    records: tuple[PlannedStep, ...] = ()
    bookmark: tuple[int, bytes] | None = None
    """The latest of this worker's source, with its epoch."""


class Heartbeat(Message):
    """Event: a worker's latest report. It is sent beside the training, which never waits for the Receipt."""

    task: str
    report: PlanReport


class Receipt(Message):
    """What the coordinator says to a Heartbeat."""

    plan: str
    is_in_force: bool
    step: int
    """The coordinator has the records up to this one."""
