"""The backend of a cut model without tensors. A worker's pieces are the tuple of the updates applied to them."""

from contextlib import suppress

from msgspec import structs

from paceline.protocol import messages as m
from paceline.protocol.exceptions import GroupBroken, Unavailable
from simulator.backends import Replicated
from simulator.process import require


class Sharded(Replicated):
    """Every pass and every copy of the model needs all ranks at once. `operations` drives CollectiveOperations."""

    def __init__(self, worker, session, operations):
        super().__init__(worker, session)
        self._protocol, self.is_final = operations, False
        self._name, self._ranks, self._meetings, self._is_cut_off = (None, "", 0), [], 0, False
        self._keepers, self._copies, self._whole = [], {}, None
        self._has_pieces = self._have_all_finished = self._has_begun = self._is_void = False

    def stage(self, ready):
        finished, self._have_all_finished = self._have_all_finished, False
        if finished and self.worker.view.sums_early and self._last and not self._is_void:
            ready = yield from self._sum_early(ready)
        broken = self._name[2] * self._is_cut_off
        return structs.replace(ready, is_void=self._is_void or bool(broken), broken_group=broken)

    def reduce(self, order):
        self._last, self._is_off = order, False
        try:
            offers = yield from self._meet_all("Reduce", (self.gradient if order.share else None, self.weights))
        except GroupBroken:
            self._offers = None
            return m.Vote(order.round, None)
        self._offers = offers
        return m.Vote(order.round, 1.0)

    def apply(self, decision):
        before, kept = self.weights, self._kept()
        decision = super().apply(decision)
        if decision.reason is None:
            require(all(self._copies.get(position) == before for position in kept), "a copy has missed an update")
            self._copies = dict.fromkeys(kept, self.weights)
        return decision

    def abort(self):
        super().abort()
        self.pull()

    def pull(self):
        self._has_begun = self._is_void = False

    def close(self):
        self._is_cut_off = True
        self.world.collectives[self._name, "aborted"] = {}

    def forward(self, job="train"):
        """The script's own call of the model may come before a pass, and waits through any loss."""
        if job != "train":
            yield from () if self.is_final else self._together(job, purpose="job")
        elif not self.is_final:
            try:
                if self.world.scenario.calls_model:
                    yield from self._together("call", trains=True, purpose="script")
                if not self._is_void:
                    yield from self._together("train", trains=True, purpose="update")
            except Unavailable:
                self._is_void = True

    def initialize(self, weights):
        super().initialize(weights)
        yield from self._together("distribute", purpose="script")

    def snapshot(self, with_optimizers):
        weights = yield from self._together("gather", alone=True, purpose="job")
        return lambda: weights

    def snapshot_for_checkpoint(self, step, is_final):
        weights = yield from self._together(m.SAVE, alone=True, purpose="job")
        return lambda: weights

    def finalize(self):
        yield from self._together("reassemble", alone=True, purpose="job")

    def make_whole(self):
        if self._whole is not None:
            self.weights, self._whole, self.is_final = self._whole, None, True
        return self.is_final

    def run_collective(self, order):
        if order.job == m.CONNECT:
            return (yield from self._connect(order))
        if order.job == m.SAVE:
            return (yield from self._save(order))
        require(order.number == self._name[2], "an operation is ordered in other process groups than the worker's")
        parts = yield from self._meet_all("RunCollective", (order.job, self.weights))
        require(all(job == order.job for job, _ in parts.values()), "collective operations pair up wrongly")
        if order.job == "distribute":
            self.weights, self._has_pieces = parts[min(order.callers)][1], True
            self._copies = dict.fromkeys(self._kept(), self.weights)
            yield from self._protocol("announce_pieces")
        else:
            require(self._has_pieces and all(w == self.weights for _, w in parts.values()), "pieces are of other steps")
        self._whole = self.weights if order.job == "reassemble" else self._whole
        self._have_all_finished = order.job == "train" and len(order.callers) == len(self._ranks)
        return self.weights

    def _connect(self, order):
        arrangement, index = order.arrangement, self.worker.index
        size = len(arrangement.sources)
        if arrangement.was_broken or index in arrangement.receivers:
            self._is_void |= self._has_begun
            self._have_all_finished = False
        self.close()
        senders = {sender for receiver in arrangement.receivers for sender in arrangement.sources[receiver % size]}
        self._name, self._meetings, self._is_cut_off = (self.session, order.first, order.number), 0, False
        self._ranks = sorted({*arrangement.ranks, *senders})
        if index in arrangement.receivers:
            self._has_pieces, self._copies = False, {}
        held = yield from self._meet_all("Connect", self._held(size))
        if index in arrangement.receivers:
            self.weights, self._has_pieces = self._one(held, arrangement.sources[index % size], index % size), True
            self.world.record.restored += 1
        self._ranks, self._keepers = arrangement.ranks, arrangement.keepers
        if index in self._ranks and self._has_pieces:
            owners = yield from self._meet_all("Copies", self.weights)
            self._copies |= {position: owners[self._ranks[position]] for position in self._kept()}

    def _save(self, order):
        """Each source writes by itself, and the caller waits for them."""
        worker, arrangement = self.worker, order.arrangement
        written = self.world.collectives.setdefault((self.session, "save", order.callers[min(order.callers)]), {})
        yield from worker.pause("Save")
        written[worker.index] = self._held(len(arrangement.sources))
        if not order.is_own:
            return None

        def is_complete():
            return all(source in written for some in arrangement.sources for source in some)

        def is_in_vain():
            run = self.world.live_run(worker.name)
            return not run or run.topology.losses != arrangement.losses

        yield lambda: is_complete() or is_in_vain()
        if not is_complete():
            raise Unavailable
        pieces = {self._one(written, some, position) for position, some in enumerate(arrangement.sources)}
        require(len(pieces) == 1, "a checkpoint's pieces are of different steps")
        return pieces.pop()

    def _held(self, size):
        return self._copies | {self.worker.index % size: self.weights} if self._has_pieces else {}

    def _one(self, held, sources, position):
        require(sources and all(position in held[source] for source in sources), "a source lacks its pieces")
        require(len({held[source][position] for source in sources}) == 1, "the sources of a piece differ")
        return held[sources[0]][position]

    def _kept(self):
        return [position for position, keepers in enumerate(self._keepers) if self.worker.index in keepers]

    def _meet(self, at, own):
        with suppress(GroupBroken):
            met = yield from self._meet_all(at, own, is_early=True)
            return [met[rank] for rank in sorted(met)]
        return None

    def _meet_all(self, at, own, is_early=False):
        """All ranks' contributions. It may fail on one rank, or be given up there, and end well on others."""
        worker, world, name, ranks = self.worker, self.world, self._name, self._ranks
        if self._is_cut_off:
            raise GroupBroken("It has failed before.")
        self._meetings += 1
        met = world.collectives.setdefault((name, self._meetings), {})
        yield from worker.pause(at)
        met[worker.index] = own

        def is_wanted():
            run = world.live_run(worker.name)
            is_awaited_elsewhere = (
                is_early and run and any(name in run.workers.admitted for name in run.workers.waiting)
            )
            is_connected = run and run.topology.number == name[2] and not is_awaited_elsewhere
            return is_connected and (len(met) == len(ranks) or not self._peer_has_aborted())

        yield from worker.pause(f"in {at}", lambda: len(met) == len(ranks) or not is_wanted())
        worker.at = f"after {at}"
        is_late = not is_wanted() and world.rng.random() < 0.5
        if len(ranks) > 1 and (len(met) < len(ranks) or is_late or world.faults.breaks_collective(worker)):
            self.close()
            raise GroupBroken("A peer was lost.")
        return met

    def _peer_has_aborted(self):
        return (self._name, "aborted") in self.world.collectives

    def _together(self, job, trains=False, alone=False, *, purpose):
        about = f"{self.worker.name} {self.worker.number}".encode() * (job == m.SAVE)
        request = m.CollectiveRequest(job, about, trains, alone, purpose)
        result = yield from self._protocol("run", request, self.run_collective)
        self._has_begun |= trains
        return result
