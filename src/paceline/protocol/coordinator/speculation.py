"""Lets the workers of a steady job sum their gradients early, without an order from the coordinator.

That overlaps the sum with the backward pass, and a plan builds on it. They assume that the step is like the last
of its optimizers, with the same workers and parameters. If it is not, the sum is ordered and done again.
"""

from itertools import chain

from paceline.protocol.coordinator.leases import SHARED
from paceline.protocol.coordinator.run import Run
from paceline.protocol.messages import Ready, may_be_short

_LONGEST_PAUSE = 256.0
_PATTERNS = 16


def sums_early(run: Run) -> bool:
    """False if the next sum has to wait for its order."""
    group = run.commit.group
    if not run.commit.speculation.is_on or group is None or run.workers.behind:
        return False
    lease, data = run.data.leases.get(SHARED), run.data.spec
    is_short = lease and data and data.length is not None and may_be_short(lease.spans[0], run.slices)
    return group.size == len(run.workers.admitted) and not is_short


def wanted_group(run: Run) -> int | None:
    """The group in which it is still worth waiting for the others."""
    group = run.commit.group
    return group.number if group and sums_early(run) and not has_absent_worker(run) else None


def has_absent_worker(run: Run) -> bool:
    """One that waits here may be waiting for those in the sum, as shared work does for the chief."""
    workers = run.workers
    absent = chain(workers.waiting, run.work.working, workers.reducing_stats, workers.collective_requests)
    return any(worker in workers.admitted for worker in chain(absent, run.guards.asking))


def on_ready(run: Run, ready: Ready) -> None:
    """Ends the early sums if a worker made none. After a failed one they pause, for longer each time."""
    speculation, group = run.commit.speculation, run.commit.group
    if group and ready.broken_group == group.number:
        run.commit.group = None
        speculation.pause = speculation.next_pause
        speculation.next_pause = min(2 * speculation.next_pause + 1, _LONGEST_PAUSE)
    if not ready.summed_in:
        speculation.is_on = False


def is_confirmed(run: Run, parts: dict[str, Ready], present: bytes) -> bool:
    """Whether all workers have made the same, complete sum early."""
    first, group = next(iter(parts.values())), run.commit.group
    if group is None or not (len(parts) == len(run.workers.admitted) == group.size):
        return False
    is_common = all(ready.summed_in == group.number for ready in parts.values())
    return is_common and run.commit.speculation.patterns.get(first.optimizers) == present


def on_ordered(run: Run, optimizers: tuple[int, ...], present: bytes) -> None:
    """An all-reduce has been ordered. The job is steady if it is like the one before of these optimizers."""
    speculation = run.commit.speculation
    speculation.is_steady = speculation.patterns.pop(optimizers, None) == present
    speculation.patterns = dict([*speculation.patterns.items(), (optimizers, present)][-_PATTERNS:])


def on_summed(run: Run, parts: int, was_early: bool) -> None:
    """An all-reduce of `parts` gradients has finished. Decides whether the next one may be early."""
    speculation, group = run.commit.speculation, run.commit.group
    is_full = group is not None and parts == group.size and group.may_sum_early
    speculation.is_on = is_full and speculation.is_steady and not speculation.pause
    speculation.pause = max(speculation.pause - 1, 0.0)
    note_early_sums(run, was_early)


def note_early_sums(run: Run, count: int) -> None:
    """Each one that succeeds shortens the pause after the next failure."""
    run.commit.speculation.next_pause = max(run.commit.speculation.next_pause - count / 16, 0.0)
