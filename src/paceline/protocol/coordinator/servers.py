"""The servers as the coordinator sees them: who holds which shard, and the log that all apply in order."""

from msgspec import Struct

from paceline.protocol.messages import CopyShard, Drop, FetchLog, Record, Records, Reset, ShardMap, Snapshot


class Server(Struct):
    """One live parameter server, and how far it has followed the log."""

    name: str
    address: str
    acknowledged: int
    fetching: bool = False
    draining: bool = False
    drained_at: int | None = None
    """The step at which it asked to go. A checkpoint from before that does not make it safe to."""


class Servers(Struct):
    """The job's servers, by index, and their log. Shard `s` belongs on `copies` members from `s` on, wrapping round."""

    slots: list[Server | None]
    copies: int
    added: int = 0
    """So many slots at the end are of servers that the job does not list. It never waits for one of those."""
    generation: int = 0
    members: list[int] = []
    """The servers over which this generation spreads the model, with one shard for each."""
    holders: list[list[int]] = []
    shard_copies: dict[int, tuple[int, int]] = {}
    """Shard and target, by the index of their CopyShard record."""
    log: list[Record] = []
    """The records that some server has yet to acknowledge."""
    index: int = 0
    """Of the last record."""
    widened: int = 0
    """The last shard map version that added a copy's target. A gradient staged before it has missed that server."""
    shard_map: ShardMap = ShardMap(0, 0, [], [], [], [])

    @property
    def listed(self) -> int:
        """How many the job began with."""
        return len(self.slots) - self.added

    @property
    def missing(self) -> list[int]:
        """The listed indices at which no server runs."""
        return [index for index, server in enumerate(self.slots[: self.listed]) if server is None]

    @property
    def needs_checkpoint(self) -> bool:
        """A listed server is about to stop. An added one hands its share back instead."""
        return any(server and server.draining for server in self.slots[: self.listed])

    @property
    def is_outdated(self) -> bool:
        """An added server has come or is going, and every listed one is there to take its new share."""
        return bool(self.added) and self.members != self._staying and not (self.missing or self.needs_checkpoint)

    @property
    def has_every_shard(self) -> bool:
        """Each shard is whole on at least one server."""
        return bool(self.holders) and all(self.holders)

    def append(self, record: Record) -> None:
        """Adds a record to the log. With no server to read it, it is only counted."""
        self.index += 1
        if any(self.slots):
            self.log.append(record)

    def snapshot(self, reader: str, optimizer: bool) -> None:
        """Has the servers keep their present state for `reader`."""
        self.append(Snapshot(reader, optimizer, self.sources))

    @property
    def sources(self) -> list[str | None]:
        """For each shard, the server that takes its snapshots."""
        return [self.shard_map.names[holders[0]] for holders in self.holders]

    def begin_generation(self, with_added: bool) -> None:
        """Empties every server, for the initializer to fill."""
        self.members = self._staying if with_added else list(range(self.listed))
        self.generation += 1
        self.append(Reset(self.generation))
        self.holders = [self._intended_holders(shard) for shard in range(len(self.members))]
        self.shard_copies = {}
        self._publish()

    def end_generation(self) -> None:
        """Empties every server, if they hold a model."""
        if self.holders:
            self.generation += 1
            self.append(Reset(self.generation))
            self.members, self.holders, self.shard_copies = [], [], {}
            self._publish()

    def join(self, index: int, name: str, address: str) -> None:
        """Adds an empty server, which follows the log from its present end."""
        more = max(index + 1 - len(self.slots), 0)
        self.slots, self.added = [*self.slots, *[None] * more], self.added + more
        self.slots[index] = Server(name, address, self.index)
        self._publish()

    def lose(self, index: int) -> None:
        """Removes a server, with the shards that it held."""
        server, self.slots[index] = self.slots[index], None
        assert server is not None
        self.holders = [[holder for holder in holders if holder != index] for holders in self.holders]
        if index in self.members:
            self.shard_copies = {}  # It may have been a source, so they all start again.
        self.append(Drop(server.name, None))
        self._trim()
        self._publish()

    def start_missing_copies(self) -> None:
        """Starts a copy of each shard that a live server should hold and does not."""
        for shard, holders in enumerate(self.holders):
            for target in self._intended_holders(shard):
                server, source = self.slots[target], self.slots[holders[0]]
                if server and source and target not in holders and (shard, target) not in self.shard_copies.values():
                    self.append(CopyShard(shard, source.name, source.address, server.name))
                    self.shard_copies[self.index] = (shard, target)
                    self._publish()
                    self.widened = self.shard_map.version

    def fetch(self, index: int, request: FetchLog) -> None:
        """Records what a server has applied and copied, and that it waits for more records."""
        server = self.slots[index]
        assert server is not None
        server.acknowledged = max(server.acknowledged, request.after)
        server.fetching = True
        server.draining = request.draining
        for record in request.filled:
            if record in self.shard_copies:
                shard, target = self.shard_copies.pop(record)
                self.holders[shard].append(target)
                self._publish()
        self._trim()

    def is_spare(self, index: int) -> bool:
        """Whether every shard would outlive this server and all others that are draining."""
        staying = {i for i, server in enumerate(self.slots) if server and not server.draining and i != index}
        return all(staying.intersection(holders) for holders in self.holders)

    def deliveries(self) -> list[tuple[str, Records]]:
        """The new records for each server that waits for some. Those servers then count as answered."""
        due = []
        for server in self.slots:
            if server and server.fetching and server.acknowledged < self.index:
                server.fetching = False
                records = self.log[server.acknowledged - self.index :]
                due.append((server.name, Records(server.acknowledged + 1, records)))
        return due

    @property
    def _staying(self) -> list[int]:
        return [at for at, server in enumerate(self.slots) if at < self.listed or (server and not server.draining)]

    def _intended_holders(self, shard: int) -> list[int]:
        return [self.members[(shard + offset) % len(self.members)] for offset in range(self.copies)]

    def _trim(self) -> None:
        oldest = min((server.acknowledged for server in self.slots if server), default=self.index)
        del self.log[: len(self.log) - (self.index - oldest)]

    def _publish(self) -> None:
        self.shard_map = ShardMap(
            self.shard_map.version + 1,
            self.generation,
            [server.address if server else None for server in self.slots],
            [server.name if server else None for server in self.slots],
            [holders.copy() for holders in self.holders],
            [
                [target for of, target in self.shard_copies.values() if of == shard]
                for shard in range(len(self.holders))
            ],
        )
