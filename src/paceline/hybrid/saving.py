"""The operation in which each worker of a cut model begins to write its own pieces of a checkpoint."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor

from paceline import fault_points
from paceline.checkpoint.piece_writer import PieceWriter
from paceline.checkpoint.pieces import Box, Piece
from paceline.data.nesting import leaves
from paceline.hybrid import limits, transfer
from paceline.hybrid.local_shards import LocalShards
from paceline.hybrid.replica_group import Callers, Handlers, ReplicaGroup
from paceline.hybrid.sharded_state import ShardedState
from paceline.protocol.exceptions import Unavailable
from paceline.protocol.step import SAVE, Arrangement, RunCollective
from paceline.protocol.view import JobAccess
from paceline.tensors import tree
from paceline.tensors.replica import Replica, SharedState


class PieceSaving:
    """Twins share the writing between them, and a keeper writes for a worker that is lost."""

    def __init__(
        self, group: ReplicaGroup, state: ShardedState, replica: Replica, job: JobAccess, writer: PieceWriter
    ) -> None:
        self._group = group
        self._state = state
        self._replica = replica
        self._job = job
        self._writer = writer
        self.handlers: Handlers = {SAVE: self._on_save, "expect": self._on_expect}

    def expect(self) -> None:
        """Has all workers get the memory ready for a checkpoint that will come within seconds."""
        with suppress(Unavailable):
            self._group.call("expect", self.handlers, purpose="update")  # So that it never waits for a replacement.

    def begin(self, step: int) -> Callable[[], SharedState]:
        """On the worker that saves. Any thread may call the result, which waits until all pieces are written."""
        folder = self._writer.new_folder(step)
        arrangement: Arrangement = self._group.call(SAVE, self.handlers, folder, alone=True, purpose="job")
        parts = [_part(rank, position) for position, some in enumerate(arrangement.sources) for rank in some]
        inventory, own = self._replica.inventory, self._state.pieces(with_optimizers=True)
        names = [inventory.entries[index].name for index in inventory.buffers]
        buffers, common = tree.detach(({name: own.weights[name] for name in names}, limits.beside_parameters(own)))

        def is_wanted() -> bool:
            status = self._job.wait_status()
            return not status.is_known or (status.wanted and status.losses == arrangement.losses)

        def collect() -> SharedState:
            state = self._writer.collect(folder, parts, is_wanted)
            weights = state.weights | buffers
            optimizers = [states | more for states, more in zip(state.optimizers, common, strict=True)]
            return SharedState({entry.name: weights[entry.name] for entry in inventory.entries}, optimizers)

        return collect

    def _on_save(self, order: RunCollective, callers: Callers, own: None) -> Arrangement:
        arrangement, shards, rank = order.arrangement, self._state.shards, self._group.world.rank
        assert arrangement is not None
        if order.number:
            self._state.check_optimizers()
        if shards is None or not any(rank in some for some in arrangement.sources):
            return arrangement
        for position, part in self._own_parts(shards, arrangement.sources).items():
            self._writer.start(callers[min(callers)], _part(rank, position), part)
        fault_points.reach("write pieces")
        return arrangement

    def _on_expect(self, order: RunCollective, callers: Callers, own: None) -> None:
        if (shards := self._state.shards) and shards.ownerships:
            size, members = shards.ownerships[0].grid.size, self._group.world.members
            parts = self._own_parts(shards, [list(members[position::size]) for position in range(size)]).values()
            found = leaves(tuple((part.weights, tuple(part.optimizers)) for part in parts))
            self._writer.expect([leaf for leaf in found if isinstance(leaf, Tensor)])

    def _own_parts(self, shards: LocalShards, sources: list[list[int]]) -> dict[int, SharedState]:
        """What this worker writes, by the position that it stands for."""
        pieces, entries = self._state.pieces(with_optimizers=True), self._replica.inventory.entries
        rank = self._group.world.rank
        positions = [position for position, some in enumerate(sources) if rank in some]
        parts = {position: SharedState({}, [{} for _ in pieces.optimizers]) for position in positions}
        for index, ownership in enumerate(shards.ownerships):
            for alike in ownership.holders(range(len(sources))):
                writers = [(position, each) for position in alike for each in sources[position]]
                position, writer = writers[index % len(writers)]
                if writer == rank:
                    item = _as_pieces(shards.item(pieces, position, index), ownership.shape, ownership.box(position))
                    transfer.put(parts[position], entries[index].name, item)
        return parts


def _part(rank: int, position: int) -> str:
    return f"worker-{rank}-{position}"


def _as_pieces(item: transfer.Item, shape: tuple[int, ...], box: Box | None) -> Any:
    weight, states = item

    def piece(value: Any) -> Any:
        is_cut_alike = isinstance(value, Tensor) and value.dim() > 0 and value.shape == weight.shape
        return Piece(value, shape, box or ()) if is_cut_alike else value

    cut = tuple(state and {key: piece(value) for key, value in state.items()} for state in states)
    return Piece(weight, shape, box or ()), cut
