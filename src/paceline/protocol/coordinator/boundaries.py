"""Answers the workers that wait between steps: from the journal, with a batch, or with a duty.

One rule prevents crossed waits: when every member is parked, those at the earliest place go on.
Who may go on is decided among the heads of the lobby's queues, so an event costs the same however many wait.
"""

from paceline.protocol.coordinator import leases, recovery
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.servers import Servers
from paceline.protocol.messages import (
    END,
    START,
    Answer,
    CopyServerState,
    DataSpec,
    End,
    Finalize,
    Next,
    Ok,
    ProgramPoint,
    Refused,
)


def on_next(run: Run, worker: str, request: Next) -> None:
    recovery.on_done(run, worker, request)
    if request.exhausted and run.data.spec and request.point.call == len(run.progress.calls):
        leases.end_epoch(run, *request.exhausted)
    if request.passed:
        leases.let_pass(run, worker, request.passed, request.used)
    if request.wants == "batch":
        leases.pause(run, worker)
    run.start_waiting(worker, request)
    if answer := _known_answer(run, worker, request):
        _give(run, worker, answer)


def _give(run: Run, worker: str, answer: Answer) -> None:
    if isinstance(answer, Refused) and worker in run.workers.admitted:
        run.fail(answer.error, answer.text)
        return
    if isinstance(answer, End):
        run.workers.members[worker].overtaken_at = run.workers.members[worker].point
    run.answer(worker, answer)


def _known_answer(run: Run, worker: str, request: Next) -> Answer | None:
    """What needs nobody else: a call that is over, a mismatch, or a look by a worker that is up to date."""
    calls, number = run.progress.calls, request.point.call
    if request.wants in ("look", "close"):
        has_model = worker in run.workers.admitted and run.workers.behind.get(worker) != "model"
        informed = run.is_current(worker) or (has_model and request.done)
        if request.wants == "look" and run.recovery.initialized and informed and not _owes_first_parcel(run, worker):
            return run.closed or Ok()
        return run.closed
    if not (run.recovery.initialized or run.closed):
        return None
    if run.stopped:
        # A stop ends `epochs` loops early, so the calls that follow are not those of the journal.
        if request.data and number > len(calls):
            return End(run.progress.step, cut=True)
    elif request.data and (refusal := _mismatch(run, worker, request.data, number)):
        return refusal
    if number < len(calls):
        return End(calls[number - 1].last_step if request.data else calls[number].first_step)
    if run.closed:
        in_last_call = request.data and number == len(calls)
        return End(calls[-1].last_step if in_last_call else run.progress.step)
    if _may_step_locally(run, worker, request):
        return Ok()
    if request.data and number == len(calls) and not run.is_current(worker):
        moved_on = run.workers.admitted and all(
            run.workers.members[member].point > request.point for member in run.workers.admitted
        )
        if moved_on:
            return End(calls[-1].last_step)
    return None


def _may_step_locally(run: Run, worker: str, request: Next) -> bool:
    """A local step waits for nobody, once all who are here have the state."""
    if request.wants != "step" or not run.spec.mode.period or request.point.call < len(run.progress.calls):
        return False
    return run.commit.round is None and run.is_current(worker) and not run.needs_boundary(request.point)


def _owes_first_parcel(run: Run, worker: str) -> bool:
    """The founder stays until those who opened the session with it have been sent its state."""
    if (
        worker != run.donor
        or run.workers.members[worker].point != START
        or run.progress.step != run.recovery.initialized_at
    ):
        return False
    return any(
        other in run.workers.waiting and run.workers.waiting[other].point == START for other in run.workers.behind
    )


def _mismatch(run: Run, worker: str, reading: DataSpec, number: int) -> Refused | None:
    if number > len(run.progress.calls):
        return None
    recorded = run.progress.calls[number - 1].signature
    if reading.signature != recorded:
        return Refused(
            "MismatchError",
            f"Call {number} of `batches` on {run.name(worker)} reads {reading.signature}, but this job's call "
            f"{number} reads {recorded}. Give every worker the same data and seed; to train on other data, "
            "use a new directory.",
        )
    live = run.data.spec if number == len(run.progress.calls) else None
    if live is None:
        return None
    same_data = live.fingerprint.startswith(reading.fingerprint) or reading.fingerprint.startswith(live.fingerprint)
    if not same_data or (live.batch_size, live.epochs) != (reading.batch_size, reading.epochs):
        what = "a batch size or a number of epochs" if same_data else "examples"
        return Refused(
            "MismatchError",
            f"Call {number} of `batches` on {run.name(worker)} has {what} unlike another worker's. Pass the whole "
            "data and the same arguments on every worker, and seed any random split: `batches` does the sharing.",
        )
    return None


