"""A model of a worker's wait loop, its duties and its checkpoints."""

from contextlib import suppress
from dataclasses import dataclass

import msgspec

from paceline.protocol import messages as m
from paceline.protocol.journal import Progress
from simulator.engines import OnServers, Replicas
from simulator.process import Refusal, Retired, Unavailable, require

NO_CHECKPOINT = "The model was lost, and there is no checkpoint."


@dataclass(frozen=True)
class Checkpoint:
    weights: tuple
    progress: bytes


class Seat:
    def __init__(self, worker, session, terms):
        self.worker, self.world, self.session, self.terms = worker, worker.world, session, terms
        self.engine = (OnServers if terms.mode.servers else Replicas)(worker, session)
        self.place, self.step, self.adoptions = m.START, 0, 0
        self.loops, self.held = {}, None
        self._in_step_with, self._has_final, self._writing = None, False, False

    def open(self):
        if not (yield from self.call(m.Open(self.session, self.terms))).replaying:
            yield from self.wait("look")
        self.step = self.worker.view.step

    def call(self, body):
        while True:
            try:
                return (yield from self.worker.call(body))
            except Retired:
                yield from self.rejoin()

    def rejoin(self):
        self.engine.close()
        while True:
            with suppress(Retired):
                yield from self.worker.enter()
                yield from self.worker.call(m.Open(self.session, self.terms))
                return

    def follow(self):
        if self.worker.view.current:
            self._in_step_with = self.worker.view.step

    def wait(self, wants, refresh=True, **details):
        request, adoptions = m.Next(self.place, wants, **details), self.adoptions
        while True:
            asked, request = request, m.Next(self.place, wants, request.reading)
            try:
                answer = yield from self.worker.call(asked)
                if isinstance(answer, m.Deal | m.Ok) or (isinstance(answer, m.End) and answer.live):
                    if refresh or self.adoptions != adoptions:
                        yield from self.engine.refresh()
                    self.follow()
                    return answer
                if isinstance(answer, m.Conclude):
                    answer = yield from self._conclude()
                    self._has_final = True
                if isinstance(answer, m.Closed):
                    self._take_final(answer)
                if isinstance(answer, m.End | m.Closed):
                    return answer
                yield from self._on_duty(answer, request)
            except Retired:
                yield from self.rejoin()
            except Unavailable:
                pass

    def freeze(self):
        frozen = yield from self.call(m.Freeze(self.held[0] if self.held else None))
        if frozen.news is None:
            raise Unavailable
        progress = frozen.news.progress
        if self.held and self.held[0] == progress.step:
            return self.held[1], progress
        return (yield from self.engine.snapshot()), progress

    def gather(self, final=False):
        weights, progress = yield from self.freeze()
        if not self.worker.view.current:
            raise Unavailable
        require(len(weights) == progress.step, f"a checkpoint of step {progress.step} has {len(weights)} updates")
        progress.loops = dict(self.loops)
        if final:
            progress.forget_last_results()
        return Checkpoint(weights, msgspec.msgpack.encode(progress))

    def write(self, checkpoint):
        yield lambda: not self._writing
        yield from self.worker.pause("Publish")
        return self.world.publish(self.worker.name, self.worker.view.history, checkpoint)

    def save_now(self):
        if self.worker.view.current:
            with suppress(Unavailable):
                return (yield from self.write((yield from self.gather())))
        return ""

    def start_saving(self):
        yield lambda: not self._writing
        with suppress(Unavailable):
            checkpoint = yield from self.gather()
            name, history, self._writing = self.worker.name, self.worker.view.history, True

            def finish():
                self._writing = False
                if self.worker.alive:
                    self.world.publish(name, history, checkpoint)

            self.world.after(self.world.rng.choice([5, 100]), finish)

    def _on_duty(self, duty, request):
        if isinstance(duty, m.Reduce):
            yield from self.engine.take_part(duty, None)
            return
        yield from self.worker.pause(type(duty).__name__)
        match duty:
            case m.Restore():
                yield from self.worker.call(m.Restored(duty.ticket, (yield from self._restore(duty.step))))
                self.adoptions += 1
            case m.Hold():
                weights, progress = yield from self.freeze()
                self.held, request.done = (progress.step, weights), duty.ticket
            case m.Share():
                self.follow()
                parcel = (dict(self.loops), self.engine.weights if duty.model else None)
                self.world.mailbox[self.session, duty.ticket], request.done = parcel, duty.ticket
            case m.CatchUp():
                self.held, request.done = None, duty.ticket
                if duty.parcel is not None:
                    loops, weights = self.world.mailbox[self.session, duty.parcel]
                    self.loops |= loops
                    self.engine.weights = self.engine.weights if weights is None else weights
                self.adoptions += 1
            case _:
                require(False, f"{duty} is no answer to Next")

    def _restore(self, step):
        if self.held and self.held[0] == step:
            yield from self.engine.found(self.held[1])
            return None
        if step is not None and step == self._in_step_with and not self.terms.mode.servers:
            return None
        yield lambda: not self._writing
        weights, progress = None, Progress(updates=[0] * self.terms.optimizers)
        if saved := self.world.checkpoints.get(self.terms.directory):
            weights, progress = saved[-1].weights, msgspec.msgpack.decode(saved[-1].progress, type=Progress)
            self.loops |= progress.loops
        elif self._in_step_with or (step and self.adoptions):
            with suppress(Refusal, Retired):
                yield from self.worker.call(m.Fail("JobError", NO_CHECKPOINT))
            raise Refusal("JobError", NO_CHECKPOINT)
        if self.terms.mode.anchored:
            self.held = (progress.step, self.engine.weights if weights is None else weights)
        yield from self.engine.found(weights)
        return progress

    def _conclude(self):
        yield from self.worker.pause("Conclude")
        checkpoint, where = (yield from self.gather(final=True)), ""
        self.engine.weights = checkpoint.weights
        if not self.terms.directory:
            self.world.mailbox[self.session, "final", self.worker.index] = checkpoint
        elif not (where := (yield from self.write(checkpoint))):
            raise Unavailable
        return (yield from self.worker.call(m.Finish(where)))

    def _take_final(self, closed):
        if self._has_final or (self.worker.view.current and not self.terms.mode.servers):
            return
        if closed.where:
            checkpoint = self.world.checkpoints[self.terms.directory][int(closed.where)]
        else:
            checkpoint = self.world.mailbox[self.session, "final", closed.chief]
        self.engine.weights, self._has_final = checkpoint.weights, True
