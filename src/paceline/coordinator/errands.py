"""Requests that the coordinator's process serves beside the state machine. Each is safe to repeat."""

from typing import Literal

from msgspec import Struct

from paceline.protocol.messages import Absent, Left, Message, Refused, Request, Roster
from paceline.protocol.status import Status
from paceline.storage.manifest import Manifest
from paceline.storage.retention import Retention

Box = Literal["parcel", "final", "store"]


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


class Chunk(Message):
    data: bytes | None
    """None if there is no such key."""
    last: bool = True


class Outlook(Message):
    wanted: bool
    """The task is not retired and its session is live."""
    round: int | None = None
    roster: Roster | None = None


class Described(Message):
    status: Status


class Stored(Message):
    path: str = ""
    """Empty for a checkpoint of a history that the job has abandoned."""


ErrandBody = Put | Get | Probe | Describe | Publish | Absent
Outcome = Chunk | Outlook | Described | Stored | Refused


class Errand(Message):
    number: int
    body: ErrandBody


class Report(Struct, array_like=True):
    number: int
    outcome: Outcome


Incoming = Request | Left | Errand
