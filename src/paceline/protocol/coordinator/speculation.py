"""Lets the workers of a steady job sum their gradients before they are told to.

That overlaps the sum with the backward pass, and saves a round trip. They guess that the step is like
the last: the same workers, parameters and total weight. A wrong weight is made good by the update's
scale. After any other wrong guess, the sum is ordered and done again.
"""

from paceline.protocol.coordinator.leases import SHARED
from paceline.protocol.coordinator.run import Run
from paceline.protocol.messages import FAILED, Ready

_LONGEST_PAUSE = 256.0


def guess(run: Run) -> float:
    """The total weight to assume; 0 if the next sum has to wait for its order."""
    if (
        not run.commit.speculation.weight
        or run.commit.group is None
        or run.workers.behind
        or run.commit.group.size != len(run.workers.admitted)
    ):
        return 0.0
    lease = run.data.leases.get(SHARED)
    if lease and run.data.spec and run.data.spec.length is not None:
        span = lease.spans[0]
        if span.stop - span.start < 2 * len(lease.holders):  # Some will have no slice.
            return 0.0
    return run.commit.speculation.weight


def wanted_group(run: Run) -> int | None:
    """The group in which it is still worth waiting for the others."""
    if (
        run.commit.group is None
        or not guess(run)
        or any(worker in run.workers.admitted for worker in run.workers.waiting)
    ):
        return None
    return run.commit.group.number


def on_ready(run: Run, ready: Ready) -> None:
    ahead = run.commit.speculation
    if ready.assumed_weight == FAILED and run.commit.group:
        run.commit.group = None  # It has operations that will never end.
        ahead.pause, ahead.next_pause = ahead.next_pause, min(2 * ahead.next_pause + 1, _LONGEST_PAUSE)
    if ready.assumed_weight <= 0:
        ahead.weight = 0.0


def guessed_weight(run: Run, parts: dict[str, Ready], present: bytes) -> float:
    """What every worker's sum is over, if all have the right one; else 0."""
    first, group = next(iter(parts.values())), run.commit.group
    if first.assumed_weight <= 0 or group is None or not (len(parts) == len(run.workers.admitted) == group.size):
        return 0.0
    is_common = all(
        (ready.assumed_weight, ready.group) == (first.assumed_weight, group.number) for ready in parts.values()
    )
    return first.assumed_weight if is_common and run.commit.speculation.pattern == (first.optimizers, present) else 0.0


def on_ordered(run: Run, optimizers: tuple[int, ...], present: bytes) -> None:
    run.commit.speculation.is_steady, run.commit.speculation.pattern = (
        run.commit.speculation.pattern == (optimizers, present),
        (optimizers, present),
    )


def on_summed(run: Run, parts: int, weight: float, was_ahead: bool) -> None:
    ahead, mode = run.commit.speculation, run.spec.mode
    is_full = run.commit.group is not None and 1 < parts == run.commit.group.size and not (mode.period or mode.ranks)
    ahead.weight = weight if is_full and ahead.is_steady and not ahead.pause else 0.0
    ahead.pause, ahead.next_pause = max(ahead.pause - 1, 0.0), max(ahead.next_pause - was_ahead / 16, 0.0)
