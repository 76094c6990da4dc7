"""Requests that the coordinator's process serves beside the state machine. Each is safe to repeat."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from paceline import errors
from paceline.protocol.messages import Absent, Left, Message, Refused, Request, Roster, Trace, Withdraw
from paceline.protocol.status import Status
from paceline.storage.manifest import Manifest
from paceline.storage.retention import Retention

Box = Literal["parcel", "final", "store", "output"]
FileAction = Literal["look", "list", "read", "write", "finish", "delete"]
CHUNK = 4 << 20


class Put(Message):
    box: Box
    key: str
    offset: int
    data: bytes
    last: bool


class Get(Message):
    box: Box
    key: str
    offset: int


class Probe(Message):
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


class File(Message):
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


class Outlook(Message):
    wanted: bool
    """The task is not retired and its session is live."""
    round: int | None = None
    roster: Roster | None = None
    ahead: int | None = None
    """The group in which a sum ahead of its order may still succeed."""


class Described(Message):
    status: Status


class Stored(Message):
    path: str = ""
    """Empty for a checkpoint of a history that the job has abandoned."""


ErrandBody = (
    Put | Get | Probe | Describe | Publish | Absent | Reserve | GiveUp | Locate | File | Clock | Trace | Scored | Placed
    | Withdraw
)  # fmt: skip
Outcome = Chunk | Outlook | Described | Stored | Refused | Reservation | Located | Listing | Time


class Errand(Message):
    number: int
    body: ErrandBody


class Report(Struct, array_like=True):
    number: int
    outcome: Outcome


Incoming = Request | Left | Errand


def error_of(refusal: Refused) -> errors.PacelineError:
    kind = getattr(errors, refusal.error, None)
    known = isinstance(kind, type) and issubclass(kind, errors.PacelineError)
    return kind(refusal.text) if kind and known else errors.JobError(refusal.text)


def unreadable(reader: str, error: Exception) -> Refused:
    text = f"{reader} cannot read this message: {str(error)[:200]}. Install one version of Paceline everywhere."
    return Refused("ClusterError", text)


def put(errand: Callable[[ErrandBody], Outcome], box: Box, key: str, data: bytes) -> None:
    for offset in range(0, len(data) or 1, CHUNK):
        errand(Put(box, key, offset, data[offset : offset + CHUNK], offset + CHUNK >= len(data)))


def get(errand: Callable[[ErrandBody], Outcome], box: Box, key: str) -> bytes | None:
    data = bytearray()
    while True:
        chunk = errand(Get(box, key, len(data)))
        assert isinstance(chunk, Chunk)
        if chunk.data is None:
            return None
        data += chunk.data
        if chunk.last:
            return bytes(data)
