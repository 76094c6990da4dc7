"""Shares an evaluation, a prediction or a save among the workers that ask for it. It is a queue, not a barrier."""

from bisect import insort

from paceline.protocol.coordinator import predictions
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.state import SharedJob
from paceline.protocol.messages import Answer, Merge, Predict, Result, Work, WorkItem

_MERGE = -1
_RECENT_RESULTS = 64


def on_work(run: Run, worker: str, work: Work) -> None:
    task = run.work.jobs.get(work.key)
    if isinstance(work, Predict):
        predictions.on_stream(run, worker, work)
        if work.result is not None:
            run.work.predictions.pop(work.key, None)
            _record(run, work, work.result, own_copy=False)
    else:
        run.work.queues.put(worker, work.key, work.version, work.step, worker in run.workers.admitted, work.chief_first)
        if task and worker in task.taken:
            _take_note(run, task, worker, work)
    run.work.working[worker] = work


def _take_note(run: Run, task: SharedJob, worker: str, work: Work) -> None:
    if work.pieces is not None:
        task.pieces = work.pieces if task.pieces is None else min(task.pieces, work.pieces)
    if work.finished:
        task.states[work.finished[0]] = work.finished[1]
    _take_back(task, worker)
    if work.result is not None:
        del run.work.jobs[work.key]
        _record(run, work, work.result, task.own_copy)


def _take_back(task: SharedJob, worker: str) -> None:
    piece = task.taken.pop(worker, _MERGE)
    if piece != _MERGE and piece not in task.states:
        insort(task.returned, piece)


def release(run: Run, worker: str) -> None:
    """Puts back the piece of a worker that died or gave up."""
    run.stop_working(worker)
    predictions.release(run, worker)
    for key, task in list(run.work.jobs.items()):
        _take_back(task, worker)
        if not task.taken and not any(work.key == key for work in run.work.working.values()):
            del run.work.jobs[key]


def advance(run: Run) -> bool:
    """Answers the heads of the queues if it can, and says whether it did. The chief need not queue."""
    if not run.work.working:
        return False
    answered = False
    for worker in (*run.work.queues.heads(), run.chief):
        if worker in run.work.working and (answer := _answer(run, worker, run.work.working[worker])):
            run.answer(worker, answer)
            answered = True
    return answered


def _record(run: Run, work: Work, result: bytes, own_copy: bool) -> None:
    if work.lasting:
        run.progress.results[work.key] = result
    run.work.recent_results[work.key] = (result, own_copy)
    if len(run.work.recent_results) > _RECENT_RESULTS:
        del run.work.recent_results[next(iter(run.work.recent_results))]


def _answer(run: Run, worker: str, work: Work) -> Answer | None:
    if work.key in run.work.recent_results:
        value, own_copy = run.work.recent_results[work.key]
        return Result(value, replayed=work.version is None and worker not in run.workers.admitted, own_copy=own_copy)
    if work.key in run.progress.results:
        return Result(run.progress.results[work.key], replayed=True)
    task = run.work.jobs.get(work.key)
    if work.version is None:
        return None if task and task.taken and worker not in run.workers.admitted else WorkItem(None)
    if isinstance(work, Predict):
        if prediction := run.work.predictions.get(work.key):
            return predictions.answer(prediction, worker, work)
        return None if worker != run.chief and _chief_may_come(run, work) else predictions.begin(run, worker, work)
    if task is None or (task.version != work.version and not _is_attended(run, work.key, task)):
        own_copy = work.chief_first and worker != run.chief
        if own_copy and _chief_may_come(run, work):
            return None
        task = run.work.jobs[work.key] = SharedJob(work.version, work.pieces, own_copy)
    if task.version != work.version or (len(task.taken) == 1 and _MERGE in task.taken.values()):
        return None
    piece = task.returned[0] if task.returned else task.issued
    if task.pieces is None or piece < task.pieces:
        del task.returned[:1]
        task.taken[worker], task.issued = piece, max(task.issued, piece + 1)
        return WorkItem(piece)
    if task.taken:
        return None
    task.taken[worker] = _MERGE
    return Merge([task.states[number] for number in range(task.pieces)])


def _is_attended(run: Run, key: str, task: SharedJob) -> bool:
    return bool(task.taken) or any(w.key == key and w.version == task.version for w in run.work.working.values())


def _chief_may_come(run: Run, work: Work) -> bool:
    """The chief is still running its script, and has not gone past the step of this request."""
    chief = run.chief
    if chief is None or not run.live or chief not in run.workers.running:
        return False
    if chief in run.work.working:
        return run.work.working[chief].key == work.key
    return run.workers.members[chief].step <= work.step and not (run.commit.round and chief in run.commit.round.voted)
