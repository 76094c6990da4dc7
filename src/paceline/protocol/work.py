"""Shares an evaluation, a prediction or a save among the workers that ask for it. It is a queue, not a barrier."""

from bisect import insort

from paceline.protocol import streams
from paceline.protocol.messages import Answer, Merge, Piece, Result, Stream, Work
from paceline.protocol.run import Run, Task

_MERGE = -1
_RECENT_RESULTS = 64


def on_work(run: Run, worker: str, work: Work) -> None:
    task = run.tasks.get(work.key)
    if isinstance(work, Stream):
        streams.on_stream(run, worker, work)
        if work.result is not None:
            run.flows.pop(work.key, None)
            _record(run, work, work.result, own_copy=False)
    else:
        run.work_queues.put(worker, work.key, work.version, work.step, worker in run.members, work.chief_first)
        if task and worker in task.taken:
            _take_note(run, task, worker, work)
    run.working[worker] = work


def _take_note(run: Run, task: Task, worker: str, work: Work) -> None:
    if work.pieces is not None:
        task.pieces = work.pieces if task.pieces is None else min(task.pieces, work.pieces)
    if work.finished:
        task.states[work.finished[0]] = work.finished[1]
    _take_back(task, worker)
    if work.result is not None:
        del run.tasks[work.key]
        _record(run, work, work.result, task.own_copy)


def _take_back(task: Task, worker: str) -> None:
    piece = task.taken.pop(worker, _MERGE)
    if piece != _MERGE and piece not in task.states:
        insort(task.returned, piece)


def release(run: Run, worker: str) -> None:
    """Puts back the piece of a worker that died or gave up."""
    run.stop_working(worker)
    streams.release(run, worker)
    for key, task in list(run.tasks.items()):
        _take_back(task, worker)
        if not task.taken and not any(work.key == key for work in run.working.values()):
            del run.tasks[key]


def advance(run: Run) -> bool:
    """Answers the heads of the queues if it can, and says whether it did. The chief need not queue."""
    if not run.working:
        return False
    answered = False
    for worker in (*run.work_queues.heads(), run.chief):
        if worker in run.working and (answer := _answer(run, worker, run.working[worker])):
            run.answer(worker, answer)
            answered = True
    return answered


def _record(run: Run, work: Work, result: bytes, own_copy: bool) -> None:
    if work.lasting:
        run.progress.results[work.key] = result
    run.recent_results[work.key] = (result, own_copy)
    if len(run.recent_results) > _RECENT_RESULTS:
        del run.recent_results[next(iter(run.recent_results))]


def _answer(run: Run, worker: str, work: Work) -> Answer | None:
    if work.key in run.recent_results:
        value, own_copy = run.recent_results[work.key]
        return Result(value, replayed=work.version is None and worker not in run.members, own_copy=own_copy)
    if work.key in run.progress.results:
        return Result(run.progress.results[work.key], replayed=True)
    task = run.tasks.get(work.key)
    if work.version is None:
        return None if task and task.taken and worker not in run.members else Piece(None)
    if isinstance(work, Stream):
        if flow := run.flows.get(work.key):
            return streams.answer(flow, worker, work)
        return None if worker != run.chief and _chief_may_come(run, work) else streams.begin(run, worker, work)
    if task is None or (task.version != work.version and not _is_attended(run, work.key, task)):
        own_copy = work.chief_first and worker != run.chief
        if own_copy and _chief_may_come(run, work):
            return None
        task = run.tasks[work.key] = Task(work.version, work.pieces, own_copy)
    if task.version != work.version or (len(task.taken) == 1 and _MERGE in task.taken.values()):
        return None
    piece = task.returned[0] if task.returned else task.issued
    if task.pieces is None or piece < task.pieces:
        del task.returned[:1]
        task.taken[worker], task.issued = piece, max(task.issued, piece + 1)
        return Piece(piece)
    if task.taken:
        return None
    task.taken[worker] = _MERGE
    return Merge([task.states[number] for number in range(task.pieces)])


def _is_attended(run: Run, key: str, task: Task) -> bool:
    return bool(task.taken) or any(w.key == key and w.version == task.version for w in run.working.values())


def _chief_may_come(run: Run, work: Work) -> bool:
    """The chief is still running its script, and has not gone past the step of this request."""
    chief = run.chief
    if chief is None or not run.live or chief not in run.running:
        return False
    if chief in run.working:
        return run.working[chief].key == work.key
    return run.seats[chief].step <= work.step and not (run.round and chief in run.round.voted)
