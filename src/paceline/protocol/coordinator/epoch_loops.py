"""Keeps a worker that was restarted during an `epochs` loop from training on when the others have left it.

Its script has lost the local variables by which they decide, such as a count of bad epochs. So it follows: it begins
an epoch only once the chief has, and it leaves the loop where another worker did.
"""

from paceline.protocol import messages as m
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.state import EpochLoop


def on_epochs(run: Run, worker: str, request: m.Epochs) -> None:
    """Records how far `worker` is in a loop, and tells it how far the job is."""
    loops, record = run.progress.loops, _record(run, request.number)
    loop = loops[request.number] = max(request.loop, loops.get(request.number, request.loop))
    if request.opening and request.loop == loop and record.opening[0] != loop.finished:
        record.opening = (loop.finished, request.opening)
    is_needed = record.opening[0] == loop.finished and request.loop != loop
    is_late = run.workers.members[worker].opened > record.began
    run.answer(worker, m.LoopState(loop, record.opening[1] if is_needed else b"", is_late, record.exit))


def on_next(run: Run, worker: str, request: m.Next) -> None:
    """The first worker to leave a loop decides for those that follow."""
    run.workers.members[worker].follows = request.follows
    if request.ran_ahead and run.is_current(worker) and len(run.workers.admitted) > len(run.workers.behind) + 1:
        run.set_behind(worker, "script")
    if request.loop_exit:
        record = _record(run, request.loop_exit.position.number)
        record.exit = record.exit or request.loop_exit


def exit_of(run: Run, follows: m.LoopPosition | None) -> m.LoopExit | None:
    """Where some worker has left the loop that this one follows."""
    record = run.epoch_loops.get(follows.number) if follows else None
    return record.exit if record else None


def known_answer(run: Run, request: m.Next) -> m.Answer | None:
    """End, if a follower asks for more than the worker that has left did. After a rollback it first gets as far."""
    if request.follows and (left := exit_of(run, request.follows)):
        call, is_as_far = request.point.call, run.progress.step >= left.step
        if request.wants == "epoch":
            epoch, last = request.follows.epoch, left.position.epoch
            is_beyond = epoch > last or (epoch == last and call >= left.calls and is_as_far)
        else:
            is_rest = call == left.calls == len(run.progress.calls) and is_as_far and not run.ledger.empty
            is_beyond = request.wants == "batch" and (call > left.calls or is_rest)
        if is_beyond:
            return m.End(min(left.step, run.progress.step), loop_exit=left)
    return m.Ok() if request.wants == "epoch" and (run.stopped or run.closed) else None


def advance(run: Run) -> bool:
    """Answers the followers that wait to begin an epoch, once that is decided. Says whether it answered any."""
    workers, chief = run.workers, run.chief
    if not workers.waiting:
        return False
    for head in workers.wait_queues.heads():
        request = workers.waiting[head]
        if request.wants == "epoch" and (answer := known_answer(run, request) or _may_begin(run, request.point)):
            for worker in workers.wait_queues.everyone([head]):
                run.answer(worker, answer)
            return True
    if chief in workers.waiting and workers.waiting[chief].wants == "epoch":
        run.answer(chief, m.Ok())
        return True
    return False


def _may_begin(run: Run, point: m.ProgramPoint) -> m.Ok | None:
    """The chief has gone on, or steps on batches of the script's own have begun, which must not lack a worker."""
    workers, chief = run.workers, run.chief
    if chief is None or workers.members[chief].point > point or not run.recovery.initialized:
        return m.Ok()
    wants_step = chief in workers.waiting and workers.waiting[chief].wants == "step"
    return m.Ok() if wants_step or workers.ready or workers.reducing_stats else None


def _record(run: Run, number: int) -> EpochLoop:
    if number not in run.epoch_loops:
        run.epoch_loops[number] = EpochLoop(run.number())
    return run.epoch_loops[number]
