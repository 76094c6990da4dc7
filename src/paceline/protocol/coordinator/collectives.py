"""Brings all workers of a sharded model together for work that any of them asks for.

No worker can run or read such a model alone. So once all are waiting, for whatever reason, each is
told to take part. Those who had asked for something else then ask again.
"""

from paceline.protocol.coordinator.run import Run
from paceline.protocol.messages import RunCollective


def advance(run: Run) -> bool:
    """Starts one requested operation if every worker waits, and says whether it did."""
    members = run.workers.members
    requests = run.workers.collective_requests
    waiting = len(requests) + len(run.workers.waiting) + len(run.workers.ready) + len(run.work.working)
    if not requests or run.commit.round or waiting < len(members):
        return False
    by_rank = sorted(requests.items(), key=lambda item: members[item[0]].index)
    # Training comes last, so that a checkpoint or a score is of the step at which it was asked for.
    first, chosen = min(by_rank, key=lambda item: item[1].trains)
    callers = {first: chosen} if chosen.alone else {w: request for w, request in by_rank if request.job == chosen.job}
    about: list[tuple[int, int, bytes]] = []
    for worker, request in callers.items():
        rank = members[worker].index
        goes_on = bool(about) and about[-1][1:] == (rank, request.about)
        about.append((about.pop()[0] if goes_on else rank, rank + 1, request.about))
    gpus = {member.gpu for member in members.values()} - {""}
    own_gpus = len(gpus) == len(members)
    adds = bool(run.workers.ready)
    for worker in members:
        run.answer(worker, RunCollective(chosen.job, about, worker in callers, adds, next(iter(members)), own_gpus))
    return True


def missing_workers(run: Run) -> list[int]:
    """The workers without which a sharded model cannot start."""
    if len(run.workers.members) >= run.spec.mode.ranks:
        return []
    return sorted(set(range(run.spec.mode.ranks)) - {member.index for member in run.workers.members.values()})


def on_loss(run: Run, index: int) -> None:
    """Fails the session if the worker that left had a part of the model, which no other worker has."""
    if run.spec.mode.is_sharded and (run.recovery.history or run.recovery.initializer):
        origin = "the last checkpoint" if run.spec.directory else "the beginning, as the Session has no directory"
        run.fail(
            "RestartRequired",
            f"Worker {index} left at step {run.progress.step} with its part of the model. Start every worker "
            f"again, as `paceline run` does; they will go on from {origin}.",
        )


def on_absent(run: Run, absent: list[int]) -> None:
    """Fails the session if a sharded model needs a worker that will not come."""
    if gone := [index for index in missing_workers(run) if index in absent]:
        run.fail(
            "JobError",
            f"Worker {gone[0]} has ended, and this layout needs all {run.spec.mode.ranks} workers. Start the job "
            "again; it resumes on any layout.",
        )
