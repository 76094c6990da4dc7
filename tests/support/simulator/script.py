"""A script, and the calls of the worker protocol that a Session would make for it."""

import msgspec

from paceline.protocol import messages as m
from paceline.protocol.worker.ports import Ports
from paceline.protocol.worker.protocol import WorkerProtocol
from paceline.protocol.worker.work import SharedTask
from simulator import scenario as s
from simulator.backends import Flipped, Gradient, OnServers, Replicated
from simulator.peers import Peers
from simulator.ports import Predictor, Script, Storage, drive
from simulator.process import Caught, require
from simulator.sharded import Sharded

ROWS = 3
"""In a ready batch."""


class Session:
    def __init__(self, worker, number, program):
        self.worker, self.program, self.spec = worker, program, program.spec
        self.record, self.script, mode = worker.world.record.sessions[number], Script(), program.spec.mode
        if mode.is_sharded:
            self.model = Sharded(
                worker, number, lambda name, *call: drive(getattr(self.protocol.operations, name)(*call))
            )
        else:
            self.model = (OnServers if mode.servers else Replicated)(worker, number)
        self.model.must_edit = program.steps_itself and not mode.is_sharded
        storage = Storage(worker, number, self.spec, self.model, self.script)
        peers = Peers(worker, number, self.spec, self.model, self.script)
        ports = Ports(
            worker,
            self.model,
            self.model,
            self.script,
            storage,
            peers,
            self.model,
            chief_hooks_keep_state=self.spec.stateful,
        )
        self.protocol = WorkerProtocol(m.Open(number, self.spec, keeps_journal=True), ports)
        self.loops, self.membership = self.protocol.loops, self.protocol.membership
        self._gradients = 0
        self._slices = ()
        self._met = []
        """For each small sum of this step, how many workers' numbers were in it."""

    def run(self):
        worker = self.worker
        yield from drive(self.protocol.open())
        name, is_first = worker.name, not any(worker.world.faults.struck)
        if self.program.last_step is not None:
            yield from drive(self.protocol.stop(self.program.last_step))
        for statement in self.program.statements:
            yield from self._execute(statement)
        yield from drive(self.protocol.close())
        if self.membership.loop_exit and is_first and worker.name == name and not worker.world.logs_lost:
            self.record.deciders.append(name)
        finals = self.record.finals.setdefault(worker.log, [])
        finals.append((worker.index, self.protocol.view.chief, self.model.weights))

    def _execute(self, statement):
        match statement:
            case s.Batches() | s.Files():
                yield from self._batches(statement)
            case s.Epochs():
                yield from self._epochs(statement)
            case s.HandFed():
                for _ in range(statement.counts[self.worker.index]):
                    yield from self._hand_fed_step(statement.can_redo)
            case _ if not {"all": True, "chief": self.protocol.view.chief, "odd": self.worker.index % 2}[
                statement.callers
            ]:
                pass
            case s.Save():
                yield from drive(self.protocol.save())
            case s.Evaluate():
                yield from self._predict(statement) if statement.predicts else self._evaluate(statement)

    def _epochs(self, statement):
        epochs = self.protocol.epochs
        loop, _ = yield from drive(epochs.enter())
        if loop.finished:
            epochs.skip(loop)
        for epoch in range(loop.finished, statement.count):
            if not (yield from drive(epochs.begin(epoch))):
                break
            # The decision is in a local variable, which a script that has skipped epochs has lost.
            leaves = statement.leaves_at == epoch and not loop.finished
            for inner in () if leaves and statement.leaves_first else statement.body:
                yield from self._execute(inner)
            if leaves:
                epochs.break_out()
                break
            if not (yield from drive(epochs.finish())):
                break
        epochs.end()

    def _batches(self, call):
        if self.loops.was_cut or self.loops.was_overruled:
            return
        yield from self._between_steps()
        report, body = {}, self._period if self.spec.mode.is_local else self._slice
        if isinstance(call, s.Files):
            data, body = m.DataSpec("files", "", len(call.sizes), call.batch_size, call.epochs, 0, True), self._file
        else:
            length = None if call.ready else call.length
            data = m.DataSpec(str(length), "", length, call.batch_size, call.epochs, call.lookahead)
        self.loops.enter_batches(self.membership.point.call)
        while assignment := (yield from drive(self.loops.next_batch(data, **report))):
            yield from drive(self.loops.begin_batch())
            if (report := (yield from body(call, assignment))) is None:
                self.loops.break_out(has_unsent_steps=False)
                return
            yield from self._between_steps()

    def _slice(self, call, assignment):
        """The loop's body. Gives what the coordinator must hear, or None for `break`."""
        span, part, parts = assignment.span, assignment.part, assignment.parts
        if span.start >= call.length:
            return {"exhausted": (span.epoch, call.length)}
        rows, batch = ROWS if call.ready else 1, range(span.start, span.stop)
        whole = range(span.start * rows, span.stop * rows)
        own = whole[len(whole) * part // parts : len(whole) * (part + assignment.carries) // parts]
        examples = tuple((self.membership.point.call, span.epoch, row) for row in own)
        if not own:
            return {"passed": assignment.number}
        if call.break_at in batch:
            return None
        if call.skip_batch in batch or (call.skip_slice is not None and call.skip_slice * rows in own):
            self.record.skipped.update(examples)
            return {"passed": assignment.number}
        self._slices = (parts, part, assignment.carries) * (not assignment.done)
        is_shared, reason, report = self.spec.mode.slices_batches, None, {}
        if assignment.done == self.spec.optimizers:
            return {"passed": assignment.number}
        for optimizer in range(assignment.done, self.spec.optimizers):
            is_first = optimizer == assignment.done
            if reason not in ("retry", "stale"):
                if call.reduces_stats:
                    for layer in ("first", "second"):
                        met = yield from drive(self.protocol.commits.share_numbers(layer, [1.0]))
                        self._met.append(met.values[0])
                further = m.FurtherUpdate(assignment.number, span, optimizer) if is_shared and not is_first else None
                finite = call.nonfinite not in batch
                reason = yield from self._update(
                    assignment.number * is_first, examples, (optimizer,), finite, None, further, is_shared
                )
            if is_shared and not is_first and reason in ("retry", "stale"):
                report = {"unfinished": assignment.number}
        if call.every_third_step and self.membership.step % 3 == 0:
            yield from self._execute(call.every_third_step)
        if call.stop_at in batch:
            self.record.stop_requested = True
            yield from drive(self.protocol.stop(0))
        return report

    def _period(self, call, assignment):
        """Local steps on each batch of the assignment, as far as the data or a `break`, and then one exchange."""
        rows, examples, used, report = ROWS if call.ready else 1, (), None, {}
        for number, span in enumerate([assignment.span, *assignment.more]):
            if span.start >= call.length or call.break_at in range(span.start, span.stop):
                used, report = number, {"exhausted": (span.epoch, call.length)} if span.start >= call.length else None
                break
            own = range(span.start * rows, span.stop * rows)
            examples += tuple((self.membership.point.call, span.epoch, row) for row in own)
        if examples:
            yield from self._update(assignment.number, examples, (0,), used=used)
        if report is not None and call.every_third_step and self.membership.step % 3 == 0:
            yield from self._execute(call.every_third_step)
        return report

    def _file(self, call, assignment):
        file, start = assignment.span.start, assignment.offset
        stop = min(start + assignment.size * (self.spec.mode.period or 1), call.sizes[file])
        examples = tuple((self.membership.point.call, assignment.span.epoch, (file, row)) for row in range(start, stop))
        if not examples:
            return {"passed": assignment.number}
        used = None if stop == call.sizes[file] else len(examples)
        yield from self._update(assignment.number, examples, (0,), used=used)
        return {}

    def _hand_fed_step(self, can_redo):
        yield from self._between_steps()
        while True:
            loads = self.membership.loads
            if not (yield from drive(self.loops.begin_hand_fed_step(can_redo))):
                return
            if not can_redo and self.membership.loads != loads:
                return
            if (yield from self._update(0, (), tuple(range(self.spec.optimizers)))) != "retry" or not can_redo:
                return

    def _update(self, assignment, examples, optimizers, finite=True, used=None, further=None, is_shared=False):
        protocol, worker = self.protocol, self.worker
        faults, is_compared = worker.world.faults, self.spec.mode.slices_batches
        if is_compared and self.model.weights and faults.strikes_silently("flip", worker):
            self.model.weights = Flipped(self.model.weights)
        yield from self.model.forward()
        self._gradients += 1
        slices = self._slices if assignment and is_shared else ()
        is_wrong = bool(slices) and finite and faults.strikes_silently("wrong", worker)
        examples, again = ((), examples) if optimizers == (1,) else (examples, ())
        may_be_replaced = bool(assignment) and is_shared and not self.spec.mode.is_sharded
        self.model.gradient = Gradient(
            examples, optimizers, self.model.weights, again, may_be_replaced, self._met, is_wrong
        )
        self._met = []
        worker.offer, was_active = (self.record.skipped, examples), protocol.is_active
        loss = 1.0 if finite else float("nan")
        ready = m.Ready(
            self._gradients, self.membership.point, assignment, optimizers, 0, len(examples) or 1.0, loss, len(examples)
        )
        ready.weight = float(ready.weight)
        ready.own_norm, ready.check = 65536.0 if is_wrong else 1.0, m.GradientCheck((0.1, 10.0), slices=slices)
        if is_compared and (step := protocol.view.step) % 3 == 0:
            ready.weight_sample = {step: int(isinstance(self.model.weights, Flipped))}
        ready.saves_next = protocol.saving.take_expectation()
        ready.used, ready.further, ready.awaits_script = used, further, self.program.steps_itself
        try:
            decision = yield from drive(protocol.commits.reduce(ready))
            if isinstance(decision, m.Summed):
                self.model.is_edited = True
                yield from worker.pause("Summed")
                choice = m.StepChoice(decision.round, steps=True)
                decision = yield from drive(protocol.commits.confirm(decision, choice))
        except Caught:
            self.model.close()
            decision = m.Decision("retry")
        if decision.reason == "nonfinite":
            self.record.skipped.update(examples)
        worker.offer = None
        decision = yield from drive(protocol.commits.commit(decision))
        require(decision.reason or was_active, f"a gradient counted from a worker that was {self.membership.state}")
        if decision.reason is None:
            yield from self._after_step()
        return decision.reason

    def _after_step(self):
        """The hooks: one that counts steps on the chief, and Checkpoint."""
        handover, leading = self.protocol.hook_handover, self.protocol.view.leader
        if handover.is_needed:
            yield from drive(handover.before_hooks(leading))
            self.script.hook_steps += leading
            yield from drive(handover.after_hooks(leading))
        if (every := self.program.save_every) and leading and self.spec.directory:
            if self.membership.step % every == 0:
                self.protocol.saving.request()
            else:
                self.protocol.saving.is_expected = every > 2 and (self.membership.step + 1) % every == 0
                yield from drive(self.protocol.saving.expect_snapshot())

    def _between_steps(self):
        if self.spec.directory:
            if self.worker.has_sigterm and (self.protocol.is_active or self.worker.is_overdue):
                yield from drive(self.protocol.work.leave())
            yield from drive(self.protocol.saving.save_if_due())

    def _weights_for(self, statement):
        """Gets them, and gives their version."""
        is_live = yield from drive(self.protocol.look())
        if is_live and not statement.chief_first and not self.spec.mode.is_lockstep:
            self.model.weights = (yield from drive(self.protocol.saving.snapshot(with_optimizers=False)))[0]
        yield from self._infer("digest")
        return str(len(self.model.weights))

    def _infer(self, job="infer"):
        yield from self.model.forward(job) if self.spec.mode.is_sharded else self.model.forward()

    def _evaluate(self, statement):
        version = None

        def prepare():
            nonlocal version
            version = yield from self._weights_for(statement)
            return version

        def work(piece):
            yield from self._infer()
            return msgspec.json.encode((piece, version)), statement.pieces if piece >= statement.pieces else None

        def merge(states):
            yield from self.worker.pause("Merge")
            wanted = [msgspec.json.encode((piece, version)) for piece in range(statement.pieces)]
            require(states == wanted, "an evaluation does not have each piece once")
            return self.worker.name.encode()

        pieces = statement.pieces if statement.known_length else None
        self.loops.note_evaluation()
        task = SharedTask.of(str(statement), merge, prepare, work, pieces, statement.chief_first)
        yield from drive(self.protocol.share_work(task))

    def _predict(self, statement):
        predictor = Predictor(self.worker, statement, lambda: self._weights_for(statement), self._infer)
        prediction, received = self.protocol.predict(str(statement), predictor), []
        while piece := (yield from drive(prediction.next_output())):
            received.append(piece[1])
        wanted = range(len(received) if prediction.cursor is None else statement.pieces)
        require(received == list(wanted), f"a prediction gave the pieces {received}")
        yield from drive(prediction.finish())
