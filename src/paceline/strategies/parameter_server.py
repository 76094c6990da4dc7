"""Servers hold the weights and run the optimizer. A step is staged on them, numbered, then pulled."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from paceline.coordinator.link import RetiredError
from paceline.errors import PacelineWarning
from paceline.protocol import messages as m
from paceline.server.client import Client, ShardLost
from paceline.server.snapshots import read_snapshot
from paceline.strategies.base import Context, Engine, Exchanging, Unavailable
from paceline.tensors import optimizers, placement, rules
from paceline.tensors.replica import SharedState


@dataclass(frozen=True)
class SyncReplicas(Exchanging):
    """Synchronous training on parameter servers.

    By default every worker takes a slice of each batch, and the update equals that of one process.
    With `replicas_to_aggregate` below the number of workers, the rest are backups: an update is made
    from the first so many gradients, and the examples of late ones are dealt again.

    `sparse_average="row"` divides a sparse row by the weight of the gradients that have it, as
    TensorFlow does, and not by that of the whole batch.
    """

    name = "sync"
    replicas_to_aggregate: int | None = None
    sparse_average: Literal["batch", "row"] = "batch"

    def mode(self, workers: int, servers: int = 0) -> m.Mode:
        if self.replicas_to_aggregate is None or self.replicas_to_aggregate >= workers:
            return m.Mode(servers=True)
        return m.Mode(servers=True, quorum=self.replicas_to_aggregate, max_staleness=0)

    def engine(self, context: Context) -> Engine:
        return OnServers(context, self.compression, by_row=self.sparse_average == "row")


@dataclass(frozen=True)
class Async(Exchanging):
    """Each worker's gradient is applied as it arrives.

    One that is more than `max_staleness` updates old is dropped, and its examples are dealt again.
    """

    name = "async"
    max_staleness: int | None = None

    def mode(self, workers: int, servers: int = 0) -> m.Mode:
        return m.Mode(servers=True, quorum=1, max_staleness=self.max_staleness)

    def engine(self, context: Context) -> Engine:
        return OnServers(context, self.compression)


class OnServers(Engine):
    def __init__(
        self, context: Context, compression: str | None, by_row: bool = False, pulls_after: bool = True
    ) -> None:
        super().__init__(context)
        self._compression, self._pulls_after = compression, pulls_after
        replica = self.replica
        for optimizer in replica.optimizers:
            optimizers.check_runs_on_servers(optimizer)
        elementwise = [n for n, optimizer in enumerate(replica.optimizers) if optimizers.is_elementwise(optimizer)]
        # A parameter that has no optimizer yet may be given to any.
        all_cut = len(elementwise) == len(replica.optimizers)
        cuttable = range(len(replica.inventory.parameters)) if all_cut else set(replica.scope(elementwise))
        self._shards = placement.place(replica.inventory.entries, context.cluster.num_servers, cuttable)
        self._by_row = by_row
        self._client: Client | None = None
        self._basis = [0] * len(replica.optimizers)
        self._edits = _Edits(context)
        self._is_spoiled = False

    def look_up(self, wanted: list[tuple[int, Tensor]], training: bool) -> list[Tensor]:
        with self._connected() as client:
            return client.look_up(wanted, training, self.link.view.index)

    def spoil(self) -> None:
        """The gradient in the making is of rows that could not be had."""
        self._is_spoiled = True

    def exchange(self, ready: m.Ready) -> m.Decision:
        if self._is_spoiled:
            self._is_spoiled = False
            return m.Decision("retry")
        gradients = self.replica.gradients(ready.optimizers) if ready.weight else {}
        ready.squares = rules.squared_norm(gradients.values())
        ready.basis = sum(self._basis[number] for number in ready.optimizers)
        buffers = self.replica.buffers.changed()
        tensors = gradients | buffers if ready.weight and math.isfinite(ready.squares) else {}
        others = set(self.replica.scope([n for n in range(len(self._basis)) if n not in ready.optimizers]))
        if not self._pulls_after:
            others = set(range(len(self.replica.inventory.parameters)))
        try:
            with self._connected() as client:
                if overwritten := self._edits.find() + list(buffers):
                    client.forget(set(overwritten))
                answer: m.Answer = m.Again()
                while isinstance(answer, m.Again):
                    ready.era, ready.roster = client.roster.era, client.stage(ready.gradient, tensors)
                    ready.sent, ready.unpacked = self.traffic
                    answer = self.link.call(ready)
                    client.follow(self._roster)
                assert isinstance(answer, m.Decision)
                if client.compressor:
                    client.compressor.settle(answer.reason is None)
                if answer.reason != "retry":
                    # Another optimizer's parameters may be in a graph that is still needed.
                    squares = self._pull(client, ready.optimizers, others)
                    answer.norm = math.sqrt(squares) if answer.norm is None and not answer.reason else answer.norm
                return answer
        except Unavailable:
            return m.Decision("retry")

    def refresh(self) -> None:
        with self._connected() as client:
            if overwritten := self._edits.find() + list(self.replica.buffers.changed()):
                client.forget(set(overwritten))
            self._pull(client, tuple(range(len(self._basis))), set())

    def found(self, state: SharedState | None) -> None:
        with self._connected() as client:
            client.install(state or self.replica.export(True, copy=False), self._by_row, self.link.view.index)

    def snapshot(self, with_optimizers: bool) -> SharedState:
        return self.snapshot_later(with_optimizers)()

    def expect_snapshot(self) -> None:
        with suppress(RetiredError):  # The next request will hear so too.
            self.link.call(m.FreezeSoon())

    def snapshot_later(self, with_optimizers: bool) -> Callable[[], SharedState]:
        with self._connected() as client:
            sources, rows = client.sources("snapshot"), client.sources("rows") if with_optimizers else None
            reader, index = client.task, self.link.view.index

        def read() -> SharedState:
            if (state := read_snapshot(sources, rows, reader, index, self.at_home)) is None:
                raise Unavailable
            return state

        return read

    def overwrite(self, state: SharedState) -> None:
        super().overwrite(state)
        self._edits.forget()

    def homes(self) -> dict[str, list[str]]:
        holders = self._roster.holders or [[shard] for shard in range(len(self._shards))]
        homes: dict[str, list[str]] = {}
        pieces = [(piece, shard) for shard, pieces in enumerate(self._shards) for piece in pieces]
        for piece, shard in sorted(pieces, key=lambda item: (item[0].index, item[0].rows or ())):
            rows = f" (rows {piece.rows[0]}:{piece.rows[1]})" if piece.rows else ""
            if piece.entry.kind == "parameter":
                homes.setdefault(piece.entry.name, []).extend(f"ps {server}{rows}" for server in holders[shard])
        for table in self.replica.inventory.tables:
            homes[table.name] = [f"ps {server} (rows by hash)" for servers in holders for server in servers]
        return homes

    def close(self) -> None:
        if self._client:
            self._client.close()
        self._client = None
        self._edits.forget()

    @property
    def _roster(self) -> m.Roster:
        assert self.link.view.roster is not None
        return self.link.view.roster

    def _pull(self, client: Client, optimizers: tuple[int, ...], skipped: set[int]) -> float:
        """The servers may be further on than the view, so staleness is never counted too low."""
        view = self.link.view
        squares = client.pull(view.index, skipped.__contains__ if skipped else None)
        for number in optimizers:
            self._basis[number] = view.updates[number]
        self.replica.buffers.remember()
        self._edits.remember()
        return squares

    @contextmanager
    def _connected(self) -> Iterator[Client]:
        if self._client and (self._client.task, self._client.roster.era) != (
            self.link.name,
            self._roster.era,
        ):
            self.close()
        self._client = self._client or Client(
            self.replica, self.link, self.context.settings, self._shards, self._compression, self._traffic
        )
        try:
            self._client.follow(self._roster)
            yield self._client
        except ShardLost:
            self.close()  # Some of its requests are still in flight.
            raise Unavailable from None


class _Edits:
    """Notices a script that changes weights between steps, which the next pull would undo in silence.

    An edit through `.data` leaves the version alone, so contents are compared too, on ever fewer steps.
    """

    def __init__(self, context: Context) -> None:
        self._inventory = context.replica.inventory
        self._versions: list[int] = []
        self._squares: list[float] = []
        self._pulls = 0
        self._warned = False

    def forget(self) -> None:
        self._versions, self._squares = [], []

    def remember(self) -> None:
        self._pulls += 1
        self._versions = [parameter._version for parameter in self._inventory.parameters]
        is_due = self._pulls < 8 or self._pulls.bit_count() == 1 or self._pulls % 1009 == 0
        self._squares = self._measure() if is_due else []

    def find(self) -> list[int]:
        now = [parameter._version for parameter in self._inventory.parameters]
        if now == self._versions and not self._squares:
            return []
        before = self._squares or self._versions
        pairs = zip(self._measure() if self._squares else now, before, strict=False)
        edited = [index for index, (a, b) in enumerate(pairs) if a != b and not math.isnan(b)]
        if edited and not self._warned:
            self._warned = True
            warnings.warn(
                f"The script changed {self._inventory.entries[edited[0]].name} between steps, but the servers hold "
                "the weights and overwrite the change. Use AllReduce, or apply the constraint in `forward`, "
                "or set the weights before the Session opens.",
                PacelineWarning,
                stacklevel=2,
            )
        return edited

    def _measure(self) -> list[float]:
        return [rules.squared_norm([parameter.detach()]) for parameter in self._inventory.parameters]
