"""A worker's end of the servers: stage, pull, install and read, over all shards at once."""

import math
import os
from collections.abc import Container, Iterator, Set
from functools import partial
from itertools import count

import torch
from msgspec import structs
from torch import Tensor

from paceline.protocol.messages import Ok, ShardMap
from paceline.protocol.view import JobAccess
from paceline.server import messages as s
from paceline.server.connection import ShardConnection
from paceline.server.installs import installs, rows_of_tables
from paceline.server.rows import Source
from paceline.server.staging import Staging, row_room
from paceline.settings import Settings
from paceline.tensors import codec, merging, placement, rules, tree
from paceline.tensors.compression import Compressor, Traffic, pack, size_of, unpack
from paceline.tensors.entry import Entry
from paceline.tensors.replica import Replica, SharedState
from paceline.tensors.tables.rows import RowBlock, shard_of
from paceline.transport import shared_memory
from paceline.transport.channel import TICK

_Key = tuple[int, str]
"""A shard, and the name of a server that has it."""
_numbers = count(1)
_POSTED_TICKS = 100
"""How long a worker waits for the answer to a posted pull. Then it asks, since a request can also be refused."""


class ShardLost(Exception):
    """A server is gone, or the generation is over. The coordinator knows what comes next."""


class ShardClient:
    """A worker's connections to all servers. It is valid for one incarnation and one server generation."""

    def __init__(
        self,
        replica: Replica,
        job: JobAccess,
        settings: Settings,
        shards: list[list[placement.TensorPart]],
        compression: str | None,
        traffic: Traffic,
    ) -> None:
        assert job.view.shard_map is not None
        self.shard_map: ShardMap = job.view.shard_map
        self.task = job.name
        self.compressor = Compressor(compression, replica.residuals) if compression else None
        self._traffic = traffic
        self._replica = replica
        self._job = job
        self._settings = settings
        self._shards = shards
        self._have = [[-1] * len(pieces) for pieces in shards]
        self._have_named = -1
        self._connections: dict[_Key, ShardConnection] = {}
        self._staging: dict[_Key, Staging] = {}
        self._pipes: dict[_Key, shared_memory.PipeReader] = {}
        self._posted: dict[_Key, tuple[int, s.Pull]] = {}
        """The pulls that have gone with the latest gradient, and its number."""
        self._table_entries = [
            Entry(t.name, "table", "float32", tuple(t.weight.shape)) for t in replica.inventory.tables
        ]
        self._on_gpu = any(parameter.is_cuda for parameter in replica.inventory.parameters)

    def follow(self, shard_map: ShardMap) -> None:
        """Takes over a newer shard map. Raises ShardLost if a shard is gone, or the generation is over."""
        if shard_map.generation != self.shard_map.generation or not all(shard_map.holders) or not shard_map.holders:
            raise ShardLost
        if shard_map.version > self.shard_map.version:
            self.shard_map = shard_map
            self._drop([key for key in self._connections if key[1] not in shard_map.names])

    def close(self) -> None:
        """Ends the connections, and frees the staging memory."""
        self._drop(list(self._connections))

    def forget(self, indices: Container[int]) -> None:
        """Makes the next pull bring these tensors, whether or not they changed on the servers."""
        for pieces, have in zip(self._shards, self._have, strict=True):
            have[:] = [-1 if piece.index in indices else had for piece, had in zip(pieces, have, strict=True)]

    def stage(self, number: int, tensors: dict[int, Tensor], writes: merging.Writes, skipped: Set[int]) -> int:
        """Leaves gradients, changed buffers and writes on every server with their shard. Gives the map's version.

        In shared memory the pull of all but `skipped` goes with them, which saves its request and its answer.
        """
        shard_map = self.shard_map
        self._posted = {}
        sent = []
        stagings = [self._staging_of(shard, shard_map) for shard in range(len(self._shards))]
        for shard, staging in enumerate(stagings):
            stage, dense, packed, uncompressed = self._pack(shard, staging, number, tensors)
            if written := self._writes_of(shard, writes) if writes else b"":
                stage.writes = len(written)
                packed += codec.byte_chunks(written)
            for server in (*shard_map.holders[shard], *shard_map.filling[shard]):
                shared = staging.shared and server == shard_map.holders[shard][0]
                self._traffic.add(sum(chunk.nbytes for chunk in dense + packed), uncompressed)
                key, connection = self._connect(shard, server, shard_map)
                if shared and not packed:
                    pull = self._pull_of(shard, True, skipped) if tensors else None
                    staging.write(s.Posted(stage, pull))
                    self._posted |= {key: (number, pull)} if pull else {}
                    continue
                connection.send(structs.replace(stage, shared=shared), packed if shared else dense + packed)
                sent.append((key, connection))
        for key, connection in sent:
            self._wait(key, connection)  # One that died meanwhile no longer needs it.
        return shard_map.version

    def pull(self, index: int, skipped: Set[int], is_committed: bool) -> float:
        """Brings the tensors that changed, as of log `index` or later. Gives the last sum's squared norm.

        `is_committed` says that the log has a Commit of the gradient that was just staged.
        """
        squares = 0.0
        pending = list(range(len(self._shards)))
        posted, self._posted = self._posted, {}
        for key, (number, pull) in posted.items() if is_committed else ():
            answer = self._posted_answer(key, number)
            if answer and answer.index >= index and pull == self._pull_of(key[0], True, skipped):
                self._unpack(key[0], answer, self._connections[key], self._staging[key])
                squares += answer.squares
                pending.remove(key[0])
        while pending:
            shard_map = self.shard_map
            asked = []
            for shard, staging in [(shard, self._staging_of(shard, shard_map)) for shard in pending]:
                key, connection = self._connect(shard, shard_map.holders[shard][0], shard_map)
                connection.send(self._pull_of(shard, staging.shared, skipped), index=index)
                asked.append((key, connection, staging))
            for key, connection, staging in asked:
                if isinstance(pulled := self._wait(key, connection), s.Pulled):
                    self._unpack(key[0], pulled, connection, staging)
                    squares += pulled.squares
                    pending.remove(key[0])
        if self._on_gpu:
            torch.cuda.synchronize()  # The block is about to be written again.
        return squares

    def install(self, state: SharedState, by_row: bool, index: int) -> None:
        """Fills the empty servers with weights, optimizer state and tables, once they have reached log `index`."""
        shard_map = self.shard_map
        sent = []
        tables = rows_of_tables(self._replica, state)
        messages = installs(self._replica, state, self._shards, by_row, self._table_entries, tables)
        for shard, (install, frames) in enumerate(messages):
            for server in shard_map.holders[shard]:
                key, connection = self._connect(shard, server, shard_map)
                connection.send(install, frames, index)
                sent.append((key, connection))
        for key, connection in sent:
            self._wait(key, connection)
        for number, rows in enumerate(tables):
            for piece in rows.blocks():
                self._add_rows(number, piece)

    def look_up(self, wanted: list[tuple[int, Tensor]], training: bool, index: int) -> list[Tensor]:
        """For each table's number and distinct ids, their rows as of log `index` or later."""
        tables = self._replica.inventory.tables
        found = [torch.empty(len(ids), tables[number].spec.width, dtype=torch.float32) for number, ids in wanted]
        picks = [self._by_shard(number, ids) for number, ids in wanted]
        pending = list(range(len(self._shards)))
        while pending:
            shard_map, asked = self.shard_map, []
            for shard, staging in [(shard, self._staging_of(shard, shard_map)) for shard in pending]:
                key, connection = self._connect(shard, shard_map.holders[shard][0], shard_map)
                own = [(number, ids[pick[shard]]) for (number, ids), pick in zip(wanted, picks, strict=True)]
                frames = [chunk for _, ids in own for chunk in codec.chunks(ids)]
                counts = [(number, len(ids)) for number, ids in own]
                connection.send(s.LookUp(counts, training, staging.shared), frames, index)
                self._traffic.add(sum(ids.nbytes for _, ids in own))
                asked.append((key, connection, staging.looked_up.rows((n, tables[at].spec.width) for at, n in counts)))
            for key, connection, shared in asked:
                if self._wait(key, connection) is not None:
                    for at, (rows, pick) in enumerate(zip(found, (pick[key[0]] for pick in picks), strict=True)):
                        if shared:
                            some = shared[at]
                        else:
                            some = rows if isinstance(pick, slice) else rows.new_empty(len(pick), rows.shape[1])
                            connection.channel.receive_into(codec.chunks(some))
                        if some is not rows:
                            rows[pick] = some
                    pending.remove(key[0])
        return found

    def sources(self, thread: str) -> list[Source]:
        """For each shard, the server that takes this worker's snapshots."""
        return [
            self._source(shard, holders[0], f"{self.task}/{thread}")
            for shard, holders in enumerate(self.shard_map.holders)
        ]

    def _pull_of(self, shard: int, shared: bool, skipped: Set[int]) -> s.Pull:
        pairs = zip(self._shards[shard], self._have[shard], strict=True)
        have = [s.SKIP if piece.index in skipped else had for piece, had in pairs]
        compressed = self.compressor is not None and self.compressor.method == "zstd"
        return s.Pull(have, shared, compressed, self._have_named)

    def _posted_answer(self, key: _Key, number: int) -> s.Pulled | None:
        """None if the worker has to ask. The block is read only once the server has said that all is written."""
        for _ in range(_POSTED_TICKS):
            if key not in self._pipes:
                break
            if (latest := self._pipes[key].latest(TICK)) == number:
                return answer if isinstance(answer := self._staging[key].read(), s.Pulled) else None
            if latest is None and not self._is_there(key):
                break
        return None

    def _by_shard(self, table: int, ids: Tensor) -> list[Tensor | slice]:
        if len(self._shards) == 1:
            return [slice(None)]
        shards = shard_of(ids, len(self._shards), self._replica.inventory.tables[table].spec)
        return [(shards == shard).nonzero()[:, 0] for shard in range(len(self._shards))]

    def _add_rows(self, table: int, piece: RowBlock) -> None:
        sent = []
        for shard, pick in enumerate(self._by_shard(table, piece.ids)):
            packed, frames = codec.pack(tuple(piece.only(pick)))
            for server in self.shard_map.holders[shard]:
                sent.append(self._connect(shard, server, self.shard_map))
                sent[-1][1].send(s.AddRows(table, packed), frames)
        for key, connection in sent:
            self._wait(key, connection)

    def _source(self, shard: int, server: int, task: str) -> Source:
        """It touches nothing of this client's, as it is for another thread."""
        shard_map = self.shard_map
        name, address = shard_map.names[server] or "", shard_map.addresses[server] or ""

        def is_there() -> bool:
            now = self._job.wait_status().shard_map
            return now is not None and now.generation == shard_map.generation and name in now.names

        connect = partial(ShardConnection, address, name, task, shard_map.generation, shard, _numbers, self._settings)
        return connect, is_there

    def _pack(
        self, shard: int, staging: Staging, number: int, tensors: dict[int, Tensor]
    ) -> tuple[s.StageGradient, list[memoryview], list[memoryview], int | None]:
        """The header, the chunks that `staging` can carry, the others, and with compression their size without."""
        stage = s.StageGradient(number, [], [], staging.shared)
        uncompressed = 0
        dense: list[memoryview] = []
        rows: list[Tensor] = []
        packed: list[memoryview] = []
        pieces = list(self._pieces_of(shard, tensors))
        if self.compressor:
            self.compressor.share_out({(shard, position): tensor for position, tensor, exact in pieces if not exact})
        for position, tensor, exact in pieces:
            if position >= len(self._shards[shard]) and not self.compressor:  # Megabytes, which packing would copy.
                stage.rows.append((position, len(tensor.values())))
                rows += [tensor.indices()[0].contiguous(), tensor.values().contiguous()]
                continue
            if tensor.is_sparse or self.compressor:
                data = self.compressor.pack((shard, position), tensor, exact) if self.compressor else pack(tensor, "")
                stage.packed.append((position, len(data)))
                packed += codec.byte_chunks(data)
                uncompressed += size_of(tensor)
                continue
            stage.dense.append(position)
            if staging.shared or not _is_plain(tensor):
                staging.tensors[position].copy_(tensor, non_blocking=True)
                dense += staging.chunks[position]
            else:
                dense += codec.chunks(tensor)
        frames = [chunk for part in rows for chunk in codec.chunks(part)]
        if targets := staging.row_gradients.rows([(len(v), v.shape[1]) for v in rows[1::2]], with_ids=True):
            for target, part in zip(targets, rows, strict=True):
                target.copy_(part)
            dense += frames
        else:
            packed[:0] = frames
        if self._on_gpu:
            torch.cuda.synchronize()
        return stage, dense, packed, uncompressed if self.compressor else None

    def _writes_of(self, shard: int, writes: merging.Writes) -> bytes:
        """Empty if the shard has none of the tensors. The first one keeps the late buffers."""
        inventory = self._replica.inventory
        own: dict[int | str, list[merging.Write]] = {
            name: some for name, some in writes.items() if shard == 0 and name not in inventory.names
        }
        for position, piece in enumerate(self._shards[shard]):
            name, row_size = inventory.entries[piece.index].name, math.prod(piece.entry.shape[1:])
            if name in writes and name in inventory.names:
                own[position] = [merging.of_rows(write, piece.rows, row_size) for write in writes[name]]
        return tree.dumps({key: list(map(tuple, some)) for key, some in own.items()}) if own else b""

    def _pieces_of(self, shard: int, tensors: dict[int, Tensor]) -> Iterator[tuple[int, Tensor, bool]]:
        """With its position, and whether it must arrive exactly. Every shard hears of a table's step, rows or none."""
        pieces = self._shards[shard]
        first = len(self._replica.inventory.entries)
        for position, piece in enumerate(pieces):
            if (tensor := tensors.get(piece.index)) is not None:
                yield position, piece.of(tensor), piece.entry.kind != "parameter"
        for number in range(len(self._table_entries)):
            if (tensor := tensors.get(first + number)) is not None:
                pick = self._by_shard(number, tensor.indices()[0])[shard]
                ids = tensor.indices()[:, pick]
                yield len(pieces) + number, rules.sparse(ids, tensor.values()[pick], tensor.shape), False
                if (examples := self._replica.inventory.tables[number].examples()) is not None:
                    position = len(pieces) + len(self._table_entries) + number
                    yield position, rules.sparse(ids, examples.values()[pick], examples.shape), True

    def _unpack(self, shard: int, pulled: s.Pulled, connection: ShardConnection, staging: Staging) -> None:
        for position in pulled.positions:
            piece = self._shards[shard][position]
            # Through `data`, so that a graph which saved the tensor, as a GAN's does, stays usable.
            target = piece.of(self._replica.inventory.tensor(piece.index).data)
            if not staging.shared and _is_plain(target):
                connection.channel.receive_into(codec.chunks(target))
            else:
                if not staging.shared:
                    connection.channel.receive_into(staging.chunks[position])
                target.copy_(staging.tensors[position], non_blocking=True)
            self._have[shard][position] = pulled.index
        frames = iter(connection.channel.receive_rest() if pulled.packed or pulled.named else ())
        for position, length in pulled.packed:
            piece = self._shards[shard][position]
            target = piece.of(self._replica.inventory.tensor(piece.index).data)
            value = unpack(codec.take_bytes(frames, length), target.dtype, target.shape).to(target.device)
            if value.is_sparse:
                target[value.indices()[0]] = value.values()
            else:
                target.copy_(value)
            self._have[shard][position] = pulled.index
        if shard == 0:
            late, unsaved = tree.loads(codec.take_bytes(frames, pulled.named)) if pulled.named else ({}, {})
            for name, value in late.items():
                self._replica.inventory.set_late(name, value)
            if pulled.named:
                self._replica.inventory.adopt_unsaved(unsaved)
                self._replica.writes.note_common(late)
            self._have_named = pulled.index

    def _staging_of(self, shard: int, shard_map: ShardMap) -> Staging:
        """Shared with the shard's first holder if that is on this host. Untouched pages cost nothing."""
        key, connection = self._connect(shard, shard_map.holders[shard][0], shard_map)
        if key not in self._staging:
            entries = [piece.entry for piece in self._shards[shard]]
            memory, tables = None, len(self._table_entries)
            room = row_room(tables, len(self._shards))
            may_share = self._settings.transport == "auto" and not self.compressor
            if may_share and (created := shared_memory.create(Staging.shared_size(entries, tables, room))):
                try:
                    pipe = shared_memory.PipeReader()
                    connection.send(s.Attach(created[0], pipe.address, room))
                    if isinstance(connection.wait(lambda: self._is_there(key)), Ok):
                        memory, self._pipes[key] = created[1], pipe
                finally:
                    os.close(created[0].descriptor)
            self._connect(shard, shard_map.holders[shard][0], shard_map)
            self._staging[key] = Staging(entries, memory, room, pin=self._on_gpu)
        return self._staging[key]

    def _connect(self, shard: int, server: int, shard_map: ShardMap) -> tuple[_Key, ShardConnection]:
        name, address = shard_map.names[server], shard_map.addresses[server]
        assert name is not None and address is not None
        if (shard, name) not in self._connections:
            self._connections[shard, name] = ShardConnection(
                address, name, self.task, shard_map.generation, shard, _numbers, self._settings
            )
        return (shard, name), self._connections[shard, name]

    def _wait(self, key: _Key, connection: ShardConnection) -> s.Answer | None:
        """None if the server has died and its shards have copies."""
        answer = connection.wait(lambda: self._is_there(key)) if key[1] in self.shard_map.names else s.Gone()
        if not isinstance(answer, s.Gone):
            return answer
        if self._is_there(key):
            raise ShardLost
        return None

    def _is_there(self, key: _Key) -> bool:
        wait_status = self._job.wait_status()
        if not wait_status.wanted or wait_status.shard_map is None:
            raise ShardLost
        self.follow(wait_status.shard_map)
        return key[1] in self.shard_map.names

    def _drop(self, keys: list[_Key]) -> None:
        for key in keys:
            self._connections.pop(key).close()
            self._pipes.pop(key, None)
            if staging := self._staging.pop(key, None):
                staging.close()


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj()
