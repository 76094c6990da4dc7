"""A model of a server. A shard is the tuple of the updates applied to it, and an update a tuple of gradients."""

from paceline.protocol import messages as m
from paceline.protocol.exceptions import EvictedError
from simulator.process import Process, require


class Server(Process):
    role = "ps"
    draining = leaves = False
    serving = ""
    """The name under which it has a store."""

    def run(self):
        while True:
            yield from self.enter()
            try:
                yield from self._serve()
            except EvictedError:
                continue
            if self.draining and not self.leaves:
                self.world.faults.restart(self)
            return

    def is_due(self, generation, index):
        return not self.frozen and (
            generation < self.generation or (generation == self.generation and index <= self.applied)
        )

    def refuses(self, generation, task):
        return generation < self.generation or task in self.evicted

    def _serve(self):
        self.serving, self.applied, self.evicted = self.name, self.view.index, set()
        self._reset(self.view.shard_map.generation)
        while True:
            told = self.draining
            self.send(m.FetchLog(self.applied, self.measured, self.filled, told))
            yield from self.pause("Fetch", lambda told=told: self.reply or self.draining != told or self._copied())
            for shard, weights in self._copied():
                record, _, backlog = self.filling.pop(shard)
                self.shards[shard] = weights + tuple(backlog)
                self.filled = [*self.filled[-len(self.shards) :], record]
            if not self.reply:
                continue
            answer = self.take().answer()
            if isinstance(answer, m.Exit):
                return
            require(answer.first <= self.applied + 1, "the log has a gap")
            for record in answer.records[self.applied + 1 - answer.first :]:
                self._apply(record)
                yield from self.pause(type(record).__name__)
            if self.log == self.world.logs_lost and self.applied == self.world.machine.servers.index:
                require(all(len(some) <= 1 for some in self.staged.values()), "staged gradients pile up")

    def _copied(self):
        return [
            (shard, source.snapshots[self.name, shard])
            for shard, (record, name, _) in self.filling.items()
            if (source := self.world.server(name))
            and source.is_due(self.generation, record)
            and (self.name, shard) in source.snapshots
        ]

    def _reset(self, generation):
        self.generation, self.measured, self.filled = generation, None, []
        self.shards, self.filling, self.staged, self.snapshots = {}, {}, {}, {}

    def _apply(self, record):
        self.applied += 1
        match record:
            case m.Commit():
                for shard in self.shards:
                    self.shards[shard] += (self._gradients(record.parts, shard, dict.pop),)
                for shard, (_, _, backlog) in self.filling.items():
                    backlog.append(self._gradients(record.parts, shard, dict.pop))
            case m.MeasureNorm():
                for shard in self.shards:
                    self._gradients(record.parts, shard, dict.get)
                self.measured = (record.round, dict.fromkeys(self.shards, 1.0))
            case m.Drop(gradient=None):
                self.evicted.add(record.worker)
                self.staged = {key: some for key, some in self.staged.items() if key[0] != record.worker}
                self.snapshots = {key: one for key, one in self.snapshots.items() if key[0] != record.worker}
            case m.Drop():
                for shard in (*self.shards, *self.filling):
                    self.staged.get((record.worker, shard), {}).pop(record.gradient, None)
            case m.Snapshot():
                for shard, source in enumerate(record.sources):
                    if source == self.name:
                        self._snapshot(record.reader, shard)
            case m.CopyShard() if record.source == self.name:
                self._snapshot(record.target, record.shard)
            case m.CopyShard() if record.target == self.name:
                self.shards.pop(record.shard, None)
                self.filling[record.shard] = (self.applied, record.source, [])
            case m.Reset():
                self._reset(record.generation)

    def _snapshot(self, reader, shard):
        require(shard in self.shards, f"{self.name} is to copy shard {shard}, which it lacks")
        self.snapshots[reader, shard] = self.shards[shard]

    def _gradients(self, parts, shard, get):
        update = tuple(get(self.staged.get((part.worker, shard), {}), part.gradient, None) for part in parts)
        require(all(update), f"the log names a gradient that {self.name} lacks for shard {shard}")
        return update
