"""Messages about a script's way from one step to the next. Those of the step itself are in `protocol.step`."""

from typing import Literal

from paceline.protocol.journal import Loop
from paceline.protocol.spec import DataSpec, ProgramPoint
from paceline.protocol.step import Message

Wants = Literal["batch", "step", "look", "close"]
"""The next batch of a loop, leave to step on the script's own batch, the present state, or the session's end."""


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


class End(Message):
    """There is no more to do at this point of the script."""

    step: int
    cut: bool = False
    """A stop came before the end of the data."""
    live: bool = False
    """The job itself is at this point. Otherwise the answer comes from the journal."""


class LeftLoop(Message):
    """Event: a worker has broken out of a `batches` call. Its next request would say so too, but may be far off."""

    task: str
    point: ProgramPoint


class Resume(Message):
    """Asks how many `batches` calls come before the one that reads this data. The answer is ResumeAt."""

    signature: str


class ResumeAt(Message):
    """The number of earlier `batches` calls."""

    calls: int


class Epochs(Message):
    """Says how far a worker is in its `number`-th `epochs` loop. The answer is LoopState."""

    number: int
    loop: Loop


class LoopState(Message):
    """How far the furthest worker is in that loop."""

    loop: Loop


class Stop(Message):
    """Ends training for all: now, or at a global step."""

    at_step: int = 0


class AllReduceStats(Message):
    """Adds `values` to those that other workers send with the same key during this step, as for SyncBatchNorm."""

    key: str
    values: list[float]


class ReducedStats(Message):
    """The sum."""

    values: list[float]


class CollectiveRequest(Message):
    """Asks all workers of a cut model to run an operation together. The answer is RunCollective."""

    job: str
    about: bytes
    """What the others need to know of this worker's part."""
    trains: bool = False
    alone: bool = False
    """The operation serves one caller at a time."""
