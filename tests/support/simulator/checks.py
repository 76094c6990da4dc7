"""The promises, checked against the scripts and the final weights and not against the machine's own books."""

from collections import Counter
from dataclasses import dataclass, field

from simulator import scenario as s
from simulator.peers import TORN
from simulator.process import require
from simulator.script import ROWS


@dataclass
class SessionRecord:
    finals: dict = field(default_factory=dict)
    """The index, `is_chief` and weights of each worker that has closed the session, by its coordinator's log."""
    skipped: set = field(default_factory=set)
    stop_requested: bool = False
    deciders: list = field(default_factory=list)
    """The workers that broke out of an `epochs` loop, and met no fault in all the session."""


@dataclass
class Record:
    sessions: list[SessionRecord]
    went_back: bool = False
    lost_model: bool = False
    """A worker failed for want of a checkpoint."""
    planned_steps: int = 0
    """Those that some worker has decided by itself, counted for each."""
    restored: int = 0
    """How often a worker of a cut model has got its pieces from its peers."""
    is_covered: bool = False
    """Just one fault has struck, at a time when every piece was on two workers."""


def check_tables(machine):
    """Nothing holds more than a few entries for each task."""
    servers, run = machine.servers, machine.run
    if servers:
        oldest = min((server.acknowledged for server in servers.slots if server), default=servers.index)
        require(len(servers.log) == servers.index - oldest, "the log keeps acknowledged records")
    if run:
        members = run.workers.members.keys()
        for table in (
            run.workers.admitted,
            run.workers.behind,
            run.workers.running,
            run.workers.waiting,
            run.workers.ready,
            run.work.working,
            run.data.reserved,
        ):
            require(table.keys() <= members, "a table keeps a worker that has gone")
        require(all(run.data.reserved.values()), "an empty reservation is kept")
        require(run.work.queues.kinds.keys() == run.work.working.keys(), "the queues for shared work are out of date")
        require(run.workers.wait_queues.kinds.keys() == run.workers.waiting.keys(), "the wait queues are out of date")
        for worker in run.workers.waiting:
            standings = {
                (w in run.workers.admitted, run.workers.behind.get(w))
                for w in (worker, run.workers.wait_queues.head_of(worker))
            }
            require(len(standings) == 1, "a waiting worker is in the wrong queue")
        require(len(run.data.leases) <= 5 and len(run.work.jobs) <= 5, "leases or shared tasks pile up")
        require(not run.progress.calls or len(run.ledger.owed) <= 40, "returned spans pile up")


def check_kept_state(world, name):
    """A worker that joins again, and whose state is not called void, has taken no step that the others redid."""
    run = world.live_run(name)
    if run and not (run.spec.mode.servers or world.logs_lost):
        tasks = world.named.get(name), world.named.get(run.donor)
        weights = [task.session.model.weights for task in tasks if task and task.session]
        weights = [each for each in weights if each is not TORN]
        require(all(step.count(step[0]) == len(step) for step in zip(*weights, strict=False)), "a redone step is kept")


def check_copies(servers):
    """Servers that have read the log equally far hold the same, on every shard."""
    seen = {}
    for server in servers:
        for weights in server.shards.values():
            require(seen.setdefault((server.generation, server.applied), weights) == weights, "copies differ")


def check_end(world):
    harmless = ("restart", "collective", "wrong", "resize")
    victims = [role for kind, role, _ in world.faults.struck.elements() if kind not in harmless]
    if not victims or (victims == ["ps"] and world.scenario.copies > 1):
        require(not (world.record.went_back or world.record.lost_model), "steps were lost without cause")
    for program, record in zip(world.scenario.sessions, world.record.sessions, strict=True):
        if not record.finals:
            require(world.record.lost_model, "no worker closed a session")
            return
        for finals in record.finals.values():  # A coordinator without its log does not know that a session closed.
            weights = finals[0][2]
            require(all(final[2] == weights for final in finals), "workers end with different weights")
            chiefs = {index for index, is_chief, _ in finals if is_chief}
            if (
                world.faults.struck.total() == 1
                and world.faults.has_struck("flip")
                and not program.spec.mode.is_sharded
            ):
                require(len({type(final[2]) for final in finals}) == 1, "a flipped bit is left in one replica")
            excused = world.faults.gone_for_good or world.record.lost_model or world.logs_lost
            require(len(chiefs) == 1 or (excused and not chiefs), f"the chiefs after close are {chiefs}")
            _check_updates(program, weights)
            if sum(count for struck, count in world.faults.struck.items() if struck[0] == "wrong") == 1:
                require(not any(g.is_wrong for update in weights for g in update), "a wrong gradient was applied")
            is_decided = not victims or (record.deciders and not world.logs_lost)  # A new log is a new launch.
            _check_examples(program, record, weights, is_decided)
            if not world.logs_lost:
                _check_second_updates(program, record, weights)


