"""A model whose weights are on the servers, and this worker's connection to them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial

from torch import Tensor

from paceline.backends.base import Context, ModelState
from paceline.backends.servers.edits import EditDetector, edits_to_keep
from paceline.backends.servers.optimizer_edits import OptimizerEdits
from paceline.protocol.exceptions import Unavailable
from paceline.protocol.view import ShardMap
from paceline.server.client import ShardClient, ShardLost
from paceline.server.pieces import ServerPieces
from paceline.server.snapshots import read_outlines, read_snapshot
from paceline.tensors import optimizers, placement
from paceline.tensors.compression import Traffic
from paceline.tensors.replica import SharedState


class ServerState(ModelState):
    """The replica holds what was last pulled. Whatever needs a server raises Unavailable if one is lost."""

    def __init__(self, context: Context, compression: str | None, by_row: bool, traffic: Traffic) -> None:
        super().__init__(context)
        replica = self.replica
        for optimizer in replica.optimizers:
            optimizers.check_runs_on_servers(optimizer, context.cluster.num_servers)
        elementwise = [n for n, optimizer in enumerate(replica.optimizers) if optimizers.is_elementwise(optimizer)]
        # A parameter that has no optimizer yet may be given to any.
        all_cut = len(elementwise) == len(replica.optimizers)
        cuttable = range(len(replica.inventory.parameters)) if all_cut else set(replica.scope(elementwise))
        self._place = cache(partial(placement.place, list(replica.inventory.entries), cuttable=cuttable))
        self._job = context.job
        self._compression = compression
        self._by_row = by_row
        self._traffic = traffic
        self.client: ShardClient | None = None
        self._basis = [0] * len(replica.optimizers)
        self._edits = EditDetector(replica.inventory)
        self.optimizer_edits = [
            OptimizerEdits(optimizer, replica.on_release)
            for optimizer in replica.optimizers
            if not hasattr(optimizer, "check_runs_on_servers")  # Then its framework watches it.
        ]
        self._pulled_history: int | None = None
        """With `_basis`, it says which weights the replica has. None unless they came by a pull."""
        self._has_missed_rows = False

    def editable(self) -> AbstractContextManager[bool]:
        return nullcontext(False)

    def initialize(self, state: SharedState | None) -> None:
        with self.connected() as client:
            client.install(state or self.replica.export(True, copy=False), self._by_row, self._job.view.index)

    def pull(self) -> None:
        self.replica.follow()
        if self.replica.inventory.refusal:  # The next step raises. Until then the servers' state can still be saved.
            return
        for edits in self.optimizer_edits:
            edits.check()
        with self.connected() as client, self.replica.writes.overlooking(), self.replica.buffers.keeping_edits():
            self.forget_overwritten(client, self.replica.buffers.changed())
            self.pull_with(client, range(len(self._basis)), set())

    def distrust(self) -> None:
        if self.client:
            self.client.forget(range(len(self.replica.inventory.parameters)))

    def load(self, state: SharedState) -> None:
        super().load(state)
        self._edits.forget()
        self._pulled_history = None
        for edits in self.optimizer_edits if state.optimizers else ():
            edits.remember()

    def load_final(self, state: SharedState, is_saved: bool) -> None:
        replica, view = self.replica, self._job.view
        kept: dict[str, Tensor] = {}
        if replica.optimizers and not replica.inventory.refusal:
            if (self._pulled_history, self._basis) == (view.history, list(view.updates)):
                kept = edits_to_keep(replica, state.weights, is_saved)
            else:  # Others may have trained further, so an edit only gets the warning.
                self._edits.find(replica.writes.written)
        self.load(replace(state, weights=state.weights | kept))

    def with_edits(self, state: SharedState) -> SharedState:
        self.replica.follow(force=True)
        return replace(state, weights=state.weights | self.replica.edits())

    def begin_inference(self, snapshot: SharedState | None) -> None:
        edited_late = self.replica.writes.edited_late()
        with self.replica.buffers.keeping_edits(always=True):
            super().begin_inference(snapshot)
        self.replica.writes.forget_common(edited_late)
        if snapshot is not None:
            self._edits.remember()

    def expect_snapshot(self) -> None:
        """The servers hear of it through their log."""

    def snapshot(self, with_optimizers: bool) -> Callable[[], SharedState]:
        return self._snapshot(with_optimizers, in_pieces=False)

    def snapshot_for_checkpoint(self, step: int, is_final: bool) -> Callable[[], SharedState]:
        """Each server writes its own shards. But the chief must end with the final state, so it fetches that."""
        return self._snapshot(with_optimizers=True, in_pieces=not is_final)

    def _snapshot(self, with_optimizers: bool, in_pieces: bool) -> Callable[[], SharedState]:
        with self.connected() as client:
            sources, rows, savers = map(client.sources, ("snapshot", "rows", "pieces"))
            reader, index = client.task, self._job.view.index
        self.replica.follow(force=with_optimizers)
        edits = self.replica.edits()  # The servers get them only with the next update.
        entries, on_coordinator = self.replica.inventory.entries, self.context.on_coordinator
        if in_pieces:
            wholes = [(entry.name, entry.shape) for entry in entries]
            writers = ServerPieces(savers, index, wholes, self.replica.frozen(), on_coordinator)
            fetch = partial(read_outlines, sources, rows, reader, index, on_coordinator, wholes, writers)
        else:
            names = [entry.name for entry in entries]
            fetch = partial(
                read_snapshot, sources, rows if with_optimizers else None, reader, index, on_coordinator, names
            )

        def read() -> SharedState:
            if (state := fetch()) is None:
                raise Unavailable
            state.weights |= edits
            return state

        return read

    def locations(self) -> dict[str, list[str]]:
        holders = self._shard_map.holders or [[shard] for shard in range(len(self._shards))]
        found: dict[str, list[str]] = {}
        pieces = [(piece, shard) for shard, pieces in enumerate(self._shards) for piece in pieces]
        for piece, shard in sorted(pieces, key=lambda item: (item[0].index, item[0].rows or ())):
            rows = f" (rows {piece.rows[0]}:{piece.rows[1]})" if piece.rows else ""
            if piece.entry.kind == "parameter":
                found.setdefault(piece.entry.name, []).extend(f"ps {server}{rows}" for server in holders[shard])
        for table in self.replica.inventory.tables:
            found[table.name] = [f"ps {server} (rows by hash)" for servers in holders for server in servers]
        return found

    def look_up(self, wanted: list[tuple[int, Tensor]], training: bool) -> list[Tensor]:
        """For each table's number and distinct ids, their rows. If that fails in training, the step will too."""
        try:
            with self.connected() as client:
                return client.look_up(wanted, training, self._job.view.index)
        except Unavailable:
            self._has_missed_rows |= training
            raise

    def take_missed_rows(self) -> bool:
        """Whether the gradient in the making is of rows that could not be had. It says so once."""
        missed, self._has_missed_rows = self._has_missed_rows, False
        return missed

    def basis(self, numbers: Iterable[int]) -> int:
        """How many updates of these optimizers the pulled weights have seen."""
        return sum(self._basis[number] for number in numbers)

    def forget_overwritten(self, client: ShardClient, indices: Iterable[int]) -> None:
        """Has the next pull bring back these tensors, and the weights that the script has changed."""
        if overwritten := [*self._edits.find(self.replica.writes.written), *indices]:
            client.forget(set(overwritten))

    def pull_with(
        self, client: ShardClient, numbers: Iterable[int], skipped: set[int], is_committed: bool = False
    ) -> float:
        """Pulls all but `skipped`, for these optimizers. Gives the squared norm of the last update's gradient."""
        view = self._job.view
        squares = client.pull(view.index, skipped, is_committed)
        for number in numbers:  # The servers may be further on than the view, so staleness is never counted too low.
            self._basis[number] = view.updates[number]
        self._pulled_history = view.history
        self.replica.buffers.remember()
        self._edits.remember()
        return squares

    @contextmanager
    def connected(self, may_reconnect: bool = True) -> Iterator[ShardClient]:
        """A client lasts for one incarnation and one generation of the servers. A step must end on its first."""
        client, job = self.client, self._job
        is_old = client and (client.task, client.shard_map.generation) != (job.name, self._shard_map.generation)
        if is_old and may_reconnect:
            self.disconnect()
        self.client = self.client or ShardClient(
            self.replica, job, self.context.settings, self._shards, self._compression, self._traffic
        )
        try:
            self.client.follow(self._shard_map)
            yield self.client
        except ShardLost:
            self.disconnect()  # Some of its requests are still in flight.
            raise Unavailable from None

    def disconnect(self) -> None:
        """The next use connects again."""
        if self.client:
            self.client.close()
        self.client = None
        self._edits.forget()

    @property
    def _shards(self) -> list[list[placement.TensorPart]]:
        return self._place(len(self._shard_map.holders) or self.context.cluster.num_servers)

    @property
    def _shard_map(self) -> ShardMap:
        assert self._job.view.shard_map is not None
        return self._job.view.shard_map
