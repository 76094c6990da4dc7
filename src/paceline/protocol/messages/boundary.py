"""Messages about a script's way from one step to the next. Those of the step itself are in `protocol.step`."""

from typing import Literal

from msgspec import Struct, field

from paceline.protocol.journal import Finding, Loop, Marks
from paceline.protocol.plan import PlanReport
from paceline.protocol.spec import DataSpec, ProgramPoint
from paceline.protocol.step import Message

Wants = Literal["batch", "step", "epoch", "look", "close"]
"""The next batch, leave to step on the script's own batch or to begin an epoch, the present state, or the end."""
Combination = Literal["sum", "min", "max", "list"]


class LoopPosition(Struct, frozen=True, array_like=True):
    """An epoch of the script's `number`-th `epochs` loop."""

    number: int
    epoch: int


class LoopExit(Struct, frozen=True, array_like=True):
    """Where a script broke out of an `epochs` loop: in which epoch, after how many `batches` calls, at which step."""

    position: LoopPosition
    calls: int
    step: int


class Next(Message):
    """A worker waits between steps. It gets what it `wants`, or first a command from `messages.recovery`."""

    point: ProgramPoint
    wants: Wants
    data: DataSpec | None = None
    passed: int = 0
    """The assignment that it lets go by without a gradient."""
    exhausted: tuple[int, int] | None = None
    """An epoch, and how many ready batches it turned out to have."""
    done: int = 0
    """The id of the command that it has just carried out."""
    needs_model: bool = False
    """The state that it has just loaded showed that its weights differ from the sender's."""
    used: int | None = None
    """With `passed`, as in Ready."""
    unfinished: int = 0
    """The assignment on which it could not make a further update."""
    follows: LoopPosition | None = None
    """Where it is in an `epochs` loop that began without it."""
    loop_exit: LoopExit | None = None
    """Its script's latest."""
    ran_ahead: bool = False
    """It has run code of an epoch that the others never began, so it needs their state."""


class End(Message):
    """There is no more to do at this point of the script."""

    step: int
    cut: bool = False
    """A stop came before the end of the data."""
    live: bool = False
    """The job itself is at this point. Otherwise the answer comes from the journal."""
    loop_exit: LoopExit | None = None
    """Another worker has left the loop that this one follows, so this one leaves it too."""


class LeftLoop(Message):
    """Event: a worker has broken out of a `batches` call. Its next request would say so too, but may be far off."""

    task: str
    point: ProgramPoint
    report: PlanReport | None = None


class Resume(Message):
    """Asks how many `batches` calls come before the one that reads this data. The answer is ResumeAt."""

    signature: str
    calls: int = 0
    """The number of the script's last call."""
    marks: Marks = field(default_factory=dict)
    goes_on: bool = True
    """The script has passed `resume`, so only the journal's latest call can be this one."""
    is_sure: bool = False
    """Further readings of the data gave the same marks."""
    only_asks: bool = False
    """It decides nothing, and wants only the `signature`."""


class ResumeAt(Message):
    """The number of earlier `batches` calls."""

    calls: int
    finding: Finding | None = None
    signature: str = ""
    """If the worker `only_asks`: that of the journal's call which its next one may go on in."""


class Epochs(Message):
    """Says how far a worker is in its `number`-th `epochs` loop. The answer is LoopState."""

    number: int
    loop: Loop
    opening: bytes = b""
    """The state on which the next epoch's opening code runs, for a restarted script that skips to there."""


class LoopState(Message):
    """How far the furthest worker is in that loop."""

    loop: Loop
    opening: bytes = b""
    is_late: bool = False
    """The loop had begun when the worker that asks opened the session."""
    loop_exit: LoopExit | None = None


class Stop(Message):
    """Ends training for all: now, or at a global step."""

    at_step: int = 0


class AllReduceStats(Message):
    """Adds `values` to those that other workers send with the same key during this step, as for SyncBatchNorm."""

    key: str
    values: list[float]
    op: Combination = "sum"
    assignment: int = 0
    """Of the shared batch that they are about, if the sender wants to know whether that is still whole."""


class ReducedStats(Message):
    """The sum, the least or the greatest; or for "list", the values of `workers` in a row."""

    values: list[float]
    workers: list[str] = field(default_factory=list)
    is_void: bool = False
    """A slice is missing, so the step will not count."""


class Connected(Message):
    """The CONNECT operation of this number has ended well on this worker."""

    number: int


class OperationFailed(Message):
    """This worker has given up the process groups of this number."""

    number: int
    cause: str


class HoldsPieces(Message):
    """The chief has distributed the model for good, and this worker has its pieces."""


class SaveAndEnd(Message):
    """Command: a cut model cannot go on, so save it and send Fail."""

    cause: str
