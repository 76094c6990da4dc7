"""What is said to a server about one shard. Tensors follow a header as chunks, or lie in shared memory."""

from msgspec import Struct, field

from paceline.protocol.messages import Message, Ok, Refused
from paceline.storage.manifest import File
from paceline.tensors.codec import Packed
from paceline.tensors.entry import Entry
from paceline.tensors.optimizers import OptimizerSpec
from paceline.tensors.placement import TensorPart
from paceline.tensors.tables.rows import Lineage, Spec
from paceline.transport.shared_memory import Handle

SKIP = 2**62
"""In `Pull.have`: newer than anything, so the piece is not sent."""
OWN_STATE = -1
"""In place of a position: what an optimizer keeps outside its `state`."""


class ShardLayout(Struct, array_like=True):
    """What a shard consists of: its pieces of tensors, its optimizers and its tables."""

    pieces: list[TensorPart]
    recipes: list[OptimizerSpec]
    by_row: bool
    tables: list[Entry]
    """Each shard has some rows of every table. Their positions follow those of the pieces, and then come those of
    their counts of examples."""


class Install(Message):
    """A whole shard. It is also the answer to Read."""

    layout: ShardLayout
    state: Packed
    """The pieces' values; each optimizer's state by position; and on the first shard, late and unsaved buffers."""
    rates: bytes
    tables: list[tuple[Spec, int, int]]
    """With its steps, and how many rows this shard has. Those travel apart."""
    lineages: list[Lineage] = field(default_factory=list)
    """Of the tables' snapshots, if the answer to a Read has any."""


class Snapshotted(Struct, frozen=True, array_like=True):
    """One table of the snapshot that was taken for `reader` at a log index."""

    reader: str
    index: int
    table: int


class AddRows(Message):
    """Writes a block of rows into a table. It is also the answer to NextRows, until that is Ok."""

    table: int
    piece: Packed


class NextRows(Message):
    """Asks for the next block of rows of a table's snapshot."""

    which: Snapshotted


class SaveRows(Message):
    """Has the server write its rows of a table's snapshot into a checkpoint. The answer is Saved."""

    which: Snapshotted
    folder: str
    """As the coordinator names it."""
    prefix: str
    since: int | None = None
    """For a delta: the table's step in the checkpoint before."""


class Saved(Message):
    """The files that the server has written."""

    files: dict[str, File]


class LookUp(Message):
    """Asks for rows of tables. The ids follow, and the answer's frames are their rows."""

    counts: list[tuple[int, int]]
    """A table, and how many distinct ids of it."""
    training: bool
    shared: bool = False
    """The rows go to the worker's shared memory instead, if they fit."""


class Attach(Message):
    """Offers the server a worker's shared memory. The answer is Gone from another host."""

    memory: Handle
    pipe: tuple[int, int] | None = None
    """On which the worker hears that a `Posted` pull has been answered."""
    room: int = 0
    """The bytes for rows of tables, in each direction."""


class StageGradient(Message):
    """Leaves a gradient until the log commits or drops it. Pieces are named by their position in the shard."""

    gradient: int
    dense: list[int]
    packed: list[tuple[int, int]]
    """The position and length of each that is sparse or compressed. These always come as chunks."""
    shared: bool
    writes: int = 0
    """The length of what the passes have written, which follows those: by position, or for a late buffer by name."""
    rows: list[tuple[int, int]] = []  # noqa: RUF012
    """The position and number of rows of each table's uncompressed gradient. They are `shared` too, if they fit."""


class Pull(Message):
    """Asks for the pieces that have changed. The answer is Pulled."""

    have: list[int]
    """For each piece, the log index at which the worker got it."""
    shared: bool
    compressed: bool = False
    have_named: int = -1
    """As `have`, for the buffers that go by name."""


class Posted(Message):
    """What a worker writes into shared memory beside a gradient. Its Commit has the server answer `pull` there."""

    stage: StageGradient
    pull: Pull | None


class Read(Message):
    """Asks for the snapshot that was taken for this task. The answer is Install."""


class ReadOutline(Message):
    """Sets the snapshot of log `index` aside for SavePieces. The answer is Install, with its outline as the state."""

    index: int
    wholes: list[tuple[str, tuple[int, ...]]]
    """The present name and the shape of each of the model's tensors, by index."""


class SavePieces(Message):
    """Has the server write what ReadOutline set aside into a checkpoint, and then free it. The answer is Saved."""

    index: int
    folder: str
    """As the coordinator names it."""
    frozen: list[str]


class ReadUnsaved(Message):
    """Asks for the snapshot that SavePieces could not write. The answer is Install."""

    index: int


class Release(Message):
    """Frees the snapshot, which has been read; or the one that was set aside."""

    unsaved: bool = False


class Pulled(Message):
    """The pieces that have changed, as of log `index`. Their values follow, or lie in shared memory."""

    index: int
    positions: list[int]
    squares: float
    """Of the sum that this worker's latest gradient went into, if there were several."""
    packed: list[tuple[int, int]]
    """As in StageGradient: pieces that are compressed, or of which only some rows have changed."""
    named: int = 0
    """The length of the late buffers that have changed, which follow those. A first pull has the unsaved ones too."""


class Gone(Message):
    """The generation is over, or this server does not have what was asked for."""


Body = (
    Install | Attach | StageGradient | Pull | Read | ReadOutline | SavePieces | ReadUnsaved | Release | AddRows
    | NextRows | SaveRows | LookUp
)  # fmt: skip
Answer = Ok | Refused | Gone | Pulled | Install | AddRows | Saved


class ShardRequest(Struct, array_like=True):
    """The header of every request. A repeat under the same number has no further effect."""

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
    """To the request of that number."""

    number: int
    body: Answer
