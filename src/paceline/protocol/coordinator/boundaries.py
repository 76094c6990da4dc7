"""Answers the workers that wait between steps: from the journal, with a batch, or with a recovery command.

One rule prevents deadlock: when every admitted worker waits, those at the earliest program point go on.
Only the heads of the wait queues are looked at, so an event costs the same however many workers wait.
"""

from paceline.protocol import messages as m
from paceline.protocol.coordinator import epoch_loops, further_updates, leases, recovery, replica_groups
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.servers import Servers


def on_next(run: Run, worker: str, request: m.Next) -> None:
    """Records what `worker` has done since its last request. It then waits, unless its answer is known already."""
    recovery.on_done(run, worker, request)
    epoch_loops.on_next(run, worker, request)
    further_updates.on_next(run, worker, request)
    if request.exhausted and run.data.spec and request.point.call == len(run.progress.calls):
        leases.end_epoch(run, *request.exhausted)
    if request.passed:
        leases.let_pass(run, worker, request.passed, request.used)
    if request.wants == "batch":
        leases.pause(run, worker)
    run.start_waiting(worker, request)
    if answer := _known_answer(run, worker, request):
        _answer_or_fail(run, worker, answer)


def _answer_or_fail(run: Run, worker: str, answer: m.Answer) -> None:
    if isinstance(answer, m.Refused) and worker in run.workers.admitted:
        run.fail(answer.error, answer.text)
        return
    if isinstance(answer, m.End):
        run.workers.members[worker].overtaken_at = run.workers.members[worker].point
    run.answer(worker, answer)


def _known_answer(run: Run, worker: str, request: m.Next) -> m.Answer | None:
    """An answer that depends on no other worker: its call is over, its data differs, or it has the state already."""
    workers = run.workers
    calls = run.progress.calls
    number = request.point.call
    if request.wants in ("look", "close"):
        has_model = worker in workers.admitted and workers.behind.get(worker) != "model"
        informed = run.is_current(worker) or (has_model and request.done)
        may_look = request.wants == "look" and run.recovery.initialized and informed
        if may_look and not _must_send_first_state(run, worker):
            return run.closed or m.Ok()
        return run.closed
    if not (run.recovery.initialized or run.closed):
        return None
    if (answer := epoch_loops.known_answer(run, request)) or request.wants == "epoch":
        return answer
    if run.stopped:
        # A stop ends `epochs` loops early, so the calls that follow are not those of the journal.
        if request.data and number > len(calls):
            return m.End(run.progress.step, cut=True)
    elif request.data and (refusal := _mismatch(run, worker, request.data, number)):
        return refusal
    if number < len(calls):
        return m.End(calls[number - 1].last_step if request.data else calls[number].first_step)
    if run.closed:
        in_last_call = request.data and number == len(calls)
        return m.End(calls[-1].last_step if in_last_call else run.progress.step)
    if _may_step_locally(run, worker, request):
        return m.Ok()
    if request.data and number == len(calls) and not run.is_current(worker):
        moved_on = workers.admitted and all(workers.members[w].point > request.point for w in workers.admitted)
        if moved_on:
            return m.End(calls[-1].last_step)
    return None


def _may_step_locally(run: Run, worker: str, request: m.Next) -> bool:
    """A local step waits for nobody, once all who are here have the state."""
    if request.wants != "step" or not run.spec.mode.is_local or request.point.call < len(run.progress.calls):
        return False
    return run.commit.round is None and run.is_current(worker) and not run.needs_boundary(request.point)


def _must_send_first_state(run: Run, worker: str) -> bool:
    """The initializer waits until those who opened the session with it have been sent its state."""
    workers = run.workers
    is_first_step = run.progress.step == run.recovery.initialized_at
    if worker != run.donor or workers.members[worker].point != m.START or not is_first_step:
        return False
    return any(other in workers.waiting and workers.waiting[other].point == m.START for other in workers.behind)


