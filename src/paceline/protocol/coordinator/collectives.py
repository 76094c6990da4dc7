"""Brings all workers of a cut model together for work that any of them asks for.

No worker can run or read such a model alone. So once all are waiting, for whatever reason, each is
told to take part. Those who had asked for something else then ask again.
"""

from paceline.protocol.coordinator.run import Run
from paceline.protocol.messages import RunCollective


def advance(run: Run) -> bool:
    waiting = (
        len(run.workers.collective_requests) + len(run.workers.waiting) + len(run.workers.ready) + len(run.work.working)
    )
    if not run.workers.collective_requests or run.commit.round or waiting < len(run.workers.members):
        return False
    by_rank = sorted(run.workers.collective_requests.items(), key=lambda item: run.workers.members[item[0]].index)
    # Training comes last, so that a checkpoint or a score is of the step at which it was asked for.
    first, chosen = min(by_rank, key=lambda item: item[1].trains)
    callers = {first: chosen} if chosen.alone else {w: request for w, request in by_rank if request.job == chosen.job}
    about = {run.workers.members[worker].index: request.about for worker, request in callers.items()}
    gpus = {member.gpu for member in run.workers.members.values()} - {""}
    name, adds = next(iter(run.workers.members)), bool(run.workers.ready)
    for worker in run.workers.members:
        run.answer(
            worker,
            RunCollective(chosen.job, about, worker in callers, adds, name, len(gpus) == len(run.workers.members)),
        )
    return True


def missing_workers(run: Run) -> list[int]:
    """The workers without which a cut model cannot start."""
    if len(run.workers.members) >= run.spec.mode.ranks:
        return []
    return sorted(set(range(run.spec.mode.ranks)) - {member.index for member in run.workers.members.values()})


def on_loss(run: Run, index: int) -> None:
    """A worker's pieces go with it."""
    if run.spec.mode.ranks and (run.recovery.history or run.recovery.initializer):
        origin = "the last checkpoint" if run.spec.directory else "the beginning, as the Session has no directory"
        run.fail(
            "RestartRequired",
            f"Worker {index} left at step {run.progress.step} with its part of the model. Start every worker "
            f"again, as `paceline run` does; they will go on from {origin}.",
        )


def on_absent(run: Run, absent: list[int]) -> None:
    if gone := [index for index in missing_workers(run) if index in absent]:
        run.fail(
            "JobError",
            f"Worker {gone[0]} has ended, and this layout needs all {run.spec.mode.ranks} workers. Start the job "
            "again; it resumes on any layout.",
        )
