"""Requests that the coordinator's process serves beside the state machine. Each is safe to repeat."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from paceline.protocol.alerts import Alert
from paceline.protocol.coordinator.status import Status
from paceline.protocol.messages import Absent, LeftLoop, Message, Refused, Request, Trace, Withdraw
from paceline.protocol.plan import Heartbeat, Receipt
from paceline.protocol.view import BlobKind, WaitStatus
from paceline.storage.manifest import Manifest
from paceline.storage.retention import Retention

FileAction = Literal["look", "list", "read", "write", "finish", "link", "delete"]
Activity = Literal["script", "peers", "others"]
"""A worker runs its own code, waits in a process group, or waits for anything else, such as a server or a store."""
CHUNK = 4 << 20


class Put(Message):
    """Writes one chunk of a blob."""

    box: BlobKind
    key: str
    offset: int
    data: bytes
    last: bool


class Get(Message):
    """Asks for the Chunk of a blob that starts at `offset`."""

    box: BlobKind
    key: str
    offset: int


class AskWaitStatus(Message):
    """Asked by a worker that waits for a peer, to learn whether that still makes sense."""

    task: str
    in_group: float | None = None
    """The seconds that it has waited, if that is for an early sum or a vote."""


class Describe(Message):
    """Asks for the job's status. The answer is Described."""


class Publish(Message):
    """Asks to publish a checkpoint whose files are written. The answer is Stored."""

    task: str
    history: int
    manifest: Manifest
    retention: Retention


class Reserve(Message):
    """Asks for indices for workers or servers that are about to join."""

    count: int
    role: Literal["worker", "ps"] = "worker"


class GiveUp(Message):
    """The launcher is about to end the job."""

    text: str


class Locate(Message):
    """Asks for a session's directory, or with None for the latest. The answer is Located."""

    session: int | None


class FileRequest(Message):
    """One operation on a path in the run's directory, from a task that does not see that disk."""

    action: FileAction
    path: str
    offset: int = 0
    length: int = 0
    data: bytes = b""
    upload: int = 0
    source: str = ""
    """For "link": the file that `path` is to be another name of."""


class Clock(Message):
    """Asks for the coordinator's Time."""


class Scored(Message):
    """For the run's history: an evaluation's scores, or with None the training's metrics."""

    task: str
    history: int
    step: int
    evaluation: str | None
    values: dict[str, float]


class Placed(Message):
    """For the run's history: the locations of the first of `count` parameters."""

    task: str
    parameters: dict[str, list[str]]
    count: int
    layout: str


class AskWhereabouts(Message):
    """From the coordinator, to a worker that makes no progress. The worker then sends its Whereabouts."""

    task: str
    with_stacks: bool


class Whereabouts(Message):
    """What a worker's script is doing."""

    task: str
    activity: Activity
    stacks: str = ""


class EndProcess(Message):
    """From the coordinator, to a worker that has reached the stall limit."""


class Strike(Message):
    """A fault of `--chaos`, which the coordinator passes on from a launcher to one of its workers."""

    index: int
    kind: str
    seed: int
    key: str
    """The worker obeys only the launcher that started it."""


ControlOrder = AskWhereabouts | EndProcess | Strike
"""What goes to a worker on its control connection."""


class Reservation(Message):
    """The indices for tasks that join, and the settings that they must share with the job."""

    indices: list[int]
    workers: int
    servers: int
    copies: int
    strategy: str
    job: str
    lease: float
    evaluator: bool
    stall_limit: float | None = None
    imports: str = ""


class Located(Message):
    """A directory as the coordinator names it, and its `files.mark_of` there."""

    directory: str | None
    mark: str = ""


class FileEntry(Struct, array_like=True):
    """A file or a folder in a Listing."""

    path: str
    size: int
    is_folder: bool
    modified: float


class FileListing(Message):
    """A folder's contents, or the one entry that was looked at."""

    entries: list[FileEntry]


class Time(Message):
    """The coordinator's `time.perf_counter()`."""

    seconds: float


class Chunk(Message):
    """A part of a blob or a file."""

    data: bytes | None
    """None if there is no such key."""
    last: bool = True


class Described(Message):
    """The job's status."""

    status: Status


class Stored(Message):
    """The RPC is done. For Publish, it has the checkpoint's path."""

    path: str = ""
    """Empty for a checkpoint of a history that the job has abandoned."""


RpcBody = (
    Put | Get | AskWaitStatus | Describe | Publish | Absent | Reserve | GiveUp | Locate
    | FileRequest | Clock | Trace | Scored | Placed | Withdraw | Heartbeat | Alert | Whereabouts | Strike
)  # fmt: skip
RpcResult = Chunk | WaitStatus | Described | Stored | Refused | Reservation | Located | FileListing | Time | Receipt


class RpcRequest(Message):
    """An RPC, numbered so that its reply can be told from a late one."""

    number: int
    body: RpcBody


class RpcReply(Struct, array_like=True):
    """To the RPC of that number."""

    number: int
    outcome: RpcResult


Incoming = Request | LeftLoop | RpcRequest


def unreadable(reader: str, error: Exception) -> Refused:
    """The refusal of a message that `reader` could not decode."""
    text = f"{reader} cannot read this message: {str(error)[:200]}. Install one version of Paceline everywhere."
    return Refused("ClusterError", text)


def put(rpc: Callable[[RpcBody], RpcResult], kind: BlobKind, key: str, data: bytes) -> None:
    """Stores a blob, chunk by chunk."""
    for offset in range(0, len(data) or 1, CHUNK):
        rpc(Put(kind, key, offset, data[offset : offset + CHUNK], offset + CHUNK >= len(data)))


def get(rpc: Callable[[RpcBody], RpcResult], kind: BlobKind, key: str) -> bytes | None:
    """Fetches a blob, chunk by chunk; None if there is none."""
    data = bytearray()
    while True:
        chunk = rpc(Get(kind, key, len(data)))
        assert isinstance(chunk, Chunk)
        if chunk.data is None:
            return None
        data += chunk.data
        if chunk.last:
            return bytes(data)
