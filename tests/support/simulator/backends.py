"""Backends and model states without tensors. Weights are the tuple of the updates applied to them.

A method that takes time is a generator, which the simulator's driver runs.
"""

from dataclasses import dataclass, field

from msgspec import structs

from paceline.errors import RestartRequired
from paceline.protocol import messages as m
from paceline.protocol.coordinator import speculation
from paceline.protocol.exceptions import Unavailable
from simulator.process import require


@dataclass(frozen=True, eq=False)
class Gradient:
    examples: tuple
    """Call, epoch and position of each; empty for a step without a lease."""
    optimizers: tuple[int, ...]
    base: tuple = field(repr=False)
    """The weights that it was computed on."""
    again: tuple = ()
    """In place of `examples`, for a second update on them."""


class Replicated:
    """Is both the backend and the model state."""

    def __init__(self, worker, session):
        self.worker, self.world, self.session = worker, worker.world, session
        self.weights, self.gradient = (), None
        self._last, self._sums = None, 0
        self._offers = self._staged = None
        self.must_edit = self.is_edited = False
        """The script changes each sum before the step; and it has changed this one."""

    def forward(self):
        """Any pass through the model."""
        yield

    def stage(self, ready):
        """As in a real group, a rank's operations meet the others' by their order alone."""
        worker, last, weight = self.worker, self._last, self.worker.view.assumed_weight
        is_new, self._staged = self._staged != ready.gradient, ready.gradient
        if not (is_new and weight and last and last.optimizers == ready.optimizers):
            return ready
        group, self._sums = last.group, self._sums + 1
        offers = self.world.collectives.setdefault((self.session, group.first, group.number, "early", self._sums), {})
        yield from worker.pause("Reduce")
        offers[group.rank] = (self.gradient, self.weights)

        def is_over():
            run = self.world.live_run(worker.name)
            is_held_up = run and (run.work.working or run.workers.reducing_stats)  # A real one waits out its lease.
            return len(offers) == group.size or not run or is_held_up or speculation.wanted_group(run) != group.number

        yield is_over
        if len(offers) < group.size or self.world.faults.breaks_collective(worker):
            self._last = None
            return structs.replace(ready, assumed_weight=m.FAILED)
        self._offers = offers
        return structs.replace(ready, assumed_weight=weight, group=group.number, squares=1.0)

    def sit_out(self):
        self.gradient = None

    def reduce(self, order):
        worker, world, group = self.worker, self.world, order.group
        offers = world.collectives.setdefault((self.session, order.round, group.first, group.number), {})
        yield from worker.pause("Reduce")
        require(group.rank not in offers and group.rank < group.size, "two workers have one rank")
        offers[group.rank] = (self.gradient if order.share else None, self.weights)

        def is_over():
            run = world.live_run(worker.name)
            return len(offers) == group.size or not (
                run and run.commit.round and run.commit.round.number == order.round
            )

        yield is_over
        summed = len(offers) == group.size and not world.faults.breaks_collective(worker)
        self._sums *= self._last is not None and self._last.group == group
        self._last, self._offers = (order, offers) if summed else (None, None)
        return m.Vote(order.round, 1.0 if summed else None)

    def pass_on(self, round_):
        yield from self.worker.pause("PassOn")
        self.world.collectives[self.session, self.worker.log, "edited", round_] = {}

    def apply(self, decision):
        if decision.reason is None:
            offers = self._offers
            self.is_edited |= (self.session, self.worker.log, "edited", decision.edited) in self.world.collectives
            require(offers, "an update was committed whose collective failed on one rank")
            require(self.is_edited or not self.must_edit, "a worker applied a sum that its script had not edited")
            require(all(weights == self.weights for _, weights in offers.values()), "replicas differ")
            self.weights += (tuple(offers[rank][0] for rank in sorted(offers) if offers[rank][0]),)
        self.abort()
        return decision

    def abort(self):
        self._offers, self.is_edited = None, False

    def close(self):
        self._last = None

    def initialize(self, weights):
        self.weights = self.weights if weights is None else weights

    def pull(self):
        pass

    def expect_snapshot(self):
        pass

    def snapshot(self, with_optimizers):
        weights = self.weights
        return lambda: weights

    def with_edits(self, state):
        return state

    def finalize(self):
        yield


