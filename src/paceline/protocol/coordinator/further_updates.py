"""Makes every update on a shared batch cover all of it, where a script makes several, as a GAN does.

The first update uses the batch up, since nobody knows yet whether another follows. If one does, and a slice is
missing by then, the batch goes back to the ledger with the number of updates that stand.
"""

from paceline.protocol.coordinator import leases
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.state import UsedBatch
from paceline.protocol.messages import Next, Ready


def on_decided(run: Run, parts: dict[str, Ready]) -> None:
    """Counts an update on its batch, before any lease is used up."""
    first = next(iter(parts.values()))
    if first.assignment and (lease := run.data.leases.get(leases.SHARED)):
        run.data.used = UsedBatch(lease.number, lease.spans[0], lease.done + 1, dict.fromkeys(parts))
    elif first.further and (used := _used(run, first.further.assignment)):
        used.done += 1
        run.data.has_further_updates = True


def lacks_slices(run: Run, ready: Ready) -> bool:
    """Whether this is a further update on a batch that the workers no longer have whole."""
    used = _used(run, ready.further.assignment) if ready.further else None
    return used is not None and not used.is_whole


def on_next(run: Run, worker: str, request: Next) -> None:
    """A worker that asks for a batch is done with the last, unless it says otherwise."""
    if request.unfinished:
        give_back(run, worker, request.unfinished)
    elif request.wants == "batch" and (used := run.data.used) and worker in used.holders:
        used.is_over = True


def give_back(run: Run, worker: str, assignment: int) -> None:
    """`worker` could not make a further update, so the batch comes again, before the one that was to follow."""
    used = _used(run, assignment)
    if used and worker in used.holders and not used.is_returned and run.commit.round is None:
        used.is_whole, used.is_returned = False, True
        leases.cancel(run, leases.SHARED)
        run.ledger.give_back_unfinished(used.span, used.done)


def on_loss(run: Run, worker: str) -> None:
    """Only a surviving holder can tell whether an update is missing. Without one, the script has to look again."""
    if (used := run.data.used) and worker in used.holders:
        if len(used.holders) == 1 and run.data.has_further_updates and not used.is_over:
            give_back(run, worker, used.assignment)
        del used.holders[worker]
        used.is_whole = False


def _used(run: Run, assignment: int) -> UsedBatch | None:
    return run.data.used if run.data.used and run.data.used.assignment == assignment else None
