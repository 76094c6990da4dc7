"""All that one server holds, driven by its log and by workers' requests. It uses no socket."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from paceline.checkpoint.pieces import Part
from paceline.protocol import messages as m
from paceline.server import messages as s
from paceline.server.shard import Shard, Staged
from paceline.server.shard_copy import ShardCopy
from paceline.server.staging import Staging
from paceline.tensors import codec, compression
from paceline.tensors.tables.rows import RowBlock, Rows
from paceline.transport import shared_memory

_REMEMBERED = 4096
Outgoing = tuple[s.Answer, Sequence[memoryview]]


class Unsaved(NamedTuple):
    """A snapshot of log `at` that is set aside for a checkpoint, so that its reader may take another meanwhile."""

    at: int
    copy: ShardCopy
    outline: Any
    pieces: Part


@dataclass
class Requester:
    """What is kept for one task about one shard, until the log says that the task is evicted."""

    staged: dict[int, Staged] = field(default_factory=dict)
    memory: Staging | None = None
    pipe: shared_memory.PipeWriter | None = None
    snapshot: ShardCopy | None = None
    snapshot_index: int = 0
    unsaved: Unsaved | None = None
    table_snapshots: tuple[int, list[tuple[Rows, Iterator[RowBlock]]]] = (0, [])
    """The log index at which they were taken, and each with what is left to read of it."""
    saving: int = 0
    answered: tuple[int, Outgoing | None] = (0, None)
    """The latest request and its answer, unless that had frames and is harmless to work out again."""


@dataclass
class Filling:
    """A shard that is being copied here. Its updates wait, each with its gradients, until the copy has come."""

    record: int
    backlog: list[tuple[m.Commit, list[Staged], int]] = field(default_factory=list)


class ShardStore:
    """A server's shards, and what it keeps for each task. `ServerService` gives it records and requests."""

    def __init__(self, name: str, generation: int, index: int) -> None:
        self.name = name
        self.generation = generation
        self.index = index
        self.shards: dict[int, Shard] = {}
        self.filling: dict[int, Filling] = {}
        self.filled: list[int] = []
        self.measured: tuple[int, dict[int, float]] | None = None
        self._requesters: dict[tuple[str, int], Requester] = {}
        self._evicted: dict[str, None] = {}

    def apply(self, record: m.Record) -> None:
        """Applies the next record of the log."""
        self.index += 1
        match record:
            case m.Commit():
                for number, shard in self.shards.items():
                    shard.commit(record, staged := self._take(record.parts, number), self.index)
                    for part, each in zip(record.parts, staged, strict=True):
                        if each.pull:
                            self._answer_posted(number, part, each.pull)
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
                self.generation = record.generation
                self.drop_shards()
                self.filled = []
                self._requesters = {}
                self.measured = None

    def skip(self) -> None:
        """Passes over the next record of the log."""
        self.index += 1

    def drop_shards(self) -> None:
        """Forgets every shard, and gives up the copies that are on their way here."""
        self.shards, self.filling = {}, {}

    def finish_filling(self, number: int, record: int, shard: Shard) -> None:
        """Takes over a shard that has been copied here, if it is still wanted, and applies the updates since."""
        if number in self.filling and self.filling[number].record == record:
            self.shards[number] = shard
            for update in self.filling.pop(number).backlog:
                shard.commit(*update)
            self.filled = [*self.filled[-len(self.shards) :], record]

    def is_due(self, request: s.ShardRequest) -> bool:
        """Whether `request` can be answered now, or has to wait for more of the log."""
        return self._is_foreign(request) or (request.generation == self.generation and request.index <= self.index)

    def answer(self, request: s.ShardRequest, frames: Sequence[Any]) -> Outgoing | None:
        """The answer and its frames. None for a late repeat of an old request, and for one that is being worked on."""
        if self._is_foreign(request):
            return s.Gone(), ()
        requester = self._requester(request.task, request.shard)
        number, answer = requester.answered
        if request.number < number or request.number == requester.saving != number:
            return None
        # Working a Pull out again would write to shared memory that may hold the next gradient by now.
        if request.number == number and answer is not None:
            return answer
        answer = self._answer(requester, request, frames)
        body = request.body
        is_repeatable = answer[1] and not (isinstance(body, s.NextRows) or (isinstance(body, s.Pull) and body.shared))
        requester.answered = (request.number, None if is_repeatable else answer)
        return answer

    def to_save(self, request: s.ShardRequest) -> Iterator[RowBlock] | Part | None:
        """What a new SaveRows or SavePieces asks for. It then has no answer until `remember` is told one."""
        if not isinstance(body := request.body, s.SaveRows | s.SavePieces) or self._is_foreign(request):
            return None
        requester = self._requester(request.task, request.shard)
        pieces: Iterator[RowBlock] | Part | None
        if isinstance(body, s.SaveRows):
            pieces = self.rows_of(body.which, request.shard, body.since)
        else:
            unsaved = self._unsaved(request, body.index)
            pieces = unsaved.pieces if unsaved else None
        if pieces is None or request.number <= max(requester.saving, requester.answered[0]):
            return None
        requester.saving = request.number
        return pieces

    def remember(self, request: s.ShardRequest, answer: Outgoing) -> None:
        """Keeps an answer that was worked out on another thread, for repeats of its request."""
        if requester := self._requesters.get((request.task, request.shard)):
            requester.answered = (request.number, answer)
        is_saved = isinstance(answer[0], s.Saved)
        if is_saved and isinstance(request.body, s.SavePieces) and self._unsaved(request, request.body.index):
            self._requester(_owner(request.task), request.shard).unsaved = None

    def rows_of(self, which: s.Snapshotted, shard: int, since: int | None = None) -> Iterator[RowBlock] | None:
        """What is left to read of a table's snapshot, or its changes; None if this server does not have it."""
        requester = self._requesters.get((which.reader, shard))
        index, tables = requester.table_snapshots if requester else (None, [])
        if index != which.index:
            return None
        snapshot, unread = tables[which.table]
        return unread if since is None else snapshot.changes(since)

    def _snapshot(self, reader: str, number: int, with_optimizers: bool) -> None:
        requester = self._requester(reader, number)
        shard = self.shards[number]
        # First, since it drops the rows that have expired, which `export` would count.
        tables = [table.frozen() for table in shard.tables] if with_optimizers else []
        if with_optimizers:
            requester.table_snapshots = (self.index, [(table, table.blocks()) for table in tables])
        requester.snapshot = shard.export(with_optimizers)
        requester.snapshot.lineages = [table.lineage for table in tables if table.lineage]
        requester.snapshot_index = self.index

    def _unsaved(self, request: s.ShardRequest, index: int) -> Unsaved | None:
        reader = self._requesters.get((_owner(request.task), request.shard))
        return reader.unsaved if reader and reader.unsaved and reader.unsaved.at == index else None

    def _outline(self, request: s.ShardRequest, read: s.ReadOutline) -> Outgoing:
        reader = self._requester(_owner(request.task), request.shard)
        if reader.snapshot and reader.snapshot_index == read.index:
            reader.unsaved = Unsaved(read.index, reader.snapshot, *reader.snapshot.apart(read.wholes))
            reader.snapshot = None
        unsaved = self._unsaved(request, read.index)
        return unsaved.copy.message(unsaved.outline) if unsaved else (s.Gone(), ())

    def _is_foreign(self, request: s.ShardRequest) -> bool:
        return (
            request.server != self.name or request.generation < self.generation or _owner(request.task) in self._evicted
        )

    def _answer(self, requester: Requester, request: s.ShardRequest, frames: Sequence[Any]) -> Outgoing:
        shard = self.shards.get(request.shard)
        match body := request.body:
            case s.StageGradient() if requester.memory is not None or not body.shared:
                requester.staged[body.gradient] = Staged(body, frames, requester.memory if body.shared else None)
            case s.Pull() if shard and (requester.memory is not None or not body.shared):
                return self._pull(shard, requester, request.task, body)
            case s.Install():
                self.shards[request.shard] = Shard(body, frames, self.index)
            case s.Attach() if shard:
                size = Staging.shared_size(shard.entries, len(shard.tables), body.room)
                if (memory := shared_memory.attach(body.memory, size)) is None:
                    return s.Gone(), ()
                requester.memory = Staging(shard.entries, memory, body.room)
                requester.pipe = shared_memory.PipeWriter.open(body.memory.pid, body.pipe) if body.pipe else None
                if body.pipe and requester.pipe is None:
                    return s.Gone(), ()
            case s.Read() if snapshot := self._requester(_owner(request.task), request.shard).snapshot:
                return snapshot.message()
            case s.ReadOutline():
                return self._outline(request, body)
            case s.ReadUnsaved() if unsaved := self._unsaved(request, body.index):
                return unsaved.copy.message()
            case s.LookUp() if shard and (requester.memory is not None or not body.shared):
                return m.Ok(), _look_up(shard, body, iter(frames), requester.memory if body.shared else None)
            case s.AddRows() if shard:
                piece = RowBlock(*codec.unpack(body.piece, frames))
                shard.tables[body.table].write(piece._replace(ids=shard.checked_ids(body.table, piece.ids)))
            case s.NextRows() if pieces := self.rows_of(body.which, request.shard):
                if following := next(pieces, None):
                    packed, chunks = codec.pack(tuple(following))
                    return s.AddRows(body.which.table, packed), chunks
            case s.Release(unsaved=True):
                self._requester(_owner(request.task), request.shard).unsaved = None
            case s.Release():
                self._requester(_owner(request.task), request.shard).snapshot = None
            case _:
                return s.Gone(), ()
        return m.Ok(), ()

    def _answer_posted(self, number: int, part: m.CommitPart, pull: s.Pull) -> None:
        """An answer that has frames needs a socket, so then the worker is left to ask."""
        requester = self._requesters[part.worker, number]
        assert requester.memory is not None and requester.pipe is not None
        pulled, frames = self._pull(self.shards[number], requester, part.worker, pull)
        requester.memory.write(s.Gone() if frames else pulled)
        requester.pipe.send(part.gradient)

    def _pull(self, shard: Shard, requester: Requester, task: str, pull: s.Pull) -> tuple[s.Pulled, list[memoryview]]:
        positions = [
            p for p, (have, changed) in enumerate(zip(pull.have, shard.changed, strict=True)) if have < changed
        ]
        pulled = s.Pulled(self.index, [], shard.squares.get(task, 0.0), [])
        packed = []
        for position in positions:
            rows = shard.changed_rows(position, pull.have[position])
            if rows is None and not pull.compressed:
                pulled.positions.append(position)
                continue
            data = compression.pack(shard.values[position] if rows is None else rows, "zstd" * pull.compressed)
            pulled.packed.append((position, len(data)))
            packed += codec.byte_chunks(data)
        if named := shard.named_since(pull.have_named):
            pulled.named = len(named)
            packed += codec.byte_chunks(named)
        if not pull.shared:
            return pulled, [chunk for position in pulled.positions for chunk in shard.chunks[position]] + packed
        assert requester.memory is not None
        for position in pulled.positions:
            requester.memory.tensors[position].copy_(shard.values[position])
        return pulled, packed

    def _requester(self, task: str, shard: int) -> Requester:
        if (task, shard) not in self._requesters:
            self._requesters[task, shard] = Requester()
        return self._requesters[task, shard]

    def _take(self, parts: list[m.CommitPart], shard: int) -> list[Staged]:
        found = [self._find(part, shard) for part in parts]
        for part in parts:
            self._requesters[part.worker, shard].staged.pop(part.gradient, None)
        return found

    def _find(self, part: m.CommitPart, shard: int) -> Staged:
        requester = self._requesters[part.worker, shard]
        if part.gradient in requester.staged:
            return requester.staged[part.gradient]
        memory = requester.memory
        if not (memory and isinstance(posted := memory.read(), s.Posted) and posted.stage.gradient == part.gradient):
            raise LookupError(f"The log names gradient {part.gradient} of {part.worker}, which is not staged.")
        return Staged(posted.stage, (), memory, posted.pull)

    def _drop(self, task: str, gradient: int | None) -> None:
        if gradient is not None:
            for number in (*self.shards, *self.filling):
                self._requester(task, number).staged.pop(gradient, None)
            return
        self._requesters = {key: requester for key, requester in self._requesters.items() if _owner(key[0]) != task}
        for shard in self.shards.values():
            shard.squares.pop(task, None)
        self._evicted[task] = None
        if len(self._evicted) > _REMEMBERED:
            del self._evicted[next(iter(self._evicted))]


def _owner(task: str) -> str:
    """A task's other threads add a suffix to its name, since each has a request of its own in flight."""
    return task.partition("/")[0]


def _look_up(shard: Shard, look_up: s.LookUp, frames: Iterator[Any], memory: Staging | None) -> list[memoryview]:
    found = []
    for table, count in look_up.counts:
        ids = shard.checked_ids(table, codec.receive(torch.int64, (count,), frames))
        found.append(shard.tables[table].read(ids, keep=look_up.training))
    if memory and (targets := memory.looked_up.rows((len(rows), rows.shape[1]) for rows in found)):
        for target, rows in zip(targets, found, strict=True):
            target.copy_(rows)
        return []
    return [chunk for rows in found for chunk in codec.chunks(rows)]
