"""Models of the two engines. Weights are the tuple of the updates applied to them."""

from dataclasses import dataclass, field

from paceline.protocol import ahead
from paceline.protocol import messages as m
from simulator.process import Unavailable, require


@dataclass(frozen=True, eq=False)
class Gradient:
    examples: tuple
    """Call, epoch and position of each; empty for a step without a lease."""
    optimizers: tuple[int, ...]
    base: tuple = field(repr=False)
    """The weights that it was computed on."""


class Replicas:
    def __init__(self, worker, session):
        self.worker, self.session, self.weights = worker, session, ()
        self._last, self._sums = None, 0

    def exchange(self, ready, gradient):
        offers = yield from self._sum_ahead(ready, gradient)
        while True:
            answer = yield from self.worker.call(ready)
            if isinstance(answer, m.Reduce):
                offers, ready.guess = None, 0.0
                answer = yield from self.take_part(answer, gradient)
            elif isinstance(answer, m.Decision) and answer.reason is None:
                self._apply(offers)
            if isinstance(answer, m.Decision):
                return answer

    def _sum_ahead(self, ready, gradient):
        """As in a real group, a rank's operations meet the others' by their order alone."""
        worker, world, last, guess = self.worker, self.worker.world, self._last, self.worker.view.guess
        if not guess or last is None or last.optimizers != ready.optimizers:
            return None
        group, self._sums = last.group, self._sums + 1
        offers = world.collectives.setdefault((self.session, group.first, group.number, "ahead", self._sums), {})
        yield from worker.pause("Reduce")
        offers[group.rank] = (gradient, self.weights)

        def is_over():
            run = world.live_run(worker.name)
            is_held_up = run and (run.working or run.pooling)  # For these, a real worker waits out its lease.
            return len(offers) == group.size or not run or is_held_up or ahead.wanted_group(run) != group.number

        yield is_over
        if len(offers) < group.size or world.faults.breaks_collective(worker):
            ready.guess, self._last = m.FAILED, None
            return None
        ready.guess, ready.group, ready.squares = guess, group.number, 1.0
        return offers

    def _apply(self, offers):
        require(offers, "an update was committed whose collective failed on one rank")
        require(all(weights == self.weights for _, weights in offers.values()), "replicas differ")
        self.weights += (tuple(offers[rank][0] for rank in sorted(offers) if offers[rank][0]),)

    def take_part(self, reduce, gradient):
        worker, world, group = self.worker, self.worker.world, reduce.group
        offers = world.collectives.setdefault((self.session, reduce.round, group.first, group.number), {})
        yield from worker.pause("Reduce")
        require(group.rank not in offers and group.rank < group.size, "two workers have one rank")
        offers[group.rank] = (gradient if reduce.share else None, self.weights)

        def is_over():
            run = world.live_run(worker.name)
            return len(offers) == group.size or not (run and run.round and run.round.number == reduce.round)

        yield is_over
        summed = len(offers) == group.size and not world.faults.breaks_collective(worker)
        self._sums *= self._last is not None and self._last.group == group
        self._last = reduce if summed else None
        answer = yield from worker.call(m.Vote(reduce.round, 1.0 if summed else None))
        if isinstance(answer, m.Decision) and answer.reason is None:
            self._apply(offers if summed else None)
        return answer

    def refresh(self):
        yield

    def found(self, weights):
        self.weights = self.weights if weights is None else weights
        yield

    def snapshot(self):
        yield
        return self.weights

    def close(self):
        self._last = None


class OnServers:
    def __init__(self, worker, session):
        self.worker, self.weights = worker, ()
        self._roster = None
        self._basis = [0, 0]

    def exchange(self, ready, gradient):
        worker = self.worker
        ready.basis, ready.squares = sum(self._basis[number] for number in ready.optimizers), 1.0
        try:
            self._connect()
            answer = m.Again()
            while isinstance(answer, m.Again):
                ready.era, ready.roster = self._roster.era, self._roster.version
                for shard, name in self._targets(self._roster.holders, self._roster.filling):
                    if server := (yield from self._reach("Stage", name, 0)):
                        server.staged.setdefault((worker.name, shard), {})[ready.gradient] = gradient
                answer = yield from worker.call(ready)
                self._follow(worker.view.roster)
            if answer.reason != "retry":
                yield from self._pull(ready.optimizers)
            return answer
        except Unavailable:
            return m.Decision("retry")

    def refresh(self):
        self._connect()
        yield from self._pull(range(len(self.worker.view.updates)))

    def found(self, weights):
        self._connect()
        for shard, name in self._targets(self._roster.holders):
            if server := (yield from self._reach("Install", name, self.worker.view.index)):
                server.shards[shard] = self.weights if weights is None else weights

    def snapshot(self):
        self._connect()
        shards = []
        for shard, name in self._targets([holders[:1] for holders in self._roster.holders]):
            server = yield from self._reach("Read", name, self.worker.view.index)
            if server is None or (self.worker.name, shard) not in server.snapshots:
                self._lose()
            shards.append(server.snapshots.pop((self.worker.name, shard)))
        require(all(shard == shards[0] for shard in shards), "the shards of a snapshot differ")
        return shards[0]

    def close(self):
        self._roster = None

    def _pull(self, optimizers):
        view, shards = self.worker.view, []
        while (shard := len(shards)) < len(self._roster.holders):
            name = self._roster.names[self._roster.holders[shard][0]]
            if server := (yield from self._reach("Pull", name, view.index)):
                require(shard in server.shards, f"{name} is listed for shard {shard}, which it lacks")
                shards.append(server.shards[shard])
        self.weights = min(shards, key=len)
        require(all(shard[: len(self.weights)] == self.weights for shard in shards), "shards differ")
        for number in optimizers:
            self._basis[number] = view.updates[number]

    def _targets(self, *tables):
        names = self._roster.names
        return [(shard, names[index]) for table in tables for shard, some in enumerate(table) for index in some]

    def _reach(self, at, name, index):
        """The server once it answers; None if it has died and its shards have copies."""
        worker, world, era = self.worker, self.worker.world, self._roster.era

        def answers():
            server = world.server(name)
            return server if server and server.is_due(era, index) else None

        def is_there():
            roster = world.machine.servers.roster
            return world.live_run(worker.name) and roster.era == era and name in roster.names

        yield from worker.pause(at, lambda: answers() or not is_there())
        if (server := answers()) and not server.refuses(era, worker.name):
            return server
        if is_there() or not world.live_run(worker.name):
            self._lose()
        self._follow(world.machine.servers.roster)
        return None

    def _connect(self):
        roster = self.worker.view.roster
        if self._roster is None or self._roster.era != roster.era:
            self._roster = roster
        self._follow(roster)

    def _follow(self, roster):
        if roster.era != self._roster.era or not roster.holders or not all(roster.holders):
            self._lose()
        if roster.version > self._roster.version:
            self._roster = roster

    def _lose(self):
        self.close()
        raise Unavailable
