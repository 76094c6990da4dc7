"""Messages that give a session its state, move it between workers, and save it.

A command is an answer to Next. The worker carries it out, and names its id in the request that follows.
"""

from paceline.protocol.journal import JournalDelta, Progress
from paceline.protocol.step import Message


class Initialize(Message):
    """Command: set the job's weights and optimizer state, from memory, a checkpoint or the script's own model."""

    command_id: int
    step: int | None
    """Where the session had got to; None at its start."""


class Initialized(Message):
    """The job has its state."""

    command_id: int
    progress: Progress | None
    """The journal that goes with that state; None if no step was lost."""


class SendState(Message):
    """Command: serve your script's state, and with `model` the weights too, and send StateOffered."""

    command_id: int
    model: bool
    is_donor: bool = True
    """Otherwise it is a helper, which serves only its copy of the model."""
    has_helpers: bool = False


class StateOffered(Message):
    """The worker serves the state, and leaves it unchanged until the answer comes."""

    transfer: int
    address: str
    """Empty if the state is small, and in the blob store."""


class LoadState(Message):
    """Command: load the state that is offered, or go on from the shared model alone if there is none."""

    command_id: int
    transfer: int | None
    """The id of the SendState."""
    is_early: bool = False
    """The sender's script is further on, and this worker's has yet to replay the code in between."""
    sources: list[str] = []  # noqa: RUF012
    """The address of the donor or of a relay, and then those of the helpers."""
    has_model: bool = False
    """This worker lacks only the script's state, so the job may yet go on from its weights."""
    relays: bool = False
    """Others wait for the state, so serve it and send StateOffered before loading it."""


class CopyServerState(Message):
    """Command: copy the servers' state before a `batches` loop ends.

    Python cannot re-enter a finished loop, so if a server dies afterwards, the job restores this copy.
    """

    command_id: int
    resizes: bool = False
    """In place of that: the servers are about to be emptied, and others filled from the copy."""


class Finalize(Message):
    """Command for the chief: all workers are closing, so save the final state and send Finish."""


class Finish(Message):
    """The chief has put the session's final state where the others can get it."""

    where: str


class Closed(Message):
    """The session has ended, with this final state and this worker as its chief."""

    where: str
    chief: int


class TakeSnapshot(Message):
    """Asks for the progress, and for a snapshot of the servers at the same step. The answer is SnapshotTaken."""

    unless_step: int | None = None
    """The worker has a copy of that step's state."""
    optimizer: bool = False
    told: tuple[int, int, int] = (0, 0, 0)
    """The history, and how many calls and results, that the worker has from its last snapshot."""


class SnapshotTaken(Message):
    """What is new in the progress."""

    delta: JournalDelta | None
    """None while the servers have no state to give."""


class PrepareSnapshot(Message):
    """Lets the servers get the memory for a snapshot ready."""


class HookState(Message):
    """Leaves the state of the chief's hooks for the next chief, or with None only asks. Also the answer."""

    state: bytes | None


class Published(Message):
    """Event: a checkpoint of this step is complete."""

    step: int
