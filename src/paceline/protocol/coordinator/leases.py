"""Assigns the spans of the live `batches` call, and takes back those that were not used."""

from itertools import accumulate, cycle, islice

from msgspec import structs

from paceline.protocol.coordinator import balance
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.state import Lease
from paceline.protocol.journal import Call
from paceline.protocol.ledger import Span
from paceline.protocol.messages import Assignment

SHARED = ""
"""The key of the lease that all workers hold together."""


def lease_of(run: Run, worker: str) -> Lease | None:
    """The lease that `worker` trains on: the shared one, or its own."""
    return run.data.leases.get(SHARED if run.shares_batches else worker)


def assign(run: Run, workers: list[str]) -> dict[str, Assignment]:
    """An assignment for each of `workers`, as far as the data goes."""
    assignments = _assign(run, workers)
    if assignments and (bookmarks := run.ledger.bookmarks):
        for assignment in assignments.values():
            span = assignment.span
            assignment.bookmark = bookmarks.get(run.ledger.serial(span) if run.by_files else span.epoch, b"")
    return assignments


def keep_bookmark(run: Run, worker: str, number: int, epoch: int, bookmark: bytes) -> None:
    """From a worker that has read for lease `number`. It is true whether or not that gradient comes to count."""
    lease = lease_of(run, worker)
    if lease and lease.number == number:
        if run.by_files:
            run.ledger.bookmarks[run.ledger.serial(lease.spans[0])] = bookmark
        else:
            run.ledger.bookmarks = {epoch: bookmark}


def _assign(run: Run, workers: list[str]) -> dict[str, Assignment]:
    if run.shares_batches:
        return _assign_slices(run, workers)
    if run.by_files:
        return _assign_files(run, workers)
    if run.spec.mode.is_local:
        return _assign_periods(run, workers)
    return {worker: assignment for worker in workers if (assignment := _assign_span(run, worker))}


