"""Which workers of a cut model take part in steps, and where its pieces are. `replica_groups` changes it."""

from msgspec import Struct


class Topology(Struct):
    """A replica group is `Mode.group_size` consecutive indices. A position is an index within its group."""

    number: int = 0
    """Names the present process groups; 0 while there are none that work."""
    ranks: dict[str, None] = {}
    """The workers of the replica groups that were last told to connect, by index."""
    outside: dict[str, None] = {}
    """All other members. They wait until their replica group is complete."""
    connecting: dict[str, None] = {}
    """Those who have yet to say that they have connected, and sent or received their pieces."""
    holders: dict[str, None] = {}
    """The members that have their position's pieces as of the latest step."""
    early: dict[str, None] = {}
    """Ranks that got pieces while some script had code to run that may edit them. So they will get them again."""
    keepers: list[list[int]] = []
    """For each position, the indices that were last told to keep a copy of its pieces."""
    copies: dict[str, list[int]] = {}
    """The positions of which each holder has a copy."""
    was_broken: bool = False
    """Since the ranks last connected, so whatever they have computed for the next update is void."""
    losses: int = 0
    failures: int = 0
    failed_at: int = -1
    """How often the process groups have failed at this step, with no worker lost."""
    absent: dict[int, None] = {}
    """Indices that will not come."""
    overdue: dict[str, None] = {}
    """Members that have had SIGTERM for a while, so that they must not wait for a replacement."""
    ending: str | None = None
    """The worker that was told to save, since no replica group can be completed."""

    @property
    def is_connected(self) -> bool:
        """The ranks can run an operation together."""
        return self.number > 0 and not self.connecting

    @property
    def can_step(self) -> bool:
        """Pieces that came early may be wrong, and their sources would not follow an update."""
        return self.is_connected and not self.early
