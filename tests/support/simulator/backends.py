"""Backends and model states without tensors. Weights are the tuple of the updates applied to them.

A method that takes time is a generator, which the simulator's driver runs.
"""

from dataclasses import dataclass, field
from functools import reduce
from itertools import cycle

from msgspec import structs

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
    may_be_replaced: bool = False
    met: list = field(default_factory=list)
    is_wrong: bool = False


class Flipped(tuple):
    """Weights with a flipped bit, which further updates keep. Only their hashes tell them from the right ones."""

    def __add__(self, updates):
        return Flipped((*self, *updates))


def _unmixed(offers):
    """If workers have offered an early sum in place of their own gradients, the result is that sum, or nonsense."""
    sums = {terms for terms, _ in offers.values() if isinstance(terms, tuple)}
    if not sums:
        return offers
    require(all(terms in sums for terms, _ in offers.values()) and len(sums) == 1, "a sum is mixed with a gradient")
    weights = [weights for _, weights in offers.values()]
    return dict(enumerate(zip(sums.pop(), cycle(weights))))


class Replicated:
    """Is both the backend and the model state. As in a real group, a rank's operations meet the others' by order."""

    is_on = True

    def __init__(self, worker, session):
        self.worker, self.world, self.session = worker, worker.world, session
        self.weights, self.gradient = (), None
        self._last = self._broken = self._offers = self._staged = None
        self._operations, self._ordered = 0, set()
        self._is_off = False
        """The group's messages have not matched in this step."""
        self._holds_sum = self._is_used_up = False
        """A sum has replaced the worker's own gradient; and nothing can be made of what is left."""
        self.must_edit = self.is_edited = False
        """The script changes each sum before the step; and it has changed this one."""

    def forward(self):
        """Any pass through the model."""
        yield

    def stage(self, ready):
        is_new, self._staged = self._staged != ready.gradient, ready.gradient
        if is_new:
            self._offers, self._holds_sum, self._is_used_up = None, False, False
            if self.worker.view.sums_early and self._last and ready.optimizers in self._ordered:
                ready = yield from self._sum_early(ready)
        if self._is_used_up or (self._holds_sum and not is_new):
            raise Unavailable
        return structs.replace(
            ready, holds_sum=self._holds_sum, broken_group=self._broken.number if self._broken else 0
        )

    def combine(self, own):
        if self._last is None or self._is_off:
            return m.Mismatch()
        if (messages := (yield from self._meet(type(own).__name__, own))) is None:
            return None
        total = reduce(m.merged, messages)
        self._is_off = isinstance(total, m.Mismatch)
        return total

    def _sum_early(self, ready):
        group = self._last.group
        if not isinstance((yield from self.combine(m.Arrival(ready.optimizers, ready.weight, 0))), m.Arrival):
            return ready
        offers = yield from self._meet("Reduce", (self.gradient, self.weights))
        if offers is None:
            self._is_used_up = self.gradient.may_be_replaced
            return ready
        self._offers, self._holds_sum = dict(enumerate(offers)), self.gradient.may_be_replaced and group.size > 1
        return structs.replace(ready, summed_in=group.number, squares=1.0)

    def _meet(self, at, own):
        """All ranks' contributions, or None. It may fail on one rank, or be given up there, and end well on others."""
        worker, world, group = self.worker, self.world, self._last.group
        self._operations += 1
        met = world.collectives.setdefault((self.session, group.first, group.number, "early", self._operations), {})
        yield from worker.pause(at)
        met[group.rank] = own

        def is_wanted():
            run = world.live_run(worker.name)
            return run and speculation.wanted_group(run) == group.number

        yield from worker.pause(f"in {at}", lambda: len(met) == group.size or not is_wanted())
        worker.at = f"after {at}"
        may_be_cut_off = not is_wanted() or any(task.frozen and task.at == f"in {at}" for task in world.tasks)
        is_late = may_be_cut_off and world.rng.random() < 0.5
        if group.size > 1 and (len(met) < group.size or is_late or world.faults.breaks_collective(worker)):
            self.close()
            return None
        return [met[rank] for rank in sorted(met)]

    def sit_out(self):
        self.gradient, self._holds_sum = None, False

    def reduce(self, order):
        worker, world, group = self.worker, self.world, order.group
        offers = world.collectives.setdefault((self.session, order.round, group.first, group.number), {})
        yield from worker.pause("Reduce")
        require(group.rank not in offers and group.rank < group.size, "two workers have one rank")
        if group == self._broken:
            return m.Vote(order.round, None)
        terms = tuple(gradient for gradient, _ in self._offers.values()) if self._holds_sum else self.gradient
        offers[group.rank] = (terms if order.share else None, self.weights)

        def is_over():
            run = world.live_run(worker.name)
            return len(offers) == group.size or not (
                run and run.commit.round and run.commit.round.number == order.round
            )

        yield is_over
        summed = len(offers) == group.size and not world.faults.breaks_collective(worker)
        if self._last is None or self._last.group != group:
            self._operations, self._ordered = 0, set()
        self._ordered.add(order.optimizers)
        self._is_used_up = bool(self.gradient and self.gradient.may_be_replaced and group.size > 1)
        self._last, self._offers, self._broken, self._is_off = order, _unmixed(offers) if summed else None, None, False
        if not summed:
            self.close()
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
        self._offers, self.is_edited, self._is_off = None, False, False

    def close(self):
        self._last, self._broken = None, self._last.group if self._last else self._broken

    def initialize(self, weights):
        self.weights = self.weights if weights is None else weights

    def pull(self):
        pass

    def distrust(self):
        require(self.world.faults.has_struck("flip"), "weights were called void, though no bit has flipped")

    def hash_weights(self, order):
        yield from self.worker.pause("HashWeights")
        return m.WeightHashes(order.comparison, {"": {"weights": [hash((self.weights, type(self.weights))), 0]}})

    def make_whole(self):
        return True

    def expect_snapshot(self):
        pass

    def snapshot(self, with_optimizers):
        weights = self.weights
        return lambda: weights

    def snapshot_for_checkpoint(self, step, is_final):
        return self.snapshot(with_optimizers=True)

    def with_edits(self, state):
        return state

    def finalize(self):
        yield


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