def _mismatch(run: Run, worker: str, spec: m.DataSpec, number: int) -> m.Refused | None:
    if number > len(run.progress.calls):
        return None
    recorded = run.progress.calls[number - 1].signature
    if spec.signature != recorded:
        return m.Refused(
            "MismatchError",
            f"Call {number} of `batches` on {run.name(worker)} reads {spec.signature}, but this job's call "
            f"{number} reads {recorded}. Give every worker the same data and seed. To go on training on new data, "
            "pass resume=True to `batches`; to start afresh, use a new directory.",
        )
    live = run.data.spec if number == len(run.progress.calls) else None
    if live is None:
        return None
    same_data = live.fingerprint.startswith(spec.fingerprint) or spec.fingerprint.startswith(live.fingerprint)
    if not same_data or (live.batch_size, live.epochs) != (spec.batch_size, spec.epochs):
        what = "a batch size or a number of epochs" if same_data else "examples"
        text = (
            f"Call {number} of `batches` on {run.name(worker)} has {what} unlike another worker's. Pass the whole "
            "data and the same arguments on every worker, and seed any random split or sampler: `batches` does "
            "the sharing."
        )
        return m.Refused("MismatchError", spec.advised(text))
    return None


def advance(run: Run, servers: Servers) -> bool:
    """Answers some waiting worker if it can, and says whether it did."""
    workers = run.workers
    is_connected = run.topology.is_connected or not run.spec.mode.is_sharded
    if not run.recovery.initialized:
        return is_connected and recovery.initialize(run, servers)
    if not workers.waiting or run.recovery.resizer:
        return False
    heads = {head: workers.waiting[head] for head in workers.wait_queues.heads()}
    donor = run.donor if any(request.wants == "look" for request in heads.values()) else None
    if donor in workers.waiting and workers.waiting[donor].wants == "look" and not _must_send_first_state(run, donor):
        run.answer(donor, m.Ok())
        return True
    if stepping := [head for head, request in heads.items() if _may_step_locally(run, head, request)]:
        return _answer_ok(run, stepping)
    if run.lockstep and (workers.running or workers.ready or workers.reducing_stats or run.commit.round):
        return False
    if _give_known_answers(run, list(heads)):
        return True

    if not is_connected or replica_groups.has_pieces_to_mend(run):
        return False
    heads = {head: request for head, request in heads.items() if head not in run.topology.outside}
    points = {head: request.point for head, request in heads.items() if request.wants != "epoch"}
    of_admitted = [point for head, point in points.items() if head in workers.admitted]
    if run.lockstep:
        of_current = [point for head, point in points.items() if run.is_current(head)]
        horizon = min(of_current or of_admitted, default=m.END)
        group = [head for head, point in points.items() if point <= horizon]
    else:
        is_idle = not workers.running and not workers.ready and len(points) == len(heads)
        closing = is_idle and all(point == m.END for point in of_admitted)
        group = [head for head, point in points.items() if closing or point != m.END]
    receivers = [head for head in group if not run.is_current(head)]
    # Those who are closing need nothing but the final state, unless one of them has to finalize the session.
    has_chief = run.chief is not None and run.chief not in run.topology.outside
    needs_a_chief = receivers and (not has_chief or workers.wait_queues.head_of(run.chief or "") in receivers)
    if needs_a_chief or any(points[head] != m.END for head in receivers):
        if recovery.transfer_state(run, servers, receivers):
            return True
        if run.lockstep:
            return False
    group = [head for head in group if run.is_current(head)]
    in_order = sorted({points[head] for head in group})
    return any(_release(run, point, [head for head in group if points[head] == point]) for point in in_order)


def _give_known_answers(run: Run, heads: list[str]) -> bool:
    known = [head for head in heads if _known_answer(run, head, run.workers.waiting[head])]
    for worker in run.workers.wait_queues.everyone(known):
        if run.live and (answer := _known_answer(run, worker, run.workers.waiting[worker])):
            _answer_or_fail(run, worker, answer)
    return bool(known)


def _answer_ok(run: Run, heads: list[str]) -> bool:
    for worker in run.workers.wait_queues.everyone(heads):
        run.answer(worker, m.Ok())
    return bool(heads)


