"""What a worker knows of its job, and the read-only access to it that the layers above the protocol get."""

from typing import Literal, Protocol

from msgspec import Struct

from paceline.protocol.alerts import Alert
from paceline.protocol.journal import JournalDelta
from paceline.protocol.ledger import Span
from paceline.protocol.plan import Plan

BlobKind = Literal["state", "final", "store", "output", "rows", "pieces"]
"""A script's small state or an edited gradient, a session's final state, a process group's rendezvous, predictions,
`gather`'s rows, or what a worker has written of a checkpoint."""


class ShardMap(Struct, frozen=True, array_like=True):
    """Which servers have which shards."""

    version: int
    generation: int
    """Rises each time that the servers are emptied and filled again."""
    addresses: list[str | None]
    names: list[str | None]
    holders: list[list[int]]
    """For each shard, the servers that hold it whole. Workers read from the first."""
    filling: list[list[int]]
    """For each shard, the servers that are getting a copy."""


class View(Struct, frozen=True, array_like=True):
    """The session as one worker should see it, sent with every answer."""

    step: int = 0
    updates: list[int] = []
    """Applied updates, for each optimizer."""
    examples: int = 0
    loss_scale: float = 1.0
    history: int = 0
    """Rises when the session goes back to a checkpoint."""
    stop: bool = False
    current: bool = False
    """This worker takes part in steps, and has the session's state."""
    chief: bool = False
    leader: bool = False
    """Runs the chief's hooks: the chief, unless it sits out, or is closing while others do more."""
    needs_boundary: bool = False
    """Ask with Next before another step."""
    save: bool = False
    """A server waits for a checkpoint before it stops."""
    index: int = 0
    """The end of the servers' log."""
    shard_map: ShardMap | None = None
    stop_at: int | None = None
    tally: list[float] = []
    """Of the `batches` call that this worker is in, or last left."""
    delta: JournalDelta | None = None
    sums_early: bool = False
    """The next gradient is to be summed without waiting for Reduce."""
    slices: int = 0
    torch_seed: int | None = None
    """With `slices`, as in the journal."""
    plan: Plan | None = None
    """While one is in force."""
    failed: list[tuple[Span, int]] = []
    """The batches of this worker's call on which some worker has raised, each with its offset in a file."""
    is_outside: bool = False
    """Under Hybrid: this worker waits for its replica group to be complete."""


class WaitStatus(Struct, tag=True, array_like=True):
    """Tells a worker that waits for a peer or a server whether that still makes sense."""

    wanted: bool
    """The worker has not been evicted, and its session is live."""
    round: int | None = None
    shard_map: ShardMap | None = None
    early_group: int | None = None
    """The group in which an early sum or a vote may still succeed."""
    is_awaited_elsewhere: bool = False
    """Some worker waits at the coordinator, and so will not come to an early sum."""
    is_known: bool = True
    """False if the coordinator has not answered in time."""
    senders: list[str] = []
    """The addresses that still serve the state which this worker is loading."""
    connected: int = 0
    """Under Hybrid: the number of the process groups that still work."""
    losses: int = 0
    """Under Hybrid: how many workers have been lost with pieces."""


class JobAccess(Protocol):
    """What backends may see of the job. None of it changes the coordinator's state machine."""

    @property
    def name(self) -> str:
        """This incarnation of the task."""

    @property
    def view(self) -> View:
        """From the coordinator's latest answer."""

    def wait_status(self, in_group: bool = False) -> WaitStatus:
        """Asks the coordinator. Any thread may. With `in_group`, the script's thread waits for an early sum or vote."""

    def alert(self, alert: Alert) -> None:
        """Tells the user what a guard has found."""

    def put(self, kind: BlobKind, key: str, data: bytes) -> None:
        """Leaves bytes for other tasks."""

    def get(self, kind: BlobKind, key: str) -> bytes | None:
        """The bytes that a task has left, if one has."""
