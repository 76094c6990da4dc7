"""What is said to a server about one shard. Tensors follow a header as chunks, or lie in shared memory."""

from msgspec import Struct

from paceline.protocol.messages import Message, Ok, Refused
from paceline.storage.manifest import File
from paceline.tensors.codec import Packed
from paceline.tensors.inventory import Entry
from paceline.tensors.optimizers import OptimizerSpec
from paceline.tensors.placement import TensorPart
from paceline.tensors.tables.rows import Spec
from paceline.transport.shared_memory import Handle

SKIP = 2**62
"""In `Pull.have`: newer than anything, so the piece is not sent."""


class ShardLayout(Struct, array_like=True):
    pieces: list[TensorPart]
    recipes: list[OptimizerSpec]
    by_row: bool
    tables: list[Entry]
    """Each shard has some rows of every table. Their positions follow those of the pieces."""


class Install(Message):
    """A whole shard. It is also the answer to Read."""

    layout: ShardLayout
    state: Packed
    """The pieces' values; and for each optimizer, its state by position among the pieces."""
    rates: bytes
    tables: list[tuple[Spec, int, int]]
    """With its steps, and how many rows this shard has. Those travel apart."""


class Snapshotted(Struct, frozen=True, array_like=True):
    """One table of the snapshot that was taken for `reader` at a log index."""

    reader: str
    index: int
    table: int


class AddRows(Message):
    """It is also the answer to NextRows, until that is Ok."""

    table: int
    piece: Packed


class NextRows(Message):
    which: Snapshotted


class SaveRows(Message):
    which: Snapshotted
    folder: str
    """As the coordinator names it."""
    prefix: str


class Saved(Message):
    files: dict[str, File]


class LookUp(Message):
    """The ids follow, and the answer's frames are their rows."""

    counts: list[tuple[int, int]]
    """A table, and how many distinct ids of it."""
    training: bool


class Attach(Message):
    memory: Handle


class StageGradient(Message):
    """Pieces are named by their position in the shard."""

    gradient: int
    dense: list[int]
    packed: list[tuple[int, int]]
    """The position and length of each that is sparse or compressed. These always come as chunks."""
    shared: bool


class Pull(Message):
    have: list[int]
    """For each piece, the log index at which the worker got it."""
    shared: bool
    compressed: bool = False


class Read(Message):
    """The snapshot that was taken for this task."""


class Release(Message):
    """The snapshot is read."""


class Pulled(Message):
    index: int
    positions: list[int]
    squares: float
    """Of the sum that this worker's latest gradient went into, if there were several."""
    packed: list[tuple[int, int]]
    """As in Stage: pieces that are compressed, or of which only some rows have changed."""


class Gone(Message):
    """The era is over, or this server does not have what was asked for."""


Body = Install | Attach | StageGradient | Pull | Read | Release | AddRows | NextRows | SaveRows | LookUp
Answer = Ok | Refused | Gone | Pulled | Install | AddRows | Saved


class ShardRequest(Struct, array_like=True):
    server: str
    """Its incarnation's random name, which only the job's tasks are told."""
    task: str
    number: int
    generation: int
    index: int
    """The server answers once it has applied its log this far."""
    shard: int
    body: Body


class ShardReply(Struct, array_like=True):
    number: int
    body: Answer