def _assign_files(run: Run, workers: list[str]) -> dict[str, Assignment]:
    """Each goes on in the file that it has. In lockstep, those that have one make up the batch between them.

    The share of a dead worker is left out, so that no survivor needs more memory.
    """
    assert run.data.spec is not None
    mode = run.spec.mode
    ledger = run.ledger
    for worker in workers:
        if spans := run.data.reserved.pop(worker, None) or list(filter(None, [ledger.take(1)])):
            run.data.leases[worker] = Lease(run.number(), spans, {worker: None})
    leases = {worker: run.data.leases[worker] for worker in workers if worker in run.data.leases}
    parts = 1 if mode.is_local else mode.quorum or len(leases) + run.data.slices - len(run.workers.admitted)
    return {
        worker: Assignment(
            lease.number,
            lease.spans[0],
            offset=ledger.within.get(ledger.serial(lease.spans[0]), 0),
            size=max((run.data.spec.batch_size + parts - 1 - part % parts) // parts, 1),
        )
        for part, (worker, lease) in enumerate(leases.items())
    }


def _assign_periods(run: Run, workers: list[str]) -> dict[str, Assignment]:
    """A batch for each local step, assigned in turns so that the end of the data is shared evenly."""
    assert run.data.spec is not None and run.spec.mode.period is not None
    batches: dict[str, list[Span]] = {}
    for worker in islice(cycle(workers), run.spec.mode.period * len(workers)):
        if (span := run.ledger.take(run.data.spec.batch_size)) is None:
            break
        batches.setdefault(worker, []).append(span)
    for worker, spans in batches.items():
        run.data.leases[worker] = Lease(run.number(), spans, {worker: None})
    return {
        worker: Assignment(run.data.leases[worker].number, spans[0], more=spans[1:])
        for worker, spans in batches.items()
    }


def _assign_slices(run: Run, workers: list[str]) -> dict[str, Assignment]:
    """One global batch, whose slices `workers` carry in their order."""
    assert run.data.spec is not None
    if (taken := run.ledger.take_batch(run.data.spec.batch_size)) is None:
        return {}
    (span, done), slices = taken, run.slices
    counts, portions = balance.counts(run, workers), balance.portions(run, workers)
    lease = Lease(run.number(), [span], dict.fromkeys(workers), done=done, is_resized=any(portions))
    run.data.leases[SHARED] = lease
    upcoming = run.ledger.peek(run.data.spec.batch_size, run.data.spec.lookahead)
    carriers = _rotated(run, workers, span)
    return {
        worker: Assignment(
            lease.number, span, first, slices, upcoming, portion=portion, carries=count,
            in_turns=slices > len(workers), done=done,
        )
        for worker, first, count, portion in zip(carriers, accumulate([0, *counts]), counts, portions, strict=False)
    }  # fmt: skip


def _rotated(run: Run, workers: list[str], span: Span) -> list[str]:
    """For a batch that is being checked, a later worker in each one's place. Under Hybrid that is one of its twins."""
    recheck, size, members = run.guards.recheck, run.spec.mode.group_size or 1, run.workers.members
    if recheck is None or not recheck.rotation or recheck.span != span:
        return workers
    ordered = sorted(workers, key=lambda worker: members[worker].index)
    shift = recheck.rotation * size % len(ordered)
    later = dict(zip(ordered, ordered[shift:] + ordered[:shift], strict=True))
    return [later[worker] for worker in workers]


def _assign_span(run: Run, worker: str) -> Assignment | None:
    """A span for `worker` alone, and more that it may prefetch."""
    assert run.data.spec is not None and run.spec.mode.quorum is not None
    size = -(-run.data.spec.batch_size // run.spec.mode.quorum)
    queue = run.data.reserved.pop(worker, [])
    while len(queue) <= run.data.spec.lookahead and (span := run.ledger.take(size)):
        queue.append(span)
    if not queue:
        if not run.data.reserved:
            return None
        slowest, spans = next(iter(run.data.reserved.items()))  # They are in the order of their last assignments.
        queue.append(spans.pop())
        if not spans:
            del run.data.reserved[slowest]
    lease = run.data.leases[worker] = Lease(run.number(), [queue.pop(0)], {worker: None})
    if queue:
        run.data.reserved[worker] = queue
    return Assignment(lease.number, lease.spans[0], upcoming=queue.copy())


def use_up(run: Run, worker: str, used: int | None = None) -> None:
    """Ends a lease as done. With `used`, only so many of its batches or examples are; the others stay to be done."""
    lease = run.data.leases.pop(SHARED if run.shares_batches else worker)
    if run.by_files:
        serial = run.ledger.serial(lease.spans[0])
        offset = run.ledger.within.pop(serial, 0)
        if used is not None:
            run.ledger.within[serial] = offset + used
            run.data.reserved[worker] = lease.spans
        else:
            run.ledger.bookmarks.pop(serial, None)
        return
    for span in [] if used is None else lease.spans[used:]:
        run.ledger.give_back(span)


def let_pass(run: Run, worker: str, number: int, used: int | None) -> None:
    """A worker skipped its batch. The span is used up once all its holders have."""
    lease = lease_of(run, worker)
    if lease and lease.number == number:
        lease.passed[worker] = None
        if len(lease.passed) == len(lease.holders):
            use_up(run, worker, used)


def cancel(run: Run, holder: str) -> None:
    """Returns the lease of `holder`, if it has one, to the ledger."""
    if lease := run.data.leases.pop(holder, None):
        for span in reversed(lease.spans):
            run.ledger.give_back(span)


def pause(run: Run, worker: str) -> None:
    """`worker` asks for a batch. It keeps its file, which it has open, and what it may have prefetched."""
    if run.by_files:
        if lease := run.data.leases.pop(worker, None):
            run.data.reserved[worker] = lease.spans
    elif run.lockstep:
        release(run, worker)
    else:
        cancel(run, worker)


def release(run: Run, worker: str) -> None:
    """Takes back all that `worker` holds. A batch that it shared will be assigned again."""
    shared = run.data.leases.get(SHARED)
    if shared and worker in shared.holders and worker not in shared.passed:
        cancel(run, SHARED)
    cancel(run, worker)
    for span in run.data.reserved.pop(worker, []):
        run.ledger.give_back(span)


def release_all(run: Run) -> None:
    """Returns every lease and every reserved span to the ledger."""
    cancel(run, SHARED)
    for worker in [*run.data.leases, *run.data.reserved]:
        release(run, worker)


def end_epoch(run: Run, epoch: int, length: int) -> None:
    """A worker has found that `epoch` has only `length` positions. Forgets the spans beyond them."""

    def exists(span: Span) -> bool:
        return span.epoch != epoch or span.start < length

    if run.data.exhausted == (epoch, length):
        return
    run.data.exhausted = (epoch, length)
    for lease in run.data.leases.values():
        lease.spans = list(filter(exists, lease.spans))
    run.data.leases = {holder: lease for holder, lease in run.data.leases.items() if lease.spans}
    run.data.reserved = {
        worker: kept for worker, spans in run.data.reserved.items() if (kept := list(filter(exists, spans)))
    }
    run.ledger.end_epoch(epoch, length)


def settled_call(run: Run) -> Call:
    """A copy of the latest call, in which whatever is not committed counts as still to be done."""
    ledger = run.ledger.copy()
    for spans in (*(lease.spans for lease in run.data.leases.values()), *run.data.reserved.values()):
        for span in spans:
            ledger.give_back(span)
    return structs.replace(run.progress.calls[-1], ledger=ledger)
