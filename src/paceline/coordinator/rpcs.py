"""Requests that the coordinator's process serves beside the state machine. Each is safe to repeat."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from paceline.protocol.coordinator.status import Status
from paceline.protocol.messages import Absent, LeftLoop, Message, Refused, Request, Trace, Withdraw
from paceline.protocol.view import BlobKind, WaitStatus
from paceline.storage.manifest import Manifest
from paceline.storage.retention import Retention

FileAction = Literal["look", "list", "read", "write", "finish", "delete"]
CHUNK = 4 << 20


class Put(Message):
    box: BlobKind
    key: str
    offset: int
    data: bytes
    last: bool


class Get(Message):
    box: BlobKind
    key: str
    offset: int


class AskWaitStatus(Message):
    """Asked by a worker that waits for a peer, to learn whether that still makes sense."""

    task: str


class Describe(Message):
    pass


class Publish(Message):
    task: str
    history: int
    manifest: Manifest
    retention: Retention


class Reserve(Message):
    """Asks for indices for workers that are about to join."""

    count: int


class GiveUp(Message):
    """The launcher is about to end the job."""

    text: str


class Locate(Message):
    session: int | None


class FileRequest(Message):
    action: FileAction
    path: str
    offset: int = 0
    length: int = 0
    data: bytes = b""
    upload: int = 0


class Clock(Message):
    pass


class Scored(Message):
    """For the run's history: an evaluation's scores, or with None the training's metrics."""

    task: str
    history: int
    step: int
    evaluation: str | None
    values: dict[str, float]


class Placed(Message):
    """For the run's history: the homes of the first of `count` parameters."""

    task: str
    parameters: dict[str, list[str]]
    count: int
    layout: str


class Reservation(Message):
    indices: list[int]
    workers: int
    servers: int
    copies: int
    strategy: str
    job: str
    lease: float
    evaluator: bool


class Located(Message):
    directory: str | None
    mark: str = ""


class FileEntry(Struct, array_like=True):
    path: str
    size: int
    is_folder: bool
    modified: float


class Listing(Message):
    entries: list[FileEntry]


class Time(Message):
    seconds: float


class Chunk(Message):
    data: bytes | None
    """None if there is no such key."""
    last: bool = True


class Described(Message):
    status: Status


class Stored(Message):
    path: str = ""
    """Empty for a checkpoint of a history that the job has abandoned."""


RpcBody = (
    Put | Get | AskWaitStatus | Describe | Publish | Absent | Reserve | GiveUp | Locate
    | FileRequest | Clock | Trace | Scored | Placed | Withdraw
)  # fmt: skip
RpcResult = Chunk | WaitStatus | Described | Stored | Refused | Reservation | Located | Listing | Time


class RpcRequest(Message):
    number: int
    body: RpcBody


class RpcReply(Struct, array_like=True):
    number: int
    outcome: RpcResult


Incoming = Request | LeftLoop | RpcRequest


def unreadable(reader: str, error: Exception) -> Refused:
    text = f"{reader} cannot read this message: {str(error)[:200]}. Install one version of Paceline everywhere."
    return Refused("ClusterError", text)


def put(rpc: Callable[[RpcBody], RpcResult], box: BlobKind, key: str, data: bytes) -> None:
    for offset in range(0, len(data) or 1, CHUNK):
        rpc(Put(box, key, offset, data[offset : offset + CHUNK], offset + CHUNK >= len(data)))


def get(rpc: Callable[[RpcBody], RpcResult], box: BlobKind, key: str) -> bytes | None:
    data = bytearray()
    while True:
        chunk = rpc(Get(box, key, len(data)))
        assert isinstance(chunk, Chunk)
        if chunk.data is None:
            return None
        data += chunk.data
        if chunk.last:
            return bytes(data)
