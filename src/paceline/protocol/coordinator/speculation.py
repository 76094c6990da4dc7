"""Lets the workers of a steady job sum their gradients before they are told to.

That overlaps the sum with the backward pass, and saves a round trip. They assume that the step is like
the last: the same workers, parameters and total weight. A wrong weight is made good by the update's
scale. After any other wrong assumption, the sum is ordered and done again.
"""

from itertools import chain

from paceline.protocol.coordinator.leases import SHARED
from paceline.protocol.coordinator.run import Run
from paceline.protocol.messages import FAILED, Ready

_LONGEST_PAUSE = 256.0


def weight_to_assume(run: Run) -> float:
    """The total weight to assume; 0 if the next sum has to wait for its order."""
    weight = run.commit.speculation.weight
    group = run.commit.group
    if not weight or group is None or run.workers.behind or group.size != len(run.workers.admitted):
        return 0.0
    lease = run.data.leases.get(SHARED)
    if lease and run.data.spec and run.data.spec.length is not None:
        span = lease.spans[0]
        if span.stop - span.start < 2 * run.slices:  # Some may have no slice.
            return 0.0
    return weight


def wanted_group(run: Run) -> int | None:
    """The group in which it is still worth waiting for the others."""
    group, workers = run.commit.group, run.workers
    absent = chain(workers.waiting, run.work.working)  # Shared work may be waiting for the chief, which is in the sum.
    if group is None or not weight_to_assume(run) or any(worker in workers.admitted for worker in absent):
        return None
    return group.number


def on_ready(run: Run, ready: Ready) -> None:
    """Stops speculating if a worker did not. After a failed attempt it pauses, for longer each time."""
    speculation = run.commit.speculation
    if ready.assumed_weight == FAILED and run.commit.group:
        run.commit.group = None  # It has operations that will never end.
        speculation.pause = speculation.next_pause
        speculation.next_pause = min(2 * speculation.next_pause + 1, _LONGEST_PAUSE)
    if ready.assumed_weight <= 0:
        speculation.weight = 0.0


def confirmed_weight(run: Run, parts: dict[str, Ready], present: bytes) -> float:
    """The weight that the workers assumed, if all made the same, complete speculative sum; else 0."""
    first = next(iter(parts.values()))
    group = run.commit.group
    if first.assumed_weight <= 0 or group is None or not (len(parts) == len(run.workers.admitted) == group.size):
        return 0.0
    is_common = all(
        (ready.assumed_weight, ready.group) == (first.assumed_weight, group.number) for ready in parts.values()
    )
    return first.assumed_weight if is_common and run.commit.speculation.pattern == (first.optimizers, present) else 0.0


def on_ordered(run: Run, optimizers: tuple[int, ...], present: bytes) -> None:
    """An all-reduce has been ordered. The job is steady if it is like the one before."""
    speculation = run.commit.speculation
    speculation.is_steady = speculation.pattern == (optimizers, present)
    speculation.pattern = (optimizers, present)


def on_summed(run: Run, parts: int, weight: float, was_speculative: bool) -> None:
    """An all-reduce of `parts` gradients has finished. Decides whether the next one may be speculative."""
    speculation, group = run.commit.speculation, run.commit.group
    mode = run.spec.mode
    is_full = group is not None and 1 < parts == group.size and not (mode.is_local or mode.is_sharded)
    speculation.weight = weight if is_full and speculation.is_steady and not speculation.pause else 0.0
    speculation.pause = max(speculation.pause - 1, 0.0)
    speculation.next_pause = max(speculation.next_pause - was_speculative / 16, 0.0)
