"""The parts of a step that pass between the worker protocol and the layers above it.

In order: an Assignment of data, the worker's Ready, under all-reduce a Reduce and a Vote, and the Decision.
Under a plan, each worker makes the Decision itself.
A script that steps its optimizer itself gets Summed before that, and answers with a StepChoice.
Backends and the transaction fill them in and read them. Only the worker protocol sends and receives them.
"""

from typing import Literal

from msgspec import Struct

from paceline.protocol.alerts import Alert
from paceline.protocol.ledger import Span
from paceline.protocol.spec import ProgramPoint

Reason = Literal["retry", "stale", "nonfinite", "skipped"]
"""Why an update was not applied."""

WHOLE_ORDER = -1
"""As the position of a BatchSample that stands for a sampler's order of the whole epoch."""


class Message(Struct, tag=True, array_like=True):
    """Its class name is its tag on the wire, so renaming one needs a new protocol version."""


class SliceShare(Struct, frozen=True, array_like=True):
    """A worker's part of a batch that is not cut evenly: `own` of `total`, after `before`."""

    before: int
    own: int
    total: int


class Assignment(Message):
    """The data that a worker is to train on next: of the `parts` slices of a span, `carries` from number `part` on."""

    number: int
    """Of the lease, which the coordinator takes back if the worker dies."""
    span: Span
    part: int = 0
    parts: int = 1
    upcoming: list[Span] = []
    """What it may prefetch."""
    more: list[Span] = []
    """The batches of the further local steps before the exchange."""
    offset: int = 0
    size: int = 0
    """In a file: the example to go on from, and how many make a batch."""
    portion: SliceShare | None = None
    carries: int = 1
    in_turns: bool = False
    """Some worker carries several slices."""
    done: int = 0
    """The updates on this batch that were decided before it had to be assigned again."""
    bookmark: bytes = b""
    """The ledger's, for the span's file or epoch."""


class FurtherUpdate(Struct, frozen=True, array_like=True):
    """Marks a gradient as one more on a shared batch, which `done` updates have used already, as in a GAN."""

    assignment: int
    span: Span
    done: int


class BatchSample(Struct, frozen=True, array_like=True):
    """What one worker has read at a position: a hash to compare with the others', or a bookmark for the ledger."""

    epoch: int
    position: int
    digest: int
    bookmark: bytes = b""


class GradientCheck(Struct, frozen=True, array_like=True):
    """What a worker knows that bears on whether its gradient is suspect."""

    usual: tuple[float, float] | None
    """The range outside which a norm is far from its recent ones; None if it has none."""
    may_overflow: bool = False
    """A loss scale is in use, and could fall further."""
    slices: tuple[int, ...] = ()
    """Tells its slices of the batch from all others. Empty if computing them again might give another result."""
    has_weight: bool = True
    """Otherwise there is nothing to judge."""


Limits = tuple[float, float]
"""The greatest loss, and the greatest norm, of an update that is to be applied."""


class Ready(Message):
    """A gradient is complete and, with servers, staged. It is a mean; `weight` says over how much."""

    gradient: int
    """Counts this worker's gradients."""
    point: ProgramPoint
    assignment: int
    """0 for a step without one, and for a further update."""
    optimizers: tuple[int, ...]
    basis: int
    """How many updates of these optimizers the weights behind the gradient had seen."""
    weight: float
    loss: float
    examples: int = 0
    squares: float = 0.0
    """The squared norm. After an ordered all-reduce it comes in the Vote instead."""
    rates: bytes = b""
    generation: int = 0
    shard_map: int = 0
    """The version under which it was staged."""
    scores: bytes = b""
    """Metric states, passed on to the leader."""
    digest: str = ""
    """Of a first hand-fed batch."""
    present: bytes = b""
    """For an all-reduce: a byte of flags for each tensor, saying what this worker has for it."""
    sent: int = 0
    """Bytes of tensors that this worker has sent in the session."""
    alone: bool = False
    """From a lone process, which has no all-reduce to wait for and so gives `squares` now."""
    tally: list[float] = []
    """Added to those of the other gradients that are applied."""
    used: int | None = None
    """How many of the assignment's batches, or of its file's further examples, are behind it; None for all."""
    unpacked: int = 0
    """What `sent` would have been without compression."""
    spent: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)
    """Seconds on data, computing, exchanging and waiting, since its last gradient."""
    summed_in: int = 0
    """The group in which it has been summed early. `squares` are then as in a Vote."""
    broken_group: int = 0
    """One that this worker has had to close."""
    further: FurtherUpdate | None = None
    size_matters: bool = False
    """Its passes drew random numbers or wrote a buffer, so a slice of another size would change the result."""
    is_joined: bool = False
    """The worker ran its slices as one."""
    draws: int = 0
    """If it drew from NumPy's global generator or `random`: a hash of the state that it drew from."""
    samples: tuple[BatchSample, ...] = ()
    awaits_script: bool = False
    """The script decides whether to step, once it has seen the sum."""
    gathered_from: int = 0
    """How many workers' rows are behind it, if it depends on others' at all; -1 if some could not be read."""
    holds_sum: bool = False
    """An early sum has replaced some of this worker's own gradient. So it can count only beside others like it."""
    torn_at: int = 0
    """The number of a small sum that failed in the group on this worker, and may have ended well on others."""
    is_void: bool = False
    """A bit of a weight seems to have flipped during its passes; or under Hybrid, a worker was lost during them."""
    own_norm: float | None = None
    """Of this worker's gradient, before any sum."""
    check: GradientCheck | None = None
    weight_sample: dict[int, int] = {}
    """Hashes of a part of the weights behind it. Workers that have the same key must have the same hash."""
    limits: Limits | None = None
    saves_next: bool = False
    """A checkpoint will follow the update, so all workers should wait between the two steps to compare weights."""


