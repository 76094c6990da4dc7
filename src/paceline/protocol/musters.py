"""Brings all workers of a cut model together for work that any of them asks for.

No worker can run or read such a model alone. So once all are waiting, for whatever reason, each is
told to take part. Those who had asked for something else then ask again.
"""

from paceline.protocol.messages import Assist
from paceline.protocol.run import Run


def advance(run: Run) -> bool:
    waiting = len(run.mustering) + len(run.parked) + len(run.ready) + len(run.working)
    if not run.mustering or run.round or waiting < len(run.seats):
        return False
    by_rank = sorted(run.mustering.items(), key=lambda item: run.seats[item[0]].index)
    # Training comes last, so that a checkpoint or a score is of the step at which it was asked for.
    first, chosen = min(by_rank, key=lambda item: item[1].trains)
    callers = {first: chosen} if chosen.alone else {w: muster for w, muster in by_rank if muster.job == chosen.job}
    about = {run.seats[worker].index: muster.about for worker, muster in callers.items()}
    gpus = {seat.gpu for seat in run.seats.values()} - {""}
    name, adds = next(iter(run.seats)), bool(run.ready)
    for worker in run.seats:
        run.answer(worker, Assist(chosen.job, about, worker in callers, adds, name, len(gpus) == len(run.seats)))
    return True


def absentees(run: Run) -> list[int]:
    """The workers without which a cut model cannot start."""
    if len(run.seats) >= run.terms.mode.ranks:
        return []
    return sorted(set(range(run.terms.mode.ranks)) - {seat.index for seat in run.seats.values()})


def on_loss(run: Run, index: int) -> None:
    """A worker's pieces go with it."""
    if run.terms.mode.ranks and (run.history or run.founder):
        origin = "the last checkpoint" if run.terms.directory else "the beginning, as the Session has no directory"
        run.fail(
            "RestartRequired",
            f"Worker {index} left at step {run.progress.step} with its part of the model. Start every worker "
            f"again, as `paceline run` does; they will go on from {origin}.",
        )


def on_absent(run: Run, absent: list[int]) -> None:
    if gone := [index for index in absentees(run) if index in absent]:
        run.fail(
            "JobError",
            f"Worker {gone[0]} has ended, and this layout needs all {run.terms.mode.ranks} workers. Start the job "
            "again; it resumes on any layout.",
        )
