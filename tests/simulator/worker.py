"""A model of a worker's script and of the Session calls that it makes."""

from collections import Counter
from contextlib import suppress

import msgspec

from paceline.protocol import messages as m
from paceline.protocol.journal import Loop
from simulator import scenario as s
from simulator.engines import Gradient
from simulator.process import Interrupted, Process, Refusal, Retired, Unavailable, require
from simulator.seat import NO_CHECKPOINT, Seat

ROWS = 3
"""In a ready batch."""


class Worker(Process):
    role = "worker"
    session = None
    offer = None
    """The examples behind the gradient in flight, and the set that they go to if it is not finite."""

    def run(self):
        yield from self.enter()
        error = yield from self._script()
        if error:
            with suppress(Refusal, Retired):
                yield from self.call(m.Leave())
        with suppress(Retired):
            yield from self.call(m.Bye(not error))
        if error in ("RestartRequired", "interrupted"):
            self.world.faults.restart(self)
            return
        self.world.record.lost_model |= bool(error)
        self.world.after(20, lambda: self.world.handle(m.Absent(self.index)))

    def call(self, body):
        if isinstance(body, m.Ready | m.Vote) and self.offer:  # Now, as the request may outlive this worker.
            self.world.offers[self.name, self.number + 1] = self.offer
        return (yield from super().call(body))

    def _script(self):
        try:
            for number, program in enumerate(self.world.scenario.sessions):
                self.session = Session(self, number, program)
                yield from self.session.run()
        except Refusal as refusal:
            require(refusal.error == "RestartRequired" or refusal.text == NO_CHECKPOINT, str(refusal))
            return refusal.error
        except Interrupted:
            session, self.session = self.session, None
            if self.at.startswith("Next") and session.terms.directory:  # As after SIGTERM.
                with suppress(Refusal):
                    yield from session.seat.save_now()
            return "interrupted"
        finally:
            self.session = None
        return None