def _check_updates(program, weights):
    mode = program.spec.mode
    gradients = [gradient for update in weights for gradient in update]
    require(len(set(gradients)) == len(gradients), "a gradient is applied twice")
    for step, update in enumerate(weights):
        require(update, "the weights are of a transfer that did not end")
        require(len(update) <= (mode.quorum or 5), "an update exceeds the quorum")
        for gradient in update:
            since = weights[len(gradient.base) : step]
            require(gradient.base == weights[: len(gradient.base)], "a gradient is of a lost history")
            is_whole = all(count >= len(update) for count in gradient.met)
            require(is_whole or mode.servers or mode.period, "a small sum lacks a worker whose gradient counts")
            require(mode.quorum or not since, f"step {step + 1} has a gradient of older weights")
            stale = sum(bool(set(other[0].optimizers) & set(gradient.optimizers)) for other in since)
            require(mode.max_staleness is None or stale <= mode.max_staleness, f"a gradient is {stale} old")
    require(program.last_step is None or len(weights) <= program.last_step, "StopAtStep was overrun")


def _check_second_updates(program, record, weights):
    """Each is on all the examples of the first, and none is missing but the last of a job that was stopped."""
    if program.spec.optimizers == 1 or not program.spec.mode.slices_batches:
        return
    firsts = [batch for update in weights if (batch := sorted(e for g in update for e in g.examples))]
    seconds = [batch for update in weights if (batch := sorted(e for g in update for e in g.again))]
    if any(
        call.skip_slice is not None for call in _calls(program)
    ):  # Which examples that skips depends on the workers.
        return
    stopped = record.stop_requested or len(weights) == program.last_step
    missing = [batch for batch in firsts if batch not in seconds]
    require(all(batch in firsts for batch in seconds), "a second update covers a part of its batch")
    require(len(missing) <= stopped or missing == firsts[:1], f"batches lack their second update: {missing}")


def _calls(program, is_decided=True):
    for statement in program.statements:
        body = [statement]
        if isinstance(statement, s.Epochs):
            leaves = statement.leaves_at is not None and is_decided
            body = statement.body * (statement.leaves_at + (not statement.leaves_first) if leaves else statement.count)
        yield from (call for call in body if isinstance(call, s.Batches | s.Files))


def _check_examples(program, record, weights, is_decided):
    """Unless it `is_decided`, every worker that would have left the last `epochs` loop may have been lost."""
    batches = [batch for update in weights if (batch := [e for g in update for e in g.examples])]
    used = Counter(example for batch in batches for example in batch)
    require(all(count == 1 for count in used.values()), "an example is used twice")
    stopped, lockstep = record.stop_requested or len(weights) == program.last_step, not program.spec.mode.quorum
    lockstep &= not program.spec.mode.period
    first_epoch = 0
    if is_decided:
        require(all(example[0] <= len(list(_calls(program))) for example in used), "a worker trained on alone")
    for number, call in enumerate(_calls(program), 1):
        got = [batch for batch in batches if batch[0][0] == number]
        if isinstance(call, s.Files):
            counts = Counter(example[2] for batch in got for example in batch)
            every = {(file, row): call.epochs for file, size in enumerate(call.sizes) for row in range(size)}
            require(stopped or counts == every, f"call {number} has not used each example of its files once an epoch")
            first_epoch = None if first_epoch is None else first_epoch + call.epochs
            continue
        rows = ROWS if call.ready else 1
        if first_epoch is None:  # After a `break`, it depends on how far the others had come.
            if call.epochs > 1 or not got:
                continue
            first_epoch = got[0][0][1]
        plain = [
            [(number, epoch, row) for row in range(start * rows, min(start + call.batch_size, call.length) * rows)]
            for epoch in range(first_epoch, first_epoch + call.epochs)
            for start in range(0, call.length, call.batch_size)
        ]
        if call.break_at is not None and lockstep:
            plain = plain[: call.break_at // call.batch_size]
        wanted = {example for batch in plain for example in batch}
        require(all(wanted.issuperset(batch) for batch in got), f"call {number} used examples that it has not")
        if not stopped and (lockstep or call.break_at is None):
            missing = wanted - used.keys() - record.skipped
            require(not missing, f"examples were never used: {sorted(missing)}")
        if lockstep:
            plain = [kept for batch in plain if (kept := [example for example in batch if example in used])]
            require([sorted(batch) for batch in got] == plain, f"call {number} has other batches than alone")
        first_epoch = first_epoch + call.epochs if call.break_at is None else None
