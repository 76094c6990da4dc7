"""What the coordinator keeps for its checks of gradients and of replicas. `Run` holds one GuardState."""

from msgspec import Struct

from paceline.protocol import messages as m
from paceline.protocol.ledger import Span


class Computation(Struct, frozen=True):
    """One worker's result for some slices of a batch that is being checked."""

    worker: str
    attempt: int
    norm: float
    is_suspect: bool


class Recheck(Struct):
    """A batch with a suspect gradient, which is dealt again until it is known which results are right."""

    call: int
    span: Span
    sizes: list[int] = []
    """For each attempt so far, how many workers gave a gradient."""
    rotation: int = 0
    """By how many workers, or replica groups, the next attempt moves the slices on."""
    results: dict[str, list[Computation]] = {}
    """By what was computed: the slices, and under Hybrid the pieces."""
    judged: dict[int, None] = {}
    """The attempts whose wrong results have been named."""


class Comparison(Struct):
    """Of the workers' whole weights. It waits until they all do, and then asks them for hashes."""

    number: int
    is_at_gradients: bool = False
    """All have offered a gradient. Otherwise a checkpoint waits for it."""
    is_overdue: bool = False
    has_begun: bool = False
    is_detailed: bool = False
    is_aligned: bool = True
    """The scripts are all at the same line, so no edit of theirs explains a difference."""
    awaited: dict[str, None] = {}
    hashes: dict[str, m.WeightHashes] = {}
    """Their workers wait for the result."""
    suspects: list[str] = []
    """Those whose gradients were suspect when it began."""


class GuardState(Struct):
    """`suspects`, `comparisons` and `divergence` change it."""

    recheck: Recheck | None = None
    findings: dict[str, m.Alert] = {}
    """For the next Decision to each worker, which adds the names of the examples."""
    strikes: dict[str, int] = {}
    """How many wrong gradients each worker has given."""
    evicted: dict[str, str] = {}
    """The workers that the machine is to remove, each with why."""
    only_nonfinite: str = ""
    """The one worker to which all the updates that were just skipped are due, if there is one."""
    asking: dict[str, m.Compare] = {}
    comparison: Comparison | None = None
    compared: tuple[int, int] = (0, -1)
    """The history and the step of the latest comparison at the gradients."""
    must_pull: dict[str, None] = {}
    """With servers: workers whose next gradient is of wrong weights."""
    last_difference: int = -(2**62)
    differences_in_a_row: int = 0
    """Those that each came soon after the one before, which no passing fault explains."""
    went_back_for: dict[str, None] = {}
    """The tensors for whose difference the job has gone back to a checkpoint. It does so once for each."""

    def forget(self, worker: str) -> None:
        """It is no member any more."""
        for table in (self.findings, self.strikes, self.evicted, self.must_pull):
            table.pop(worker, None)