class Group(Struct, frozen=True, array_like=True):
    """One worker's view of those that reduce together. A number is never used again after a failure."""

    number: int
    first: str
    """The worker of rank 0. With it, the group is unique even if a coordinator has lost its log."""
    size: int
    rank: int = 0
    own_gpus: bool = False
    """Each has a GPU to itself."""
    may_share: bool = False
    """All are willing to sum in shared memory, which they can if they turn out to be on one host."""
    may_sum_early: bool = False


class Reduce(Message):
    """The order to all-reduce, once every worker is ready or sits the step out."""

    round: int
    group: Group
    share: float
    """This worker's weight over the round's; 0 if it sits out."""
    optimizers: tuple[int, ...]
    present: bytes
    """The union of the workers' flags."""
    weight: float = 0.0
    """The round's."""
    is_first: bool = False
    """No lower rank has any weight."""


class Vote(Message):
    """How the all-reduce went on one worker. It can finish on one and fail on another."""

    round: int
    squares: float | None
    """This worker's part of the sum's squared norm; None if it failed."""
    sent: int = 0
    unpacked: int = 0
    cause: str = ""
    """Why it failed, in the library's words."""


class Summed(Message):
    """The round's sum is complete and finite. Its fields are as in the Decision."""

    round: int
    norm: float | None
    scale: float
    passes_on: bool = False
    """Before its StepChoice, this worker is to leave the edited gradient for those who sit out."""


class StepChoice(Message):
    """What the script has done with the sum."""

    round: int
    steps: bool
    squares: float = 0.0
    """Of the gradient as the script has left it, to compare with the other workers'."""
    scale: float = 1.0
    """A further factor, for a sum that the script could not edit."""
    rates: bytes = b""
    """If the script has changed them since Ready."""


class Decision(Message):
    """Whether an update counts. Once the coordinator has said so, every survivor applies it."""

    reason: Reason | None
    """None if the update is applied."""
    loss: float | None = None
    norm: float | None = None
    scale: float = 1.0
    """What to multiply the summed gradient by, as for clipping."""
    assignment: Assignment | None = None
    """The next one, which saves a round trip."""
    scores: list[bytes] = []
    rates: bytes | None = None
    """The update's, where they were not this worker's."""
    same_batches: bool = False
    same_draws: bool = False
    weight: float = 0.0
    tally: list[float] = []
    edited: int = 0
    """For a worker that sat out: the round whose gradient it must fetch, since scripts have edited the sum."""
    finding: Alert | None = None
    """About this worker's gradient. It adds the names of its examples, and raises the alert."""


CONNECT = "connect"
"""The operation in which the workers of a cut model make their process groups. Only the coordinator asks for it."""
SAVE = "save"
"""The one in which they begin to write their pieces. It needs no process group."""


Purpose = Literal["update", "job", "script"]
"""Whom a collective operation is for. One for an update is refused after a loss, and one for the job's shared work if
the caller's replica group is incomplete. One for the script's own code waits until it can run."""


class CollectiveRequest(Message):
    """Asks all workers of a cut model to run an operation together. The answer is RunCollective, or Resend for no."""

    job: str
    about: bytes
    """What the others need to know of this worker's part."""
    trains: bool = False
    alone: bool = False
    """The operation serves one caller at a time."""
    purpose: Purpose = "script"


class Arrangement(Struct, frozen=True, array_like=True):
    """The workers of a cut model, by index. A position is an index within its replica group."""

    ranks: list[int]
    """Those that take part in steps."""
    receivers: list[int]
    """Those of them that need their pieces."""
    sources: list[list[int]]
    """For each position, the workers that have its pieces, or else a copy of them."""
    keepers: list[list[int]]
    """For each position, the workers that are to keep a copy. Empty if there are to be none."""
    was_broken: bool
    """What has been computed for the next update is void."""
    losses: int
    """As in WaitStatus."""


class RunCollective(Message):
    """Under Hybrid: run an operation now, together with all ranks. It may answer any request that waits."""

    job: str
    runs: list[tuple[int, int, bytes]]
    """What those who asked for it said of their part: from one rank up to another, since most say the same."""
    is_own: bool
    """This worker asked for it. Otherwise its request is to be made again afterwards."""
    gradient_waits: bool
    """Some worker has offered its gradient already."""
    number: int
    """Of the process groups to use, or to make."""
    first: str = ""
    own_gpus: bool = False
    """These two are for CONNECT, and as in Group."""
    arrangement: Arrangement | None = None
    """For CONNECT and SAVE."""

    @property
    def callers(self) -> dict[int, bytes]:
        """`runs`, by rank."""
        return {rank: about for start, stop, about in self.runs for rank in range(start, stop)}