def _workers_in(run: Run, heads: list[str]) -> list[str]:
    """Everyone in these queues; in lockstep by seniority, so that runs repeat."""
    workers = dict.fromkeys(run.workers.wait_queues.everyone(heads))
    return [member for member in run.workers.admitted if member in workers] if run.lockstep else list(workers)


def _release(run: Run, point: m.ProgramPoint, group: list[str]) -> bool:
    """Lets the queues that wait at `point` go on: to the session's end, to their own step, or to a batch."""
    if point == m.END:
        if run.recovery.finalizing or run.chief is None or run.workers.wait_queues.head_of(run.chief) not in group:
            return False
        run.recovery.finalizing = run.chief
        run.answer(run.chief, m.Finalize())
        return True
    stepping = [head for head in group if run.workers.waiting[head].wants != "batch"]
    return _answer_ok(run, stepping) or (_enter_call(run, point, group) and _assign_or_end(run, point, group))


def _enter_call(run: Run, point: m.ProgramPoint, group: list[str]) -> bool:
    """Makes the call at `point` the live one, unless an admitted worker is still reading the one before."""
    first = _workers_in(run, group)[0] if run.lockstep else group[0]
    spec = run.workers.waiting[first].data
    calls = run.progress.calls
    assert spec is not None
    if point.call > len(calls):
        previous = m.ProgramPoint(len(calls), False)
        still_read = run.data.leases or (run.by_files and run.data.reserved) or (calls and not run.ledger.empty)
        if still_read and any(run.workers.members[member].point <= previous for member in run.workers.admitted):
            return False
        leases.release_all(run)
        while point.call > len(calls):
            run.progress.begin_call(spec.signature, spec.length)
        calls[-1].marks, calls[-1].follows = spec.marks, spec.follows
        run.data.spec = None
    if run.data.spec is None:
        run.data.spec, run.data.exhausted, run.data.used = spec, None, None
        run.ledger.stop_epoch = None if spec.epochs is None else calls[-1].first_epoch + spec.epochs
    return True


def _assign_or_end(run: Run, point: m.ProgramPoint, group: list[str]) -> bool:
    """Gives the queues of `group` their next batches, or ends their call if no data is left."""
    if _give_known_answers(run, group):
        return True
    if run.data.spec and run.data.spec.ends_together and _has_been_left(run, point):
        leases.release_all(run)
        for worker in _workers_in(run, group):
            run.answer(worker, m.End(run.progress.step))
        return True
    if run.stopped:
        if run.takes_updates and run.data.leases:
            return False
        leases.release_all(run)
    else:
        leases.cancel(run, leases.SHARED)
        assignments = leases.assign(run, _workers_in(run, group)) if run.data.reserved or not run.ledger.empty else {}
        for worker, assignment in assignments.items():
            run.answer(worker, assignment)
        if assignments or run.data.leases or run.data.reserved:
            return bool(assignments)
    if run.spec.mode.anchored and not run.recovery.has_copy:
        return _copy_server_state(run, point)
    for worker in _workers_in(run, group):
        run.answer(worker, m.End(run.progress.calls[-1].last_step, cut=not run.ledger.empty, live=True))
    return True


def _has_been_left(run: Run, point: m.ProgramPoint) -> bool:
    """Only a later request counts. A script that has failed leaves its loop too, and then makes none."""
    waiting = run.workers.waiting
    return any(waiting[head].point > point and run.is_current(head) for head in run.workers.wait_queues.heads())


def _copy_server_state(run: Run, point: m.ProgramPoint) -> bool:
    """Nobody leaves a call while the only copy of its work is on a server that may die."""
    copier = next(w for w in run.workers.admitted if run.is_current(w) and run.workers.members[w].point <= point)
    if run.recovery.copying or copier not in run.workers.waiting:
        return False
    run.recovery.copying = (copier, run.number())
    run.answer(copier, m.CopyServerState(run.recovery.copying[1]))
    return True
