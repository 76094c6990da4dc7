"""Gives a session its state: at its start, after a loss, and to each worker that joins or falls behind.

All take the same two steps. If nobody has the state, one worker initializes it. Then a worker that
has it, the donor, sends it, and those who are behind load it.
"""

from paceline.protocol.coordinator import journal_copies, leases, transfers
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.servers import Servers
from paceline.protocol.journal import Progress
from paceline.protocol.messages import (
    END,
    Initialize,
    Initialized,
    JournalCopy,
    LoadState,
    Next,
    Ok,
    Refused,
    SessionSpec,
)


def forget_state(run: Run, servers: Servers) -> None:
    """The shared state is lost, so the session has to be initialized again."""
    run.recovery.initialized = False
    transfers.end(run)
    run.recovery.initializer = run.recovery.copying = run.recovery.finalizing = run.recovery.resizer = None
    leases.release_all(run)
    run.data.used = None
    servers.end_generation()


def initialize(run: Run, servers: Servers) -> bool:
    """Tells one worker to initialize the state, once the listed tasks are there. Says whether it did."""
    workers = run.workers
    recovery = run.recovery
    if recovery.initializer or workers.expected or not workers.waiting or (run.spec.mode.servers and servers.missing):
        return False
    if not recovery.history and len(workers.waiting) < len(workers.members):
        return False
    if not recovery.history or not workers.admitted:
        if not recovery.history:
            journal_copies.restore(run)
        for worker in sorted(workers.waiting, key=lambda worker: workers.members[worker].index):
            run.admit(worker)
    initializer = run.donor or run.chief
    assert initializer is not None
    if initializer not in workers.waiting:
        return False
    if run.spec.mode.servers:
        servers.begin_generation(with_added=run.spec.mode.takes_servers)
    recovery.initializer = (initializer, run.number())
    run.answer(initializer, Initialize(recovery.initializer[1], run.progress.step if recovery.history else None))
    return True


def is_outdated(run: Run, copy: JournalCopy | None) -> bool:
    """Whether a worker that joins again has been away while the job went back, and so may have other steps."""
    is_begun = run.recovery.history or run.recovery.initializer
    return bool(copy and is_begun and copy.history < run.recovery.oldest_history)


def copy_missing_shards(run: Run, servers: Servers) -> bool:
    """Starts the copies that are missing, but not during a round, whose gradients they would lack."""
    index = servers.index
    if servers.copies > 1 and run.recovery.initialized and run.commit.round is None:
        servers.start_missing_copies()
    return servers.index > index


def on_initialized(run: Run, worker: str, initialized: Initialized) -> None:
    """The session has its state, unless the command was given up meanwhile."""
    if run.recovery.initializer == (worker, initialized.command_id):
        run.recovery.initializer = None
        run.recovery.initialized = run.recovery.has_copy = True
        run.workers.behind.pop(worker, None)
        if initialized.progress is not None:
            _begin_history(run, worker, initialized.progress)
    run.answer(worker, run.failure or Ok())


def _begin_history(run: Run, initializer: str, progress: Progress) -> None:
    """The state is new or a checkpoint's, so every other worker has to load it."""
    steps_lost = progress.step != run.progress.step or not run.recovery.history
    run.recovery.history = max(run.recovery.history + 1, run.recovery.oldest_history)
    if steps_lost:  # Otherwise the journal stands, with the calls that it has gained since.
        run.recovery.oldest_history = run.recovery.history
        run.progress = progress
        run.hook_state = None
    run.progress.slices = run.spec.slices or progress.slices
    run.recovery.initialized_at = run.progress.step
    run.data.spec = None
    for other in run.workers.admitted:
        if other != initializer:
            run.set_behind(other, "model")
    run.commit.scores = []
    for member in run.workers.members.values():
        member.command = 0
    if steps_lost and any(_cannot_roll_back(run, member) for member in run.workers.members):
        run.fail(
            "RestartRequired",
            f"The job went back to the checkpoint of step {run.progress.step}, which lies before the "
            "`batches` call that this script is in. Start the script again; it will resume from there.",
        )


