"""All that one server holds, driven by its log and by workers' requests. It does no I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from paceline.protocol import messages as m
from paceline.server import messages as s
from paceline.server.shard import Shard, Staged
from paceline.server.staging import Staging
from paceline.tensors import codec, compression
from paceline.tensors.tables.rows import RowBlock
from paceline.transport import shared_memory

_REMEMBERED = 4096
Outgoing = tuple[s.Answer, Sequence[memoryview]]


@dataclass
class Requester:
    """What is kept for one task about one shard, until the log says that the task is retired."""

    staged: dict[int, Staged] = field(default_factory=dict)
    memory: Staging | None = None
    snapshot: tuple[s.Install, list[memoryview]] | None = None
    table_snapshots: tuple[int, list[Iterator[RowBlock]]] = (0, [])
    """The log index at which they were taken, and what is left to read of each."""
    saving: int = 0
    answered: tuple[int, Outgoing | None] = (0, None)
    """The latest request and its answer, unless that had frames and is harmless to work out again."""


@dataclass
class Filling:
    """A shard that is being copied here. Its updates wait, each with its gradients, until the copy has come."""

    record: int
    backlog: list[tuple[m.Commit, list[Staged], int]] = field(default_factory=list)


class ShardStore:
    def __init__(self, name: str, generation: int, index: int) -> None:
        self.name, self.generation, self.index = name, generation, index
        self.shards: dict[int, Shard] = {}
        self.filling: dict[int, Filling] = {}
        self.filled: list[int] = []
        self.measured: tuple[int, dict[int, float]] | None = None
        self._clients: dict[tuple[str, int], Requester] = {}
        self._retired: dict[str, None] = {}

    def apply(self, record: m.Record) -> None:
        self.index += 1
        match record:
            case m.Commit():
                for number, shard in self.shards.items():
                    shard.commit(record, self._take(record.parts, number), self.index)
                for number, filling in self.filling.items():
                    filling.backlog.append((record, self._take(record.parts, number), self.index))
            case m.MeasureNorm():
                squares = {
                    number: shard.measure(record.parts, [self._find(part, number) for part in record.parts])
                    for number, shard in self.shards.items()
                }
                self.measured = (record.round, squares)
            case m.Drop():
                self._drop(record.worker, record.gradient)
            case m.Snapshot():
                for number, source in enumerate(record.sources):
                    if source == self.name:
                        self._snapshot(record.reader, number, record.optimizer)
            case m.SnapshotSoon():
                for number, source in enumerate(record.sources):
                    if source == self.name:
                        self.shards[number].expect_export()
            case m.CopyShard() if record.source == self.name:
                self._snapshot(record.target, record.shard, with_optimizers=True)
            case m.CopyShard() if record.target == self.name:
                self.shards.pop(record.shard, None)
                self.filling[record.shard] = Filling(self.index)
            case m.Reset():
                self.generation, self.shards, self.filling, self.filled, self._clients = (
                    record.generation,
                    {},
                    {},
                    [],
                    {},
                )
                self.measured = None

    def finish_filling(self, number: int, record: int, shard: Shard) -> None:
        if number in self.filling and self.filling[number].record == record:
            self.shards[number] = shard
            for update in self.filling.pop(number).backlog:
                shard.commit(*update)
            self.filled = [*self.filled[-len(self.shards) :], record]

    def is_due(self, request: s.ShardRequest) -> bool:
        return self._is_foreign(request) or (request.generation == self.generation and request.index <= self.index)

    def answer(self, request: s.ShardRequest, frames: Sequence[Any]) -> Outgoing | None:
        """None for a late repeat of an old request, and for one that is being worked on."""
        if self._is_foreign(request):
            return s.Gone(), ()
        client = self._client(request.task, request.shard)
        number, answer = client.answered
        if request.number < number or request.number == client.saving != number:
            return None
        # Working a Pull out again would write to shared memory that may hold the next gradient by now.
        if request.number == number and answer is not None:
            return answer
        answer = self._answer(client, request, frames)
        body = request.body
        is_repeatable = answer[1] and not (isinstance(body, s.NextRows) or (isinstance(body, s.Pull) and body.shared))
        client.answered = (request.number, None if is_repeatable else answer)
        return answer

    def to_save(self, request: s.ShardRequest) -> Iterator[RowBlock] | None:
        """The rows that a new SaveRows asks for. It then has no answer until `remember` is told one."""
        if not isinstance(request.body, s.SaveRows) or self._is_foreign(request):
            return None
        client, pieces = self._client(request.task, request.shard), self.rows_of(request.body.which, request.shard)
        if pieces is None or request.number <= max(client.saving, client.answered[0]):
            return None
        client.saving = request.number
        return pieces

    def remember(self, request: s.ShardRequest, answer: Outgoing) -> None:
        if client := self._clients.get((request.task, request.shard)):
            client.answered = (request.number, answer)

    def rows_of(self, which: s.Snapshotted, shard: int) -> Iterator[RowBlock] | None:
        client = self._clients.get((which.reader, shard))
        return client.table_snapshots[1][which.table] if client and client.table_snapshots[0] == which.index else None

    def _snapshot(self, reader: str, number: int, with_optimizers: bool) -> None:
        client, shard = self._client(reader, number), self.shards[number]
        client.snapshot = shard.export(with_optimizers)
        if with_optimizers:
            client.table_snapshots = (self.index, [table.frozen().pieces() for table in shard.tables])

    def _is_foreign(self, request: s.ShardRequest) -> bool:
        return (
            request.server != self.name or request.generation < self.generation or _owner(request.task) in self._retired
        )

    def _answer(self, client: Requester, request: s.ShardRequest, frames: Sequence[Any]) -> Outgoing:
        shard = self.shards.get(request.shard)
        match body := request.body:
            case s.StageGradient() if client.memory is not None or not body.shared:
                client.staged[body.gradient] = Staged(
                    body, frames, client.memory.tensors if client.memory and body.shared else None
                )
            case s.Pull() if shard and (client.memory is not None or not body.shared):
                return self._pull(shard, client, request.task, body)
            case s.Install():
                self.shards[request.shard] = Shard(body, frames, self.index)
            case s.Attach() if shard:
                memory = shared_memory.attach(body.memory, Staging.shared_size(shard.entries))
                if memory is None:
                    return s.Gone(), ()
                client.memory = Staging(shard.entries, memory)
            case s.Read() if snapshot := self._client(_owner(request.task), request.shard).snapshot:
                return snapshot
            case s.LookUp() if shard:
                return m.Ok(), _look_up(shard, body, iter(frames))
            case s.AddRows() if shard:
                piece = RowBlock(*codec.unpack(body.piece, frames))
                shard.tables[body.table].write(piece._replace(ids=shard.checked_ids(body.table, piece.ids)))
            case s.NextRows() if pieces := self.rows_of(body.which, request.shard):
                if following := next(pieces, None):
                    packed, chunks = codec.pack(tuple(following))
                    return s.AddRows(body.which.table, packed), chunks
            case s.Release():
                self._client(_owner(request.task), request.shard).snapshot = None
            case _:
                return s.Gone(), ()
        return m.Ok(), ()

    def _pull(self, shard: Shard, client: Requester, task: str, pull: s.Pull) -> Outgoing:
        positions = [
            p for p, (have, changed) in enumerate(zip(pull.have, shard.changed, strict=True)) if have < changed
        ]
        pulled, packed = s.Pulled(self.index, [], shard.squares.get(task, 0.0), []), []
        for position in positions:
            rows = shard.changed_rows(position, pull.have[position])
            if rows is None and not pull.compressed:
                pulled.positions.append(position)
                continue
            data = compression.pack(shard.values[position] if rows is None else rows, "zstd" * pull.compressed)
            pulled.packed.append((position, len(data)))
            packed += codec.byte_chunks(data)
        if not pull.shared:
            return pulled, [chunk for position in pulled.positions for chunk in shard.chunks[position]] + packed
        assert client.memory is not None
        for position in pulled.positions:
            client.memory.tensors[position].copy_(shard.values[position])
        return pulled, packed

    def _client(self, task: str, shard: int) -> Requester:
        client = self._clients.get((task, shard))
        if client is None:
            client = self._clients[task, shard] = Requester()
        return client

    def _take(self, parts: list[m.CommitPart], shard: int) -> list[Staged]:
        found = [self._find(part, shard) for part in parts]
        for part in parts:
            self._clients[part.worker, shard].staged.pop(part.gradient, None)
        return found

    def _find(self, part: m.CommitPart, shard: int) -> Staged:
        client = self._clients[part.worker, shard]
        if part.gradient in client.staged:
            return client.staged[part.gradient]
        if client.memory is None or (stage := client.memory.posted()).gradient != part.gradient:
            raise LookupError(f"The log names gradient {part.gradient} of {part.worker}, which is not staged.")
        return Staged(stage, (), client.memory.tensors)

    def _drop(self, task: str, gradient: int | None) -> None:
        if gradient is not None:
            for number in (*self.shards, *self.filling):
                self._client(task, number).staged.pop(gradient, None)
            return
        self._clients = {key: client for key, client in self._clients.items() if _owner(key[0]) != task}
        for shard in self.shards.values():
            shard.squares.pop(task, None)
        self._retired[task] = None
        if len(self._retired) > _REMEMBERED:
            del self._retired[next(iter(self._retired))]


def _owner(task: str) -> str:
    """A task's other threads add a suffix to its name, since each has a request of its own in flight."""
    return task.partition("/")[0]


def _look_up(shard: Shard, look_up: s.LookUp, frames: Iterator[Any]) -> list[memoryview]:
    chunks = []
    for table, count in look_up.counts:
        ids = shard.checked_ids(table, codec.receive(torch.int64, (count,), frames))
        chunks += codec.chunks(shard.tables[table].read(ids, keep=look_up.training))
    return chunks
