"""The log that the coordinator writes and every parameter server applies, in one order."""

from msgspec import Struct, field

from paceline.protocol.step import Message


class CommitPart(Struct, frozen=True, array_like=True):
    """One staged gradient, and its weight in an update."""

    worker: str
    gradient: int
    weight: float


class Reset(Message):
    """Empties the server, for a new generation."""

    generation: int


class MeasureNorm(Message):
    """Asks for the norm of the gradients' sum, for clipping."""

    round: int
    parts: list[CommitPart]


class Commit(Message):
    """Runs the optimizers on the gradients' weighted mean, times `scale`."""

    parts: list[CommitPart]
    optimizers: tuple[int, ...]
    rates: bytes
    scale: float


class Drop(Message):
    """Forgets a staged gradient."""

    worker: str
    gradient: int | None
    """None drops all that the servers keep for an evicted task."""


class Snapshot(Message):
    """Keeps the state as of this record, for `reader` to fetch."""

    reader: str
    optimizer: bool
    sources: list[str | None]
    """The server that takes it, for each shard."""


class SnapshotSoon(Message):
    """Gets the memory for a snapshot ready."""

    sources: list[str | None]


class CopyShard(Message):
    """Has server `target` copy a shard from server `source`, as of this record."""

    shard: int
    source: str
    address: str
    target: str


class Trace(Message):
    """Starts or ends the recording of a profile. It is also an event."""

    name: str
    on: bool


Record = Reset | MeasureNorm | Commit | Drop | Snapshot | SnapshotSoon | CopyShard | Trace


class FetchLog(Message):
    """A server asks for the records that follow `after`, which acknowledges those before."""

    after: int
    measured: tuple[int, dict[int, float]] | None = None
    """A round, and the squared norm of its gradient on each shard."""
    filled: list[int] = field(default_factory=list)
    """The CopyShard records that it has completed."""
    draining: bool = False
    """It has got SIGTERM, and asks to go."""


class Records(Message):
    """The log from index `first` on."""

    first: int
    records: list[Record]
