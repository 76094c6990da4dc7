"""Deals the spans of the live `batches` call, and takes back those that were not used."""

from msgspec import structs

from paceline.protocol.journal import Progress
from paceline.protocol.ledger import Span
from paceline.protocol.messages import Deal
from paceline.protocol.run import Lease, Run

SHARED = ""


def lease_of(run: Run, worker: str) -> Lease | None:
    return run.leases.get(SHARED if run.lockstep else worker)


def deal_slices(run: Run, workers: list[str]) -> dict[str, Deal]:
    """One global batch, as a slice for each of `workers`; nothing if the data is used up."""
    assert run.reading is not None
    span = run.ledger.take(run.reading.batch_size)
    if span is None:
        return {}
    lease = run.leases[SHARED] = Lease(run.number(), span, workers)
    upcoming = run.ledger.peek(run.reading.batch_size, run.reading.lookahead)
    return {worker: Deal(lease.number, span, part, len(workers), upcoming) for part, worker in enumerate(workers)}


def deal_whole(run: Run, worker: str) -> Deal | None:
    """A span for `worker` alone, and more that it may prefetch."""
    assert run.reading is not None and run.terms.mode.quorum is not None
    size = -(-run.reading.batch_size // run.terms.mode.quorum)
    queue = run.reserved.setdefault(worker, [])
    while len(queue) <= run.reading.lookahead and (span := run.ledger.take(size)):
        queue.append(span)
    if not queue:
        longest = max(run.reserved.values(), key=len)
        if not longest:
            return None
        queue.append(longest.pop())
    lease = run.leases[worker] = Lease(run.number(), queue.pop(0), [worker])
    return Deal(lease.number, lease.span, upcoming=queue.copy())


def use_up(run: Run, worker: str) -> None:
    del run.leases[SHARED if run.lockstep else worker]


def let_pass(run: Run, worker: str, number: int) -> None:
    """A worker skipped its batch. The span is used up once all its holders have."""
    lease = lease_of(run, worker)
    if lease and lease.number == number:
        lease.passed[worker] = None
        if len(lease.passed) == len(lease.holders):
            use_up(run, worker)


def cancel(run: Run, holder: str) -> None:
    if lease := run.leases.pop(holder, None):
        run.ledger.give_back(lease.span)


def release(run: Run, worker: str) -> None:
    """Takes back all that `worker` holds. In lockstep, the whole batch will be dealt again."""
    shared = run.leases.get(SHARED)
    if shared and worker in shared.holders and worker not in shared.passed:
        cancel(run, SHARED)
    cancel(run, worker)
    for span in run.reserved.pop(worker, []):
        run.ledger.give_back(span)


def release_all(run: Run) -> None:
    cancel(run, SHARED)
    for worker in [*run.leases, *run.reserved]:
        release(run, worker)


def end_epoch(run: Run, epoch: int, length: int) -> None:
    def exists(span: Span) -> bool:
        return span.epoch != epoch or span.start < length

    run.leases = {holder: lease for holder, lease in run.leases.items() if exists(lease.span)}
    run.reserved = {worker: list(filter(exists, spans)) for worker, spans in run.reserved.items()}
    run.ledger.end_epoch(epoch, length)


def settled_progress(run: Run) -> Progress:
    """A copy of the progress, in which whatever is not committed counts as still to be done."""
    now = run.progress
    calls = now.calls.copy()
    if calls:
        ledger = run.ledger.copy()
        for span in [lease.span for lease in run.leases.values()]:
            ledger.give_back(span)
        for spans in run.reserved.values():
            for span in spans:
                ledger.give_back(span)
        calls[-1] = structs.replace(calls[-1], ledger=ledger)
    return structs.replace(now, calls=calls, loops=now.loops.copy(), results=now.results.copy())
