"""How a worker describes its session, its data and its progress through the script."""

from enum import IntEnum

from msgspec import Struct

from paceline.protocol.program import Program


class ProgramPoint(Struct, frozen=True, order=True, array_like=True):
    """Where a script is: inside its `call`-th `batches` call, or after it. Points compare in the order of the run."""

    call: int
    after: bool


START = ProgramPoint(0, True)
END = ProgramPoint(2**62, True)


class Mode(Struct, frozen=True):
    """All that the protocol knows of a strategy."""

    servers: bool
    """Parameter servers hold the weights."""
    quorum: int | None = None
    """Gradients in one update. None means one from every worker."""
    max_staleness: int | None = None
    anchored: bool = False
    """A server's death would take the job back to a checkpoint, so each `batches` call begins with one, its anchor."""
    period: int | None = None
    """Local steps between exchanges. A lease then covers that many batches."""
    ranks: int = 0
    """If the model is cut across the workers, how many the job lists."""
    max_slice: float = 1.0
    """How many times the equal slice of a batch a fast worker may get."""
    always_resizes: bool = False
    """The user has set `max_slice`, so slices change size even where that changes the result."""
    group_size: int = 0
    """With `ranks`: the workers that hold one copy of the model between them."""
    copies: int = 1
    """How many workers keep each piece of a cut model, while it has no replica."""
    shares_passes: bool = False
    """It has stages or split layers, so each slice's passes run on several workers."""
    takes_servers: bool = False
    """Servers may be added to those that the job lists, and taken away again."""

    @property
    def is_lockstep(self) -> bool:
        """Every update waits for all workers."""
        return self.quorum is None

    @property
    def is_local(self) -> bool:
        """Each worker takes steps on its own weights between exchanges."""
        return self.period is not None

    @property
    def is_sharded(self) -> bool:
        """No worker has the whole model, so they take part in steps only as whole replica groups."""
        return self.ranks > 0

    @property
    def slices_batches(self) -> bool:
        """Every step is on one batch, of which each worker has a slice."""
        return self.quorum is None and self.period is None


class SessionSpec(Struct, frozen=True):
    """What the workers of one session must agree on."""

    mode: Mode
    agreed: dict[str, str]
    """Descriptions to compare, by what they describe, such as "parameter fc.weight"."""
    strategy: str = ""
    optimizers: int = 1
    clip_norm: float | None = None
    scales_loss: bool = False
    directory: str | None = None
    """None unless the session writes checkpoints."""
    stateful: bool = False
    """The script has state that only a worker or a checkpoint can supply."""
    slices: int = 0
    """If the user has fixed their number."""
    torch_seed: int | None = None
    """This worker's, for a new run whose script gave no `seed`."""
    program: Program = Program()


class DataSpec(Struct, frozen=True):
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
    marks: dict[str, str] = {}
    follows: int | None = None
    """These two go into the journal's Call."""
    ends_together: bool = False
    """Once a worker has left the loop, the others do not take over the rest of its data."""
    advice: str = ""
    """For the error if workers turn out to read different data."""

    def advised(self, text: str) -> str:
        """Such an error's text, with the advice."""
        return f"{text} {self.advice}".rstrip()


class Phase(IntEnum):
    """Moments of a script relative to a `batches` call, in the order in which they come. Checkpoints hold them."""

    INSIDE = 0
    ENDED = 1
    EPOCH_ENDED = 2
    HAND_FED = 3
