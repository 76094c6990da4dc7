"""Shares an evaluation, a prediction or a save among the workers that ask for it. It is a queue, not a barrier."""

from bisect import insort

from paceline.protocol.coordinator import predictions
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.state import SharedJob
from paceline.protocol.messages import Answer, Merge, Predict, Result, Work, WorkItem

_MERGE = -1
_RECENT_RESULTS = 64


def on_work(run: Run, worker: str, work: Work) -> None:
    """Records the piece or the result that `worker` brings, and queues it for its next answer."""
    job = run.work.jobs.get(work.key)
    if isinstance(work, Predict):
        predictions.on_predict(run, worker, work)
        if work.result is not None:
            run.work.predictions.pop(work.key, None)
            _record(run, work, work.result, own_copy=False)
    else:
        run.work.queues.put(worker, work.key, work.version, work.step, worker in run.workers.admitted, work.chief_first)
        if job and worker in job.taken:
            _record_progress(run, job, worker, work)
    run.work.working[worker] = work


def _record_progress(run: Run, job: SharedJob, worker: str, work: Work) -> None:
    if work.pieces is not None:
        job.pieces = work.pieces if job.pieces is None else min(job.pieces, work.pieces)
    if work.finished:
        job.states[work.finished[0]] = work.finished[1]
    _take_back(job, worker)
    if work.result is not None:
        del run.work.jobs[work.key]
        _record(run, work, work.result, job.own_copy)


def _take_back(job: SharedJob, worker: str) -> None:
    piece = job.taken.pop(worker, _MERGE)
    if piece != _MERGE and piece not in job.states:
        insort(job.returned, piece)


def is_merging(run: Run, worker: str) -> bool:
    """Then it may run the script's own code, as for `once`, which may call the session in turn."""
    return any(job.taken.get(worker) == _MERGE for job in run.work.jobs.values())


def release(run: Run, worker: str) -> None:
    """Puts back the piece of a worker that died or gave up."""
    run.stop_working(worker)
    predictions.release(run, worker)
    for key, job in list(run.work.jobs.items()):
        _take_back(job, worker)
        if not job.taken and not any(work.key == key for work in run.work.working.values()):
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
    run.work.outcomes += 1
    run.work.recent_results[work.key] = (result, own_copy)
    if len(run.work.recent_results) > _RECENT_RESULTS:
        del run.work.recent_results[next(iter(run.work.recent_results))]


def _answer(run: Run, worker: str, work: Work) -> Answer | None:
    if work.key in run.work.recent_results:
        value, own_copy = run.work.recent_results[work.key]
        return Result(value, replayed=work.version is None and worker not in run.workers.admitted, own_copy=own_copy)
    if work.key in run.progress.results:
        return Result(run.progress.results[work.key], replayed=True)
    job = run.work.jobs.get(work.key)
    if work.version is None:
        return None if job and job.taken and worker not in run.workers.admitted else WorkItem(None)
    if isinstance(work, Predict):
        if run.live and worker in run.topology.outside:  # It can make no piece, and has to wait for the model.
            return WorkItem(None)
        if prediction := run.work.predictions.get(work.key):
            return predictions.answer(prediction, worker, work)
        return None if worker != run.chief and _chief_may_come(run, work) else predictions.begin(run, worker, work)
    if job is None or (job.version != work.version and not _has_workers(run, work.key, job)):
        own_copy = work.chief_first and worker != run.chief
        if own_copy and _chief_may_come(run, work):
            return None
        job = run.work.jobs[work.key] = SharedJob(work.version, work.pieces, own_copy)
    if job.version != work.version or (len(job.taken) == 1 and _MERGE in job.taken.values()):
        return None
    piece = job.returned[0] if job.returned else job.issued
    if job.pieces is None or piece < job.pieces:
        del job.returned[:1]
        job.taken[worker] = piece
        job.issued = max(job.issued, piece + 1)
        return WorkItem(piece)
    if job.taken:
        return None
    job.taken[worker] = _MERGE
    return Merge([job.states[number] for number in range(job.pieces)])


def _has_workers(run: Run, key: str, job: SharedJob) -> bool:
    return bool(job.taken) or any(w.key == key and w.version == job.version for w in run.work.working.values())


def _chief_may_come(run: Run, work: Work) -> bool:
    """The chief is still running its script, and has not gone past the step of this request."""
    chief = run.chief
    if chief is None or not run.live or chief not in run.workers.running:
        return False
    if chief in run.work.working and run.work.working[chief].key == work.key:
        return True
    # It may be asking for other work, such as the one before, whose result it is about to get.
    return run.workers.members[chief].step <= work.step and not (run.commit.round and chief in run.commit.round.voted)
