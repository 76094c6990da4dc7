"""Combines the numbers that the workers of one step send each other, as for SyncBatchNorm, `reduce` and `gather`."""

from paceline.protocol import messages as m
from paceline.protocol.coordinator import leases
from paceline.protocol.coordinator.run import Run


def on_request(run: Run, worker: str, request: m.AllReduceStats) -> None:
    """Makes `worker` wait for the others' numbers. One that takes no part in the step gets its own back."""
    run.workers.reducing_stats[worker] = request
    run.workers.running.pop(worker, None)
    if not run.is_current(worker) or run.workers.members[worker].is_leaving:
        release(run, worker)


def release(run: Run, worker: str) -> None:
    """Ends the wait of a worker whose gradient cannot count, if it waits."""
    if request := run.workers.reducing_stats.get(worker):
        run.answer(worker, m.ReducedStats(request.values, [worker] * (request.op == "list"), is_void=True))


def advance(run: Run) -> bool:
    """Answers once no worker is running. One that is ready or waiting by then has nothing to add."""
    asked = run.workers.reducing_stats
    if not asked or run.workers.running:
        return False
    workers = [worker for worker in run.workers.admitted if worker in asked]
    first = asked[workers[0]]
    rows = {worker: asked[worker].values for worker in workers if asked[worker].key == first.key}
    if odd := [worker for worker, row in rows.items() if len(row) != len(first.values)]:
        run.fail(
            "MismatchError",
            f"For {first.key[:200]}, {run.name(workers[0])} has {len(first.values)} numbers and {run.name(odd[0])} has "
            f"{len(rows[odd[0]])}. Make the same calls in the same order on every worker.",
        )
        return True
    if first.op == "list":
        answer = m.ReducedStats([value for row in rows.values() for value in row], list(rows))
    else:
        answer = m.ReducedStats([m.REDUCTIONS[first.op](column) for column in zip(*rows.values(), strict=True)])
    answer.is_void = first.assignment != 0 and not _is_whole(run, first.assignment)
    for worker in rows:
        run.answer(worker, answer)
    return True


def _is_whole(run: Run, assignment: int) -> bool:
    if run.plan and run.plan.lost and not run.plan.is_settled:  # The lease of a lost worker stands until then.
        return False
    lease, used = run.data.leases.get(leases.SHARED), run.data.used
    return bool((lease and lease.number == assignment) or (used and used.assignment == assignment and used.is_whole))