def _cannot_roll_back(run: Run, worker: str) -> bool:
    """A script cannot be rewound, so one that has left a call cannot train on the rest of its data."""
    if run.workers.members[worker].told_to_stop and not run.stopped:
        return True  # It may have left a loop on hearing that.
    point = run.workers.members[worker].point
    calls = run.progress.calls
    left = point.call - (not point.after)
    return point == END or left > len(calls) or (left == len(calls) > 0 and not calls[-1].ledger.empty)


def on_done(run: Run, worker: str, request: Next) -> None:
    """Records the command that a worker says it has carried out. Any other that it had is given up."""
    recovery = run.recovery
    member = run.workers.members[worker]
    command_id = request.done
    if recovery.initializer and recovery.initializer[0] == worker:
        recovery.initializer = None
    if recovery.finalizing == worker:
        recovery.finalizing = None
    if recovery.copying and recovery.copying[0] == worker:
        recovery.has_copy, recovery.copying = recovery.copying[1] == command_id, None
    transfers.on_other_request(run, worker, request)
    if request.needs_model and worker in run.workers.admitted:
        run.set_behind(worker, "model")
    elif member.command and member.command == command_id and worker in run.workers.behind:
        run.set_behind(worker, "script")
        if member.load_makes_current:
            del run.workers.behind[worker]
    member.command = 0


def transfer_state(run: Run, servers: Servers, receivers: list[str]) -> bool:
    """Gives the next command that brings the queues of `receivers` up to date, and says whether it did."""
    if run.recovery.transfer:
        return False
    donor = run.donor
    if donor is None:
        return _promote(run, servers, receivers)
    lives_on_workers = not run.spec.mode.servers or run.spec.mode.is_local
    model = lives_on_workers and any(run.workers.behind.get(worker) != "script" for worker in receivers)
    if donor not in run.workers.waiting:
        return False
    transfers.begin(run, donor, run.workers.wait_queues.everyone(receivers), model)
    return True


def _promote(run: Run, servers: Servers, receivers: list[str]) -> bool:
    """No worker has the script's latest state. Go on with one that sat a batch out, or from the model alone.

    A checkpoint does better than the model alone if the script has state.
    """
    workers = run.workers
    if any(member.command for member in workers.members.values()):
        return False
    candidates = [worker for worker in workers.admitted if workers.members[worker].sat_out]
    # A worker that has only been sent its pieces lacks the optimizers' rates too.
    if not candidates and not (run.spec.mode.is_sharded or (run.spec.stateful and run.spec.directory)):
        with_model = (worker for worker in workers.admitted if workers.behind[worker] == "script")
        candidates = receivers if run.spec.mode.servers else list(with_model)
    if not candidates:
        forget_state(run, servers)
        return True
    if candidates[0] not in workers.waiting:
        return False
    run.admit(candidates[0])
    transfers.order_load(run, candidates[0], LoadState(run.number(), None))
    return True


def refusal_of_spec(run: Run, index: int, spec: SessionSpec) -> Refused | None:
    """The error for worker `index`, if it describes the session unlike the first worker."""
    ours, agreed = run.spec.agreed, spec.agreed
    slices = run.progress.slices if run.recovery.history else run.spec.slices or spec.slices
    if spec.slices not in (0, slices):
        text = f"Worker {index} was given {spec.slices} slices, and the job has {slices or 'no fixed number'}."
        return Refused("MismatchError", f"{text} Give every worker the same; to join a job, leave --slices out.")
    for key in ours | agreed:
        if ours.get(key) != agreed.get(key):
            return Refused(
                "MismatchError",
                f"The workers differ in {key}: worker {index} has {agreed.get(key, 'none')}, and the first worker to "
                f"arrive has {ours.get(key, 'none')}. Build the same model and Session on every worker: each "
                "must open every Session, and make every call of an Estimator.",
            )
    return None
