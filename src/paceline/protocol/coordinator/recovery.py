"""Gives a session its state: at its start, after a loss, and to each worker that joins or falls behind.

All are the same two moves. A founder restores the state if nobody has it. Then a donor leaves a
parcel, and those who are behind take it over.
"""

from paceline.protocol.coordinator import collectives, journal_copies, leases
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.servers import Servers
from paceline.protocol.coordinator.state import StateTransfer
from paceline.protocol.messages import END, Initialize, Initialized, LoadState, Next, Ok, Refused, SendState


def forget_state(run: Run, servers: Servers) -> None:
    """The shared state is lost."""
    run.recovery.initialized = False
    run.recovery.initializer = run.recovery.transfer = run.recovery.copying = run.recovery.finalizing = None
    leases.release_all(run)
    servers.end_generation()


def initialize(run: Run, servers: Servers) -> bool:
    """Asks a founder to restore the state, once the listed tasks are there."""
    if (
        run.recovery.initializer
        or run.workers.expected
        or not run.workers.waiting
        or (run.spec.mode.servers and servers.missing)
    ):
        return False
    if not run.recovery.history and (
        len(run.workers.waiting) < len(run.workers.members) or collectives.missing_workers(run)
    ):
        return False
    if not run.recovery.history or not run.workers.admitted:
        if not run.recovery.history:
            journal_copies.recall(run)
        for worker in sorted(run.workers.waiting, key=lambda worker: run.workers.members[worker].index):
            run.admit(worker)
    initializer = run.donor or run.chief
    assert initializer is not None
    if initializer not in run.workers.waiting:
        return False
    if run.spec.mode.servers:
        servers.begin_generation()
    run.recovery.initializer = (initializer, run.number())
    run.answer(
        initializer, Initialize(run.recovery.initializer[1], run.progress.step if run.recovery.history else None)
    )
    return True


def copy_missing_shards(run: Run, servers: Servers) -> bool:
    """Starts the copies that are missing, but not during a round, whose gradients they would lack."""
    index = servers.index
    if servers.copies > 1 and run.recovery.initialized and run.commit.round is None:
        servers.refill()
    return servers.index > index


def on_initialized(run: Run, worker: str, restored: Initialized) -> None:
    if run.recovery.initializer == (worker, restored.command_id):
        run.recovery.initialized, run.recovery.initializer, run.recovery.has_copy = True, None, True
        run.workers.behind.pop(worker, None)
        if restored.progress is not None:
            steps_lost = restored.progress.step != run.progress.step or not run.recovery.history
            if steps_lost:  # Otherwise the journal stands, with the calls that it has gained since.
                run.progress, run.hook_state = restored.progress, None
            run.recovery.history, run.recovery.initialized_at, run.data.spec = (
                run.recovery.history + 1,
                run.progress.step,
                None,
            )
            for other in run.workers.admitted:
                if other != worker:
                    run.set_behind(other, "model")
            run.commit.scores = []
            for member in run.workers.members.values():
                member.command = 0
            if steps_lost and any(_is_past_return(run, member) for member in run.workers.members):
                run.fail(
                    "RestartRequired",
                    f"The job went back to the checkpoint of step {run.progress.step}, which lies before the "
                    "`batches` call that this script is in. Start the script again; it will resume from there.",
                )
    run.answer(worker, run.failure or Ok())


def _is_past_return(run: Run, worker: str) -> bool:
    """A script cannot be rewound, so one that has left a call cannot train on the rest of its data."""
    if run.workers.members[worker].told_to_stop and not run.stopped:
        return True  # It may have left a loop on hearing that.
    point, calls = run.workers.members[worker].point, run.progress.calls
    left = point.call - (not point.after)
    return point == END or left > len(calls) or (left == len(calls) > 0 and not calls[-1].ledger.empty)


def on_done(run: Run, worker: str, request: Next) -> None:
    """Takes note of the duty that a worker says it has carried out."""
    member, command_id = run.workers.members[worker], request.done
    if run.recovery.initializer and run.recovery.initializer[0] == worker:
        run.recovery.initializer = None
    if run.recovery.finalizing == worker:
        run.recovery.finalizing = None
    if run.recovery.copying and run.recovery.copying[0] == worker:
        run.recovery.has_copy, run.recovery.copying = run.recovery.copying[1] == command_id, None
    if run.recovery.transfer and run.recovery.transfer.donor == worker and not run.recovery.transfer.left:
        run.recovery.transfer.left = True
        if run.recovery.transfer.command_id != command_id:
            run.recovery.transfer = None
    if request.needs_model and worker in run.workers.admitted:
        run.set_behind(worker, "model")
    elif member.command and member.command == command_id and worker in run.workers.behind:
        run.set_behind(worker, "script")
        if member.load_makes_current:
            del run.workers.behind[worker]
    member.command = 0


def hand_over(run: Run, servers: Servers, receivers: list[str]) -> bool:
    """Takes the next move that brings the queues of `receivers` up to date; says whether it moved."""
    donor = run.donor
    if donor is None:
        return _promote(run, servers, receivers)
    lives_on_workers = not run.spec.mode.servers or run.spec.mode.period is not None
    model = lives_on_workers and any(run.workers.behind.get(worker) != "script" for worker in receivers)
    transfer = run.recovery.transfer
    if transfer and not transfer.left:
        return False
    if transfer is None or (model and not transfer.model):
        if donor not in run.workers.waiting:
            return False
        run.recovery.transfer = StateTransfer(run.number(), donor, run.workers.waiting[donor].point, model)
        run.answer(donor, SendState(run.recovery.transfer.command_id, model))
        return True
    for worker in run.workers.wait_queues.everyone(receivers):
        run.admit(worker)
        # One that only wants a look, from an earlier place, will need the script's state again.
        _catch_up(
            run,
            worker,
            transfer.command_id,
            for_good=run.workers.waiting[worker].wants != "look" or run.workers.members[worker].point >= transfer.point,
        )
    run.recovery.transfer = None
    return True


def _catch_up(run: Run, worker: str, transfer: int | None, for_good: bool) -> None:
    member = run.workers.members[worker]
    member.command, member.load_makes_current = run.number(), for_good
    run.answer(worker, LoadState(member.command, transfer))


def _promote(run: Run, servers: Servers, receivers: list[str]) -> bool:
    """No worker has the script's latest state. Go on with one that sat a batch out, or from the model alone.

    A checkpoint does better than the model alone if the script has state.
    """
    if any(member.command for member in run.workers.members.values()):
        return False
    heirs = [worker for worker in run.workers.admitted if run.workers.members[worker].sat_out]
    if not heirs and not (run.spec.stateful and run.spec.directory):
        heirs = (
            receivers
            if run.spec.mode.servers
            else [w for w in run.workers.admitted if run.workers.behind[w] == "script"]
        )
    if not heirs:
        forget_state(run, servers)
        return True
    if heirs[0] not in run.workers.waiting:
        return False
    run.admit(heirs[0])
    _catch_up(run, heirs[0], None, for_good=True)
    return True


def refusal_of_spec(run: Run, index: int, agreed: dict[str, str]) -> Refused | None:
    ours = run.spec.agreed
    for key in ours | agreed:
        if ours.get(key) != agreed.get(key):
            return Refused(
                "MismatchError",
                f"The workers differ in {key}: worker {index} has {agreed.get(key, 'none')}, and the first worker to "
                f"arrive has {ours.get(key, 'none')}. Build the same model and Session on every worker: each "
                "must open every Session, and make every call of an Estimator.",
            )
    return None
