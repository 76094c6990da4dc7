"""Holds workers to the same data: in which of the journal's calls they read it, each ready batch, and each order.

A call on new data comes after all others. The first worker to ask decides that for the job, so that all workers, and
one that is restarted, come to the same call.
"""

from paceline.protocol import messages as m
from paceline.protocol.coordinator import leases
from paceline.protocol.coordinator.run import Run
from paceline.protocol.journal import ANY_LENGTH_MARK, Call, Finding, same_data
from paceline.protocol.step import WHOLE_ORDER, BatchSample

_REMEMBERED_BATCHES = 64


def on_resume(run: Run, request: m.Resume) -> m.ResumeAt:
    """Nothing is decided on data that differs, until the worker has made sure that it does."""
    calls, decided = run.progress.calls, run.data.calls_before
    before = decided.get(request.calls)
    if request.only_asks:
        if before is None:
            before = max(request.calls, len(calls) - 1) if request.goes_on else request.calls
        return m.ResumeAt(before, signature=calls[before].signature if before < len(calls) else "")
    if before is None:
        before = _after_the_latest(calls, request) if request.goes_on else _in_its_place(run, request)
    finding = _finding(run, request, before)
    if request.is_sure or finding in (None, "known"):
        decided[request.calls] = before
        if before == len(calls) - 1 and finding == "known" and not calls[-1].marks:
            calls[-1].marks = request.marks  # So that the launch after this one can tell.
    return m.ResumeAt(before, finding)


def compare_batches(run: Run, worker: str, ready: m.Ready) -> bool:
    """Fails the session, and gives False, if another worker has read another batch at the same position.

    Bookmarks among the samples go into the ledger.
    """
    seen, index = run.data.batches, run.workers.members[worker].index
    for sample in ready.samples[:_REMEMBERED_BATCHES]:
        if sample.bookmark:
            leases.keep_bookmark(run, worker, ready.assignment, sample.epoch, sample.bookmark)
            continue
        key = f"{ready.point.call} {sample.epoch} {sample.position}"
        other, digest = seen.setdefault(key, (index, sample.digest))
        if other == index:  # It has read the epoch again, and warns by itself.
            seen[key] = (index, sample.digest)
        elif digest != sample.digest:
            text = _difference(sample, f"worker {other} and worker {index}")
            run.fail("MismatchError", run.data.spec.advised(text) if run.data.spec else text)
            return False
        if len(seen) > _REMEMBERED_BATCHES:
            del seen[next(iter(seen))]
    return True


def _difference(sample: BatchSample, workers: str) -> str:
    if sample.position == WHOLE_ORDER:
        return (
            f"The sampler's order of epoch {sample.epoch} differs between {workers}, so some examples would be seen "
            "twice and others never. Let it follow from `set_epoch` and from generators that are global or the "
            "sampler's attributes, which Paceline seeds; and not from the rank, the clock or a worker's own results."
        )
    return (
        f"Ready batch {sample.position} of epoch {sample.epoch} differs between {workers}, so some examples would be "
        "seen twice and others never. Give every worker the same batches: shuffle and augment with the global "
        "generators of random, NumPy or PyTorch, which Paceline seeds; in tf.data, give shuffle() a seed and "
        "reshuffle_each_iteration=False."
    )


def _after_the_latest(calls: list[Call], request: m.Resume) -> int:
    goes_on = bool(calls) and calls[-1].signature == request.signature and same_data(calls[-1].marks, request.marks)
    return max(request.calls, len(calls) - goes_on)


def _in_its_place(run: Run, request: m.Resume) -> int:
    """Among the calls that earlier launches made at this point of the script."""
    calls = run.progress.calls
    earlier = [
        before
        for before in range(request.calls, len(calls))
        if request.calls in (before, calls[before].follows) and calls[before].signature == request.signature
    ]
    if not earlier:
        is_other = request.calls < len(calls) and not same_data(calls[request.calls].marks, request.marks)
        is_new = is_other and ANY_LENGTH_MARK in request.marks
        return len(calls) if is_new and run.live and run.data.spec is None else request.calls
    if same := [before for before in earlier if same_data(calls[before].marks, request.marks)]:
        return same[-1]
    is_new = _is_finished(run) or not _may_be_made(calls, earlier[-1])
    return len(calls) if is_new and run.live and run.data.spec is None else earlier[-1]


def _may_be_made(calls: list[Call], before: int) -> bool:
    """Whether a call is done, on data that changes from call to call. If the model makes it, any replay's differs."""
    call = calls[before]
    if not same_data(call.marks, calls[-1].marks):
        return True
    previous = calls[before - 1] if before and call.follows is None else call
    return call.ledger.empty and previous.signature == call.signature and not same_data(previous.marks, call.marks)


def _finding(run: Run, request: m.Resume, before: int) -> Finding | None:
    calls = run.progress.calls
    if before >= len(calls):
        if before == request.calls:
            return None
        return "new" if request.goes_on or _is_finished(run) else "replaces"
    if run.stopped or calls[before].signature != request.signature:
        return None
    if not same_data(calls[before].marks, request.marks):
        return "changed"
    return "known" if run.data.spec is None and (_is_finished(run) or before == len(calls) - 1) else None


def _is_finished(run: Run) -> bool:
    return run.progress.finished_at == run.progress.step
