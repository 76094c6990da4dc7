"""Compares the workers' whole weights: before a checkpoint, and when a step gives cause. `divergence` acts on it.

Once all current workers wait, for whatever reason, each is told to hash its weights. They ask again afterwards.
"""

from paceline.protocol import messages as m
from paceline.protocol.coordinator import divergence
from paceline.protocol.coordinator.guard_state import Comparison
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.servers import Servers


def begin_at_gradients(run: Run, parts: dict[str, m.Ready], suspects: list[str]) -> bool:
    """If the gradients' samples of the weights differ, or one is suspect, as it would be after a flipped bit."""
    guards, now = run.guards, (run.recovery.history, run.progress.step)
    if len(parts) < 2 or not run.spec.mode.slices_batches or guards.compared == now or guards.comparison:
        return False
    is_unequal = m.merged_samples([ready.weight_sample for ready in parts.values()]) is None
    if not (suspects or is_unequal) or divergence.is_tolerated(run):
        return False
    guards.compared = now
    guards.comparison = Comparison(run.number(), is_at_gradients=True, suspects=suspects)
    _ask(run, guards.comparison, list(parts))
    return True


def on_compare(run: Run, worker: str, request: m.Compare) -> None:
    """`worker` waits until its weights have been compared, if they can be."""
    run.guards.asking[worker] = request


def on_hashes(run: Run, worker: str, hashes: m.WeightHashes) -> None:
    """Its worker waits for the others', unless the comparison has gone on without it."""
    comparison = run.guards.comparison
    if comparison and comparison.number == hashes.comparison and worker in comparison.awaited:
        del comparison.awaited[worker]
        comparison.hashes[worker] = hashes
    else:
        run.answer(worker, m.Compared())


def drop(run: Run, worker: str) -> None:
    """It is lost, or has made some other request."""
    run.guards.asking.pop(worker, None)
    if comparison := run.guards.comparison:
        comparison.awaited.pop(worker, None)
        comparison.hashes.pop(worker, None)


def on_overdue(run: Run, number: int) -> None:
    """A worker that hangs must not keep the others from saving."""
    if (comparison := run.guards.comparison) and comparison.number == number:
        comparison.is_overdue, comparison.awaited = True, {}


def advance(run: Run, servers: Servers) -> bool:
    """Begins or ends a comparison if it can, and says whether it did."""
    guards, comparison = run.guards, run.guards.comparison
    if comparison and comparison.has_begun:
        if not comparison.awaited:
            _conclude(run, servers, comparison)
        return not comparison.awaited or guards.comparison is None
    if not guards.asking:
        guards.comparison = None
        return False
    comparison = guards.comparison = comparison or Comparison(run.number())
    is_possible = run.recovery.initialized and (run.topology.is_connected or not run.spec.mode.is_sharded)
    if hopeless := [worker for worker in guards.asking if not (is_possible and run.is_current(worker))]:
        return _release(run, hopeless)
    if not comparison.is_overdue and sum(map(len, run.unanswered)) < len(run.workers.admitted) - len(
        run.workers.behind
    ):
        return False
    current = [worker for worker in run.workers.admitted if run.is_current(worker)]
    present = [] if run.commit.round or run.recovery.transfer else list(filter(run.is_idle, current))
    if len(present) < len(current) and not comparison.is_overdue:
        return False
    if len(present) < 2:
        if len(current) > 1:
            text = f"The checkpoint of step {run.progress.step} was not compared with another worker's weights"
            run.alert("unchecked", None, f"{text}, since no other came to a call of its session in time.")
        return _release(run, list(guards.asking))
    comparison.is_aligned = _are_aligned(run, present)
    _ask(run, comparison, present)
    return True


def _release(run: Run, workers: list[str]) -> bool:
    for worker in workers:
        run.answer(worker, m.Compared())
    return True


def _are_aligned(run: Run, workers: list[str]) -> bool:
    """Whether the others have come to the same save, or wait between the same two steps."""
    asking, members = run.guards.asking, run.workers.members
    points = {members[worker].point for worker in workers}
    if len(points) > 1:
        return False
    is_between_steps = all(request.is_between_steps for request in asking.values())
    if m.END in points or (is_between_steps and not points.pop().after):
        return all(worker in asking or worker in run.workers.waiting for worker in workers)
    shared = run.work.jobs
    return all(w in asking or (w in run.work.working and run.work.working[w].key in shared) for w in workers)


def _ask(run: Run, comparison: Comparison, workers: list[str]) -> None:
    comparison.has_begun, comparison.awaited, comparison.hashes = True, dict.fromkeys(workers), {}
    for worker in workers:
        run.answer(worker, m.HashWeights(comparison.number, comparison.is_detailed))


def _conclude(run: Run, servers: Servers, comparison: Comparison) -> None:
    hashes = {worker: comparison.hashes[worker] for worker in run.workers.admitted if worker in comparison.hashes}
    differences = divergence.find(hashes) if run.recovery.initialized else {}
    if differences and not comparison.is_detailed:
        comparison.is_detailed, comparison.number = True, run.number()
        _ask(run, comparison, list(comparison.hashes))
        return
    void = divergence.resolve(run, servers, comparison, differences) if differences else []
    if run.live:  # Otherwise they have been told of the failure.
        for worker in comparison.hashes:
            run.answer(worker, m.Compared(worker in void))
    run.guards.comparison = None