def advance(run: Run, servers: Servers) -> bool:
    """Answers some parked worker if it can, and says whether it did."""
    if not run.recovery.initialized:
        return recovery.initialize(run, servers)
    if not run.workers.waiting:
        return False
    heads = {head: run.workers.waiting[head] for head in run.workers.wait_queues.heads()}
    donor = run.donor if any(request.wants == "look" for request in heads.values()) else None
    if (
        donor in run.workers.waiting
        and run.workers.waiting[donor].wants == "look"
        and not _owes_first_parcel(run, donor)
    ):
        run.answer(donor, Ok())
        return True
    if stepping := [head for head, request in heads.items() if _may_step_locally(run, head, request)]:
        return _let_go(run, stepping)
    if run.lockstep and (run.workers.running or run.workers.ready or run.workers.reducing_stats or run.commit.round):
        return False
    if _give_known_answers(run, list(heads)):
        return True

    points = {head: request.point for head, request in heads.items()}
    of_members = [point for head, point in points.items() if head in run.workers.admitted]
    if run.lockstep:
        of_current = [point for head, point in points.items() if run.is_current(head)]
        horizon = min(of_current or of_members, default=END)
        group = [head for head, point in points.items() if point <= horizon]
    else:
        closing = not run.workers.running and not run.workers.ready and all(point == END for point in of_members)
        group = [head for head, point in points.items() if closing or point != END]
    receivers = [head for head in group if not run.is_current(head)]
    # Those who are closing need nothing but the final state, unless one of them has to conclude.
    needs_a_chief = receivers and (run.chief is None or run.workers.wait_queues.head_of(run.chief) in receivers)
    if needs_a_chief or any(points[head] != END for head in receivers):
        if recovery.hand_over(run, servers, receivers):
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
            _give(run, worker, answer)
    return bool(known)


def _let_go(run: Run, heads: list[str]) -> bool:
    for worker in run.workers.wait_queues.everyone(heads):
        run.answer(worker, Ok())
    return bool(heads)


def _in_turn(run: Run, heads: list[str]) -> list[str]:
    """Everyone in these queues; in lockstep by seniority, so that runs repeat."""
    workers = dict.fromkeys(run.workers.wait_queues.everyone(heads))
    return [member for member in run.workers.admitted if member in workers] if run.lockstep else list(workers)


def _release(run: Run, point: ProgramPoint, group: list[str]) -> bool:
    if point == END:
        if run.recovery.finalizing or run.chief is None or run.workers.wait_queues.head_of(run.chief) not in group:
            return False
        run.recovery.finalizing = run.chief
        run.answer(run.chief, Finalize())
        return True
    stepping = [head for head in group if run.workers.waiting[head].wants != "batch"]
    return _let_go(run, stepping) or (_enter_call(run, point, group) and _assignment(run, point, group))


def _enter_call(run: Run, point: ProgramPoint, group: list[str]) -> bool:
    """Makes `place` the live call, unless some member is still reading the one before."""
    first = _in_turn(run, group)[0] if run.lockstep else group[0]
    reading, calls = run.workers.waiting[first].data, run.progress.calls
    assert reading is not None
    if point.call > len(calls):
        previous = ProgramPoint(len(calls), False)
        still_read = run.data.leases or (run.by_files and run.data.reserved) or (calls and not run.ledger.empty)
        if still_read and any(run.workers.members[member].point <= previous for member in run.workers.admitted):
            return False
        leases.release_all(run)
        while point.call > len(calls):
            run.progress.begin_call(reading.signature, reading.length)
        run.data.spec = None
    if run.data.spec is None:
        run.data.spec, run.data.exhausted = reading, None
        run.ledger.stop_epoch = None if reading.epochs is None else calls[-1].first_epoch + reading.epochs
    return True


def _assignment(run: Run, point: ProgramPoint, group: list[str]) -> bool:
    if _give_known_answers(run, group):
        return True
    if run.stopped:
        if run.takes_updates and run.data.leases:
            return False
        leases.release_all(run)
    else:
        leases.cancel(run, leases.SHARED)
        assignments = leases.assign(run, _in_turn(run, group)) if run.data.reserved or not run.ledger.empty else {}
        for worker, assignment in assignments.items():
            run.answer(worker, assignment)
        if assignments or run.data.leases or run.data.reserved:
            return bool(assignments)
    if run.spec.mode.anchored and not run.recovery.has_copy:
        return _hold(run, point)
    for worker in _in_turn(run, group):
        run.answer(worker, End(run.progress.calls[-1].last_step, cut=not run.ledger.empty, live=True))
    return True


def _hold(run: Run, point: ProgramPoint) -> bool:
    """Nobody leaves a call while the only copy of its work is on a server that may die."""
    keeper = next(w for w in run.workers.admitted if run.is_current(w) and run.workers.members[w].point <= point)
    if run.recovery.copying or keeper not in run.workers.waiting:
        return False
    run.recovery.copying = (keeper, run.number())
    run.answer(keeper, CopyServerState(run.recovery.copying[1]))
    return True
