"""Answers the workers that wait between steps: from the journal, with a batch, or with a duty.

One rule prevents crossed waits: when every member is parked, those at the earliest place go on.
Who may go on is decided among the heads of the lobby's queues, so an event costs the same however many wait.
"""

from paceline.protocol import eras, leases
from paceline.protocol.messages import (
    END,
    START,
    Answer,
    Conclude,
    End,
    Hold,
    Next,
    Ok,
    Place,
    Reading,
    Refused,
)
from paceline.protocol.run import Run
from paceline.protocol.servers import Servers


def on_next(run: Run, worker: str, request: Next) -> None:
    eras.on_done(run, worker, request)
    if request.exhausted and run.reading and request.place.call == len(run.progress.calls):
        leases.end_epoch(run, *request.exhausted)
    if request.passed:
        leases.let_pass(run, worker, request.passed, request.used)
    if request.wants == "batch":
        leases.pause(run, worker)
    run.park(worker, request)
    if answer := _known_answer(run, worker, request):
        _give(run, worker, answer)


def _give(run: Run, worker: str, answer: Answer) -> None:
    if isinstance(answer, Refused) and worker in run.members:
        run.fail(answer.error, answer.text)
        return
    if isinstance(answer, End):
        run.seats[worker].overtaken_at = run.seats[worker].place
    run.answer(worker, answer)


def _known_answer(run: Run, worker: str, request: Next) -> Answer | None:
    """What needs nobody else: a call that is over, a mismatch, or a look by a worker that is up to date."""
    calls, number = run.progress.calls, request.place.call
    if request.wants in ("look", "close"):
        has_model = worker in run.members and run.behind.get(worker) != "model"
        informed = run.is_current(worker) or (has_model and request.done)
        if request.wants == "look" and run.founded and informed and not _owes_first_parcel(run, worker):
            return run.closed or Ok()
        return run.closed
    if not (run.founded or run.closed):
        return None
    if run.stopped:
        # A stop ends `epochs` loops early, so the calls that follow are not those of the journal.
        if request.reading and number > len(calls):
            return End(run.progress.step, cut=True)
    elif request.reading and (refusal := _mismatch(run, worker, request.reading, number)):
        return refusal
    if number < len(calls):
        return End(calls[number - 1].last_step if request.reading else calls[number].first_step)
    if run.closed:
        in_last_call = request.reading and number == len(calls)
        return End(calls[-1].last_step if in_last_call else run.progress.step)
    if _may_step_locally(run, worker, request):
        return Ok()
    if request.reading and number == len(calls) and not run.is_current(worker):
        moved_on = run.members and all(run.seats[member].place > request.place for member in run.members)
        if moved_on:
            return End(calls[-1].last_step)
    return None


def _may_step_locally(run: Run, worker: str, request: Next) -> bool:
    """A local step waits for nobody, once all who are here have the state."""
    if request.wants != "step" or not run.terms.mode.period or request.place.call < len(run.progress.calls):
        return False
    return run.round is None and run.is_current(worker) and not run.needs_boundary(request.place)


def _owes_first_parcel(run: Run, worker: str) -> bool:
    """The founder stays until those who opened the session with it have been sent its state."""
    if worker != run.donor or run.seats[worker].place != START or run.progress.step != run.founded_at:
        return False
    return any(other in run.parked and run.parked[other].place == START for other in run.behind)