class Session:
    def __init__(self, worker, number, program):
        self.worker, self.program, self.terms = worker, program, program.terms
        self.seat, self.record = Seat(worker, number, program.terms), worker.world.record.sessions[number]
        self._deal, self._gradients, self._loops = None, 0, 0
        self._hand_fed = self._anchored = self._was_cut = self._save_requested = False
        self._point, self._counts = "", Counter()

    def run(self):
        seat = self.seat
        yield from seat.open()
        if self.program.last_step is not None:
            yield from seat.call(m.Stop(self.program.last_step))
        for statement in self.program.statements:
            yield from self._execute(statement)
        seat.place = m.END
        yield from seat.wait("close")
        self.record.finals.append((self.worker.index, self.worker.view.chief, seat.engine.weights))

    def _execute(self, statement):
        match statement:
            case s.Batches() | s.Files():
                yield from self._batches(statement)
            case s.Epochs():
                yield from self._epochs(statement)
            case s.HandFed():
                for _ in range(statement.counts[self.worker.index]):
                    yield from self._hand_fed_step(statement.can_redo)
            case s.Evaluate() | s.Save():
                worker = self.worker
                if {"all": True, "chief": worker.view.chief, "odd": worker.index % 2}[statement.callers]:
                    yield from self._share(statement)

    def _epochs(self, epochs):
        seat, number, self._loops = self.seat, self._loops, self._loops + 1
        looped = yield from seat.call(m.Epochs(number, Loop()))
        loop = seat.loops.get(number, Loop()) if self.worker.view.current else looped.loop
        if loop.finished:
            seat.place, seat.loops[number] = m.Place(loop.calls, True), loop
        for epoch in range(loop.finished, epochs.count):
            if self.worker.view.stop:
                return
            for statement in epochs.body:
                yield from self._execute(statement)
            if self._was_cut:
                return
            seat.loops[number] = Loop(epoch + 1, seat.place.call)
            yield from seat.call(m.Epochs(number, seat.loops[number]))

    def _batches(self, call):
        seat, worker = self.seat, self.worker
        if self._was_cut:
            return
        yield from self._between_steps()
        place = seat.place = m.Place(seat.place.call + 1, False)
        self._hand_fed = self._anchored = False
        details, body = {}, self._period if self.terms.mode.period else self._slice
        if isinstance(call, s.Files):
            reading, body = m.Reading("files", "", len(call.sizes), call.batch_size, call.epochs, 0, True), self._file
        else:
            length = None if call.ready else call.length
            reading = m.Reading(str(length), "", length, call.batch_size, call.epochs, call.lookahead)
        while True:
            answer = (yield from self._next_deal()) or (yield from seat.wait("batch", reading=reading, **details))
            if isinstance(answer, m.End):
                self._was_cut, seat.step = self._was_cut or answer.cut, answer.step
                break
            details = yield from body(call, answer)
            if details is None:
                self._deal, self._was_cut = None, self._was_cut or worker.view.stop
                worker.world.network.send(m.Left(worker.name, place))
                break
            yield from self._between_steps()
        seat.place = m.Place(place.call, True)

    def _next_deal(self):
        deal, self._deal = self._deal, None
        if deal is None or self.worker.view.stop:
            return None
        if self.terms.optimizers > 1 and self.terms.mode.quorum is not None:
            with suppress(Unavailable):
                yield from self.seat.engine.refresh()
        return deal

    def _slice(self, call, deal):
        """The loop's body. Gives what the coordinator must hear, or None for `break`."""
        seat, span = self.seat, deal.span
        seat.step = self.worker.view.step
        yield from self._begin_training()
        if span.start >= call.length:
            return {"exhausted": (span.epoch, call.length)}
        rows, batch = ROWS if call.ready else 1, range(span.start, span.stop)
        whole = range(span.start * rows, span.stop * rows)
        own = whole[len(whole) * deal.part // deal.parts : len(whole) * (deal.part + 1) // deal.parts]
        examples = tuple((seat.place.call, span.epoch, row) for row in own)
        if not own:
            return {"passed": deal.number}
        if call.break_at in batch:
            return None
        if call.skip_batch in batch or (call.skip_slice is not None and call.skip_slice * rows in own):
            self.record.skipped.update(examples)
            return {"passed": deal.number}
        for optimizer in range(self.terms.optimizers):
            if call.pool:
                with suppress(Retired):
                    yield from self.worker.call(m.Pool("norm", [1.0]))
            lease, used = (0, ()) if optimizer else (deal.number, examples)
            yield from self._exchange(lease, used, (optimizer,), finite=call.nonfinite not in batch)
        if call.every_third_step and seat.step % 3 == 0:
            yield from self._execute(call.every_third_step)
        if call.stop_at in batch:
            self.record.stop_requested = True
            yield from seat.call(m.Stop())
        return {}

    def _period(self, call, deal):
        """Local steps on each batch of the deal, as far as the data or a `break`, and then one exchange."""
        seat, rows, examples, used, details = self.seat, ROWS if call.ready else 1, (), None, {}
        seat.step = self.worker.view.step
        yield from self._begin_training()
        for number, span in enumerate([deal.span, *deal.more]):
            if span.start >= call.length or call.break_at in range(span.start, span.stop):
                used, details = number, {"exhausted": (span.epoch, call.length)} if span.start >= call.length else None
                break
            examples += tuple((seat.place.call, span.epoch, row) for row in range(span.start * rows, span.stop * rows))
        if examples:
            yield from self._exchange(deal.number, examples, (0,), used=used)
        if details is not None and call.every_third_step and seat.step % 3 == 0:
            yield from self._execute(call.every_third_step)
        return details

    def _file(self, call, deal):
        seat, file = self.seat, deal.span.start
        seat.step = self.worker.view.step
        yield from self._begin_training()
        stop = min(deal.offset + deal.size * (self.terms.mode.period or 1), call.sizes[file])
        examples = tuple((seat.place.call, deal.span.epoch, (file, row)) for row in range(deal.offset, stop))
        if not examples:
            return {"passed": deal.number}
        yield from self._exchange(deal.number, examples, (0,), used=None if stop == call.sizes[file] else len(examples))
        return {}

    def _hand_fed_step(self, can_redo):
        seat, worker = self.seat, self.worker
        yield from self._between_steps()
        while True:
            adoptions = seat.adoptions
            if not self._hand_fed or worker.view.attention:
                answer = yield from seat.wait("step", refresh=can_redo)
                seat.step = answer.step if isinstance(answer, m.End) else worker.view.step
                if isinstance(answer, m.End):
                    return
            yield from self._begin_training()
            self._hand_fed = True
            if worker.view.stop or (not can_redo and seat.adoptions != adoptions):
                return
            reason = yield from self._exchange(0, (), tuple(range(self.terms.optimizers)))
            if reason != "retry" or not can_redo:
                return

    def _begin_training(self):
        if not self._anchored:
            self._anchored = True
            if self.terms.mode.anchored and self.worker.view.lead:
                yield from self.seat.start_saving()
        self.seat.held = None

    def _exchange(self, lease, examples, optimizers, finite=True, used=None):
        seat, worker = self.seat, self.worker
        self._gradients += 1
        worker.offer = (self.record.skipped, examples)
        loss = 1.0 if finite else float("nan")
        ready = m.Ready(self._gradients, seat.place, lease, optimizers, 0, len(examples) or 1, loss, len(examples))
        ready.used = used
        try:
            decision = yield from seat.engine.exchange(ready, Gradient(examples, optimizers, seat.engine.weights))
        except Retired:
            yield from seat.rejoin()
            decision = m.Decision("retry")
        worker.offer = None
        if decision.reason == "retry":
            self._deal, worker.view.attention = None, True
            return "retry"
        self._deal, seat.step = decision.deal or self._deal, worker.view.step
        seat.follow()
        if (every := self.program.save_every) and worker.view.lead and seat.step % every == 0:
            self._save_requested = True
        return decision.reason

    def _between_steps(self):
        if self.terms.directory and self.worker.view.save:
            yield from self.seat.save_now()
        elif self.terms.directory and self._save_requested:
            self._save_requested = False
            yield from self.seat.start_saving()

    def _share(self, task):
        seat, worker, is_save = self.seat, self.worker, isinstance(task, s.Save)
        lasting = seat.place.after and not self._hand_fed
        point = f"{seat.place.call} {seat.step} {'' if lasting else worker.view.history}"
        if point != self._point:
            self._point, self._counts = point, Counter()
        self._counts[task] += 1
        key = f"{point} {self._counts[task]} {task}"
        pieces = 0 if is_save else task.pieces if task.known_length else None
        request, version, nothing_to_save = m.Work(key, seat.step, lasting), None, False
        while True:
            try:
                answer = yield from worker.call(request)
                if isinstance(answer, m.Result):
                    return
                if isinstance(answer, m.Piece) and answer.number is None:
                    closed = isinstance((yield from seat.wait("look")), m.Closed)
                    nothing_to_save = closed or not worker.view.current
                    if not (is_save or task.chief_first or closed) and self.terms.mode.quorum is not None:
                        seat.engine.weights = (yield from seat.freeze())[0]
                    version = "" if is_save else str(len(seat.engine.weights))
                request = m.Work(key, seat.step, lasting, version, pieces, is_save or task.chief_first)
                if isinstance(answer, m.Merge):
                    yield from worker.pause("Merge")
                    if is_save and not nothing_to_save and not (yield from seat.save_now()):
                        raise Unavailable
                    wanted = [] if is_save else [self._state(n, version) for n in range(task.pieces)]
                    require(answer.states == wanted, "an evaluation does not have each piece once")
                    request.result = worker.name.encode()
                elif answer.number is not None:
                    request.finished = (answer.number, self._state(answer.number, version))
                    request.pieces = task.pieces if answer.number >= task.pieces else pieces
            except (Retired, Unavailable) as error:
                if isinstance(error, Retired):
                    yield from seat.rejoin()
                request = m.Work(key, seat.step, lasting)

    def _state(self, piece, version):
        return msgspec.json.encode((piece, version))
