"""Gives a session its state: at its start, after a loss, and to each worker that joins or falls behind.

All are the same two moves. A founder restores the state if nobody has it. Then a donor leaves a
parcel, and those who are behind take it over.
"""

from paceline.protocol import leases, memory, musters
from paceline.protocol.messages import END, CatchUp, Next, Ok, Refused, Restore, Restored, Share
from paceline.protocol.run import Parcel, Run
from paceline.protocol.servers import Servers


def unfound(run: Run, servers: Servers) -> None:
    """The shared state is lost."""
    run.founded = False
    run.founder = run.parcel = run.hold = run.concluding = None
    leases.release_all(run)
    servers.end_era()


def found(run: Run, servers: Servers) -> bool:
    """Asks a founder to restore the state, once the listed tasks are there."""
    if run.founder or run.expected or not run.parked or (run.terms.mode.servers and servers.missing):
        return False
    if not run.history and (len(run.parked) < len(run.seats) or musters.absentees(run)):
        return False
    if not run.history or not run.members:
        if not run.history:
            memory.recall(run)
        for worker in sorted(run.parked, key=lambda worker: run.seats[worker].index):
            run.admit(worker)
    founder = run.donor or run.chief
    assert founder is not None
    if founder not in run.parked:
        return False
    if run.terms.mode.servers:
        servers.begin_era()
    run.founder = (founder, run.number())
    run.answer(founder, Restore(run.founder[1], run.progress.step if run.history else None))
    return True


def refill(run: Run, servers: Servers) -> bool:
    """Starts the copies that are missing, but not during a round, whose gradients they would lack."""
    index = servers.index
    if servers.copies > 1 and run.founded and run.round is None:
        servers.refill()
    return servers.index > index


def on_restored(run: Run, worker: str, restored: Restored) -> None:
    if run.founder == (worker, restored.ticket):
        run.founded, run.founder, run.held = True, None, True
        run.behind.pop(worker, None)
        if restored.progress is not None:
            steps_lost = restored.progress.step != run.progress.step or not run.history
            if steps_lost:  # Otherwise the journal stands, with the calls that it has gained since.
                run.progress, run.hook_state = restored.progress, None
            run.history, run.founded_at, run.reading = run.history + 1, run.progress.step, None
            for member in run.members:
                if member != worker:
                    run.set_behind(member, "model")
            run.scores = []
            for seat in run.seats.values():
                seat.duty = 0
            if steps_lost and any(_is_past_return(run, seat) for seat in run.seats):
                run.fail(
                    "RestartRequired",
                    f"The job went back to the checkpoint of step {run.progress.step}, which lies before the "
                    "`batches` call that this script is in. Start the script again; it will resume from there.",
                )
    run.answer(worker, run.failure or Ok())


def _is_past_return(run: Run, worker: str) -> bool:
    """A script cannot be rewound, so one that has left a call cannot train on the rest of its data."""
    if run.seats[worker].told_to_stop and not run.stopped:
        return True  # It may have left a loop on hearing that.
    place, calls = run.seats[worker].place, run.progress.calls
    left = place.call - (not place.after)
    return place == END or left > len(calls) or (left == len(calls) > 0 and not calls[-1].ledger.empty)


def on_done(run: Run, worker: str, request: Next) -> None:
    """Takes note of the duty that a worker says it has carried out."""
    seat, ticket = run.seats[worker], request.done
    if run.founder and run.founder[0] == worker:
        run.founder = None
    if run.concluding == worker:
        run.concluding = None
    if run.hold and run.hold[0] == worker:
        run.held, run.hold = run.hold[1] == ticket, None
    if run.parcel and run.parcel.donor == worker and not run.parcel.left:
        run.parcel.left = True
        if run.parcel.ticket != ticket:
            run.parcel = None
    if request.needs_model and worker in run.members:
        run.set_behind(worker, "model")
    elif seat.duty and seat.duty == ticket and worker in run.behind:
        run.set_behind(worker, "script")
        if seat.duty_catches_up:
            del run.behind[worker]
    seat.duty = 0


def hand_over(run: Run, servers: Servers, receivers: list[str]) -> bool:
    """Takes the next move that brings the queues of `receivers` up to date; says whether it moved."""
    donor = run.donor
    if donor is None:
        return _promote(run, servers, receivers)
    lives_on_workers = not run.terms.mode.servers or run.terms.mode.period is not None
    model = lives_on_workers and any(run.behind.get(worker) != "script" for worker in receivers)
    parcel = run.parcel
    if parcel and not parcel.left:
        return False
    if parcel is None or (model and not parcel.model):
        if donor not in run.parked:
            return False
        run.parcel = Parcel(run.number(), donor, run.parked[donor].place, model)
        run.answer(donor, Share(run.parcel.ticket, model))
        return True
    for worker in run.lobby.everyone(receivers):
        run.admit(worker)
        # One that only wants a look, from an earlier place, will need the script's state again.
        _catch_up(
            run,
            worker,
            parcel.ticket,
            for_good=run.parked[worker].wants != "look" or run.seats[worker].place >= parcel.place,
        )
    run.parcel = None
    return True


def _catch_up(run: Run, worker: str, parcel: int | None, for_good: bool) -> None:
    seat = run.seats[worker]
    seat.duty, seat.duty_catches_up = run.number(), for_good
    run.answer(worker, CatchUp(seat.duty, parcel))


def _promote(run: Run, servers: Servers, receivers: list[str]) -> bool:
    """No worker has the script's latest state. Go on with one that sat a batch out, or from the model alone.

    A checkpoint does better than the model alone if the script has state.
    """
    if any(seat.duty for seat in run.seats.values()):
        return False
    heirs = [worker for worker in run.members if run.seats[worker].sat_out]
    if not heirs and not (run.terms.stateful and run.terms.directory):
        heirs = receivers if run.terms.mode.servers else [w for w in run.members if run.behind[w] == "script"]
    if not heirs:
        unfound(run, servers)
        return True
    if heirs[0] not in run.parked:
        return False
    run.admit(heirs[0])
    _catch_up(run, heirs[0], None, for_good=True)
    return True


def refusal_of_terms(run: Run, index: int, agreed: dict[str, str]) -> Refused | None:
    ours = run.terms.agreed
    for key in ours | agreed:
        if ours.get(key) != agreed.get(key):
            return Refused(
                "MismatchError",
                f"The workers differ in {key}: worker {index} has {agreed.get(key, 'none')}, and the first worker to "
                f"arrive has {ours.get(key, 'none')}. Build the same model and Session on every worker: each "
                "must open every Session, and make every call of an Estimator.",
            )
    return None
