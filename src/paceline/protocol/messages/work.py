"""Messages by which workers share an evaluation, a prediction or a save, piece by piece."""

from paceline.protocol.step import Message


class Work(Message):
    """Takes part in the shared work of this key. The answer is a WorkItem, Merge or the Result."""

    key: str
    step: int
    lasting: bool
    """A restarted script will ask again, so the result goes into the journal."""
    version: str | None = None
    """Of the caller's weights. None only asks whether there is anything left to do."""
    pieces: int | None = None
    chief_first: bool = False
    finished: tuple[int, bytes] | None = None
    """The piece that it has just done, and what came of it."""
    result: bytes | None = None


class WorkItem(Message):
    """The piece to do."""

    number: int | None
    """None: get the shared weights, and ask again with their version."""
    slot: int = 0
    """Where a piece of a prediction may be left."""


class Merge(Message):
    """All pieces are done. Make the result of them."""

    states: list[bytes]


class Result(Message):
    """What every caller gets."""

    value: bytes
    replayed: bool = False
    own_copy: bool = False
    """The chief was to go first, and did not call."""


class Predict(Work):
    """Takes part in a prediction. The receiver ends it with a `result`."""

    made: int | None = None
    """The slot in which the sender has left the piece that it was given."""
    cursor: int | None = None
    """From the receiver: the piece that it needs next."""


class ReceiveOutputs(Message):
    """This worker gets the prediction's outputs. It says where to start."""


class NextOutput(Message):
    """Tells the receiver that its next piece is made."""

    where: tuple[str, int] | None
    """The worker and the slot that have it; None after the last."""