class Sharded(Replicated):
    """As under Hybrid: every pass and every copy of the model needs all workers at once."""

    def __init__(self, worker, session, request_collective):
        super().__init__(worker, session)
        self._request, self._operations, self.is_final = request_collective, 0, False

    def forward(self, job="train"):
        if not self.is_final:
            yield from self._together(job, trains=job == "train")

    def initialize(self, weights):
        super().initialize(weights)
        yield from self._together("distribute")

    def snapshot(self, with_optimizers):
        yield from self._together("gather", alone=True)
        return super().snapshot(with_optimizers)

    def finalize(self):
        yield from self._together("reassemble", alone=True)

    def run_collective(self, order):
        worker, self._operations = self.worker, self._operations + 1
        parts = self.world.collectives.setdefault((self.session, order.group, self._operations), {})
        yield from worker.pause("RunCollective")
        parts[worker.index] = (order.job, self.weights)
        size = self.world.scenario.workers
        yield lambda: len(parts) == size or not self.world.live_run(worker.name)
        if len(parts) < size:
            raise RestartRequired("Another worker was lost.")
        require(all(job == order.job for job, _ in parts.values()), "collective operations pair up wrongly")
        if order.job == "distribute":
            self.weights = parts[min(order.callers)][1]
        require(
            order.job == "distribute" or all(w == self.weights for _, w in parts.values()), "pieces are of other steps"
        )
        self.is_final = order.job == "reassemble"

    def _together(self, job, trains=False, alone=False):
        yield from self.run_collective((yield from self._request(job, b"", trains, alone)))


class OnServers(Replicated):
    def __init__(self, worker, session):
        super().__init__(worker, session)
        self._map, self._basis, self._optimizers = None, [0, 0], ()

    def stage(self, ready):
        worker, self._optimizers = self.worker, ready.optimizers
        self._connect(may_reconnect=self._staged != ready.gradient)
        self._staged, staged_under = ready.gradient, self._map
        for shard, name in self._targets(self._map.holders, self._map.filling):
            if server := (yield from self._reach("Stage", name, 0)):
                server.staged.setdefault((worker.name, shard), {})[ready.gradient] = self.gradient
        basis = sum(self._basis[number] for number in ready.optimizers)
        return structs.replace(
            ready, basis=basis, squares=1.0, generation=staged_under.generation, shard_map=staged_under.version
        )

    def apply(self, decision):
        self._connect(may_reconnect=False)
        yield from self._pull(self._optimizers)
        return decision

    def close(self):
        self._map = None

    def initialize(self, weights):
        self._connect()
        for shard, name in self._targets(self._map.holders):
            if server := (yield from self._reach("Install", name, self.worker.view.index)):
                server.shards[shard] = self.weights if weights is None else weights

    def pull(self):
        self._connect()
        yield from self._pull(range(len(self.worker.view.updates)))

    def snapshot(self, with_optimizers):
        self._connect()
        shards = []
        for shard, name in self._targets([holders[:1] for holders in self._map.holders]):
            server = yield from self._reach("Read", name, self.worker.view.index)
            if server is None or (self.worker.name, shard) not in server.snapshots:
                self._lose()
            shards.append(server.snapshots.pop((self.worker.name, shard)))
        require(all(shard == shards[0] for shard in shards), "the shards of a snapshot differ")
        return lambda: shards[0]

    def _pull(self, optimizers):
        view, shards = self.worker.view, []
        while (shard := len(shards)) < len(self._map.holders):
            name = self._map.names[self._map.holders[shard][0]]
            if server := (yield from self._reach("Pull", name, view.index)):
                require(shard in server.shards, f"{name} is listed for shard {shard}, which it lacks")
                shards.append(server.shards[shard])
        self.weights = min(shards, key=len)
        require(all(shard[: len(self.weights)] == self.weights for shard in shards), "shards differ")
        for number in optimizers:
            self._basis[number] = view.updates[number]

    def _targets(self, *tables):
        names = self._map.names
        return [(shard, names[index]) for table in tables for shard, some in enumerate(table) for index in some]

    def _reach(self, at, name, index):
        """The server once it answers; None if it has died and its shards have copies."""
        worker, world, generation = self.worker, self.world, self._map.generation

        def answers():
            server = world.server(name)
            return server if server and server.is_due(generation, index) else None

        def is_there():
            now = world.live_run(worker.name) and world.machine.servers.shard_map
            return now and now.generation == generation and name in now.names

        yield from worker.pause(at, lambda: answers() or not is_there())
        if (server := answers()) and not server.refuses(generation, worker.name):
            return server
        if is_there() or not world.live_run(worker.name):
            self._lose()
        self._follow(world.machine.servers.shard_map)
        return None

    def _connect(self, may_reconnect=True):
        now = self.worker.view.shard_map
        if self._map is None or (may_reconnect and self._map.generation != now.generation):
            self._map = now
        self._follow(now)

    def _follow(self, now):
        if now.generation != self._map.generation or not now.holders or not all(now.holders):
            self._lose()
        if now.version > self._map.version:
            self._map = now

    def _lose(self):
        self.close()
        raise Unavailable