def _mismatch(run: Run, worker: str, reading: Reading, number: int) -> Refused | None:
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
    live = run.reading if number == len(run.progress.calls) else None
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
    if not run.founded:
        return eras.found(run, servers)
    if not run.parked:
        return False
    heads = {head: run.parked[head] for head in run.lobby.heads()}
    donor = run.donor if any(request.wants == "look" for request in heads.values()) else None
    if donor in run.parked and run.parked[donor].wants == "look" and not _owes_first_parcel(run, donor):
        run.answer(donor, Ok())
        return True
    if stepping := [head for head, request in heads.items() if _may_step_locally(run, head, request)]:
        return _let_go(run, stepping)
    if run.lockstep and (run.running or run.ready or run.pooling or run.round):
        return False
    if _give_known_answers(run, list(heads)):
        return True

    places = {head: request.place for head, request in heads.items()}
    of_members = [place for head, place in places.items() if head in run.members]
    if run.lockstep:
        of_current = [place for head, place in places.items() if run.is_current(head)]
        horizon = min(of_current or of_members, default=END)
        group = [head for head, place in places.items() if place <= horizon]
    else:
        closing = not run.running and not run.ready and all(place == END for place in of_members)
        group = [head for head, place in places.items() if closing or place != END]
    receivers = [head for head in group if not run.is_current(head)]
    # Those who are closing need nothing but the final state, unless one of them has to conclude.
    needs_a_chief = receivers and (run.chief is None or run.lobby.head_of(run.chief) in receivers)
    if needs_a_chief or any(places[head] != END for head in receivers):
        if eras.hand_over(run, servers, receivers):
            return True
        if run.lockstep:
            return False
    group = [head for head in group if run.is_current(head)]
    in_order = sorted({places[head] for head in group})
    return any(_release(run, place, [head for head in group if places[head] == place]) for place in in_order)


def _give_known_answers(run: Run, heads: list[str]) -> bool:
    known = [head for head in heads if _known_answer(run, head, run.parked[head])]
    for worker in run.lobby.everyone(known):
        if run.live and (answer := _known_answer(run, worker, run.parked[worker])):
            _give(run, worker, answer)
    return bool(known)


def _let_go(run: Run, heads: list[str]) -> bool:
    for worker in run.lobby.everyone(heads):
        run.answer(worker, Ok())
    return bool(heads)


def _in_turn(run: Run, heads: list[str]) -> list[str]:
    """Everyone in these queues; in lockstep by seniority, so that runs repeat."""
    workers = dict.fromkeys(run.lobby.everyone(heads))
    return [member for member in run.members if member in workers] if run.lockstep else list(workers)


def _release(run: Run, place: Place, group: list[str]) -> bool:
    if place == END:
        if run.concluding or run.chief is None or run.lobby.head_of(run.chief) not in group:
            return False
        run.concluding = run.chief
        run.answer(run.chief, Conclude())
        return True
    stepping = [head for head in group if run.parked[head].wants != "batch"]
    return _let_go(run, stepping) or (_enter_call(run, place, group) and _deal(run, place, group))


def _enter_call(run: Run, place: Place, group: list[str]) -> bool:
    """Makes `place` the live call, unless some member is still reading the one before."""
    first = _in_turn(run, group)[0] if run.lockstep else group[0]
    reading, calls = run.parked[first].reading, run.progress.calls
    assert reading is not None
    if place.call > len(calls):
        previous = Place(len(calls), False)
        still_read = run.leases or (run.by_files and run.reserved) or (calls and not run.ledger.empty)
        if still_read and any(run.seats[member].place <= previous for member in run.members):
            return False
        leases.release_all(run)
        while place.call > len(calls):
            run.progress.begin_call(reading.signature, reading.length)
        run.reading = None
    if run.reading is None:
        run.reading, run.exhausted = reading, None
        run.ledger.stop_epoch = None if reading.epochs is None else calls[-1].first_epoch + reading.epochs
    return True


def _deal(run: Run, place: Place, group: list[str]) -> bool:
    if _give_known_answers(run, group):
        return True
    if run.stopped:
        if run.takes_updates and run.leases:
            return False
        leases.release_all(run)
    else:
        leases.cancel(run, leases.SHARED)
        deals = leases.deal(run, _in_turn(run, group)) if run.reserved or not run.ledger.empty else {}
        for worker, deal in deals.items():
            run.answer(worker, deal)
        if deals or run.leases or run.reserved:
            return bool(deals)
    if run.terms.mode.anchored and not run.held:
        return _hold(run, place)
    for worker in _in_turn(run, group):
        run.answer(worker, End(run.progress.calls[-1].last_step, cut=not run.ledger.empty, live=True))
    return True


def _hold(run: Run, place: Place) -> bool:
    """Nobody leaves a call while the only copy of its work is on a server that may die."""
    keeper = next(w for w in run.members if run.is_current(w) and run.seats[w].place <= place)
    if run.hold or keeper not in run.parked:
        return False
    run.hold = (keeper, run.number())
    run.answer(keeper, Hold(run.hold[1]))
    return True
