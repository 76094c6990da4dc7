"""Has a suspect gradient computed again by other workers, before it can count, and finds out who was wrong.

The first attempt and the one that is applied deal the slices as usual. So a batch that is merely unusual gives the
update that it would have given without the check, to the last bit.
"""

import math
from itertools import combinations

from paceline.protocol import messages as m
from paceline.protocol.coordinator import leases
from paceline.protocol.coordinator.guard_state import Computation, Recheck
from paceline.protocol.coordinator.run import Run
from paceline.protocol.outliers import describe_norm, is_suspect, is_unusual, own_norm

MAX_STRIKES = 3
TOLERANCE = 0.05
"""Between the norms of two computations, which may be on different kinds of device."""
_ROTATIONS = (0, 1, 0, 2, 1, 0)
"""Of each attempt, while it is not known what is right. The last is applied, whatever it gives."""

_Parts = dict[str, m.Ready]


def find(run: Run, parts: _Parts) -> list[str]:
    """The workers whose gradients are suspect."""
    doubtful = [w for w, ready in parts.items() if is_unusual(ready) or (ready.check and not ready.check.usual)]
    peers: dict[int, list[m.Ready]] = {}
    for worker in parts if doubtful else ():
        peers.setdefault(_position(run, worker), []).append(parts[worker])
    # A few peers give much the same median as all, and a large job must not take quadratic time.
    return [worker for worker in doubtful if is_suspect(parts[worker], peers[_position(run, worker)][:9])]


def must_repeat(run: Run, parts: _Parts, suspects: list[str]) -> bool:
    """Before a round of `parts`. If True, their batch is back in the ledger, and they cannot count."""
    guards = run.guards
    if not (suspects or guards.recheck):
        return False
    lease = run.data.leases.get(leases.SHARED)
    if lease is None or not all(ready.assignment and ready.check and ready.check.slices for ready in parts.values()):
        _report_unchecked(run, parts, suspects)
        return False
    batch = (len(run.progress.calls), lease.spans[0])
    if guards.recheck is None or (guards.recheck.call, guards.recheck.span) != batch:
        guards.recheck = Recheck(*batch) if suspects else None
    if guards.recheck is None:
        return False
    if not _is_settled(run, guards.recheck, parts, suspects):
        leases.cancel(run, leases.SHARED)
        return True
    guards.recheck = None
    return False


def note_outcome(run: Run, parts: _Parts, is_finite: bool) -> None:
    """Of a round that is decided, before it counts among those skipped in a row."""
    guards = run.guards
    if is_finite:
        guards.only_nonfinite = ""
        return
    wrong = [w for w, ready in parts.items() if not math.isfinite(ready.loss + (ready.own_norm or 0)) and ready.weight]
    only = run.name_and_host(wrong[0]) if len(wrong) == 1 < len(parts) and wrong[0] in run.workers.members else ""
    guards.only_nonfinite = only if only == guards.only_nonfinite or not run.commit.skipped_in_a_row else ""


def _is_settled(run: Run, recheck: Recheck, parts: _Parts, suspects: list[str]) -> bool:
    """Takes in one attempt, and says whether it may be decided. Otherwise it sets the next."""
    latest = _record(run, recheck, parts, suspects)
    groups = len({_group(run, worker) for worker in run.workers.admitted})
    doubted = {key: recheck.results[key] for key in latest if any(each.is_suspect for each in recheck.results[key])}
    right = {key: _right_result(recheck, results, groups) for key, results in doubted.items()}
    is_known = all(right.values())
    if is_known:
        _blame(run, recheck, {key: result for key, result in right.items() if result}, groups)
    is_usual_deal, attempts = recheck.rotation % groups == 0, len(recheck.sizes)
    is_last = attempts >= len(_ROTATIONS)
    if run.guards.evicted:
        recheck.rotation = 0
        return False
    if is_known and all(result and _agree(latest[key], result) for key, result in right.items()):
        # An update that will be skipped anyway need not be dealt as usual first.
        if is_usual_deal or any(not math.isfinite(latest[key].norm) for key in right):
            _report_data(run, [latest[key] for key in right if latest[key].is_suspect], groups)
            return True
    elif is_usual_deal and (is_last or (attempts > 2 and not suspects)):
        text = (
            f"A gradient of step {run.progress.step + 1} was suspect, and {attempts} computations of its batch "
            "have not shown why, since they all differ. The last one counts. Draw random numbers from PyTorch's "
            "global generator, so that a slice gives the same result on any worker."
        )
        run.alert("unchecked", None, text)
        return True
    recheck.rotation = 0 if is_known or is_last else _ROTATIONS[attempts]
    return False


def _record(run: Run, recheck: Recheck, parts: _Parts, suspects: list[str]) -> dict[str, Computation]:
    latest = {}
    for worker, ready in parts.items():
        if ready.check and (norm := own_norm(ready)) is not None:
            key = f"{_position(run, worker)} {ready.check.slices}"
            latest[key] = Computation(worker, len(recheck.sizes), norm, worker in suspects)
            recheck.results.setdefault(key, []).append(latest[key])
    recheck.sizes.append(len(latest))
    return latest


def _right_result(recheck: Recheck, results: list[Computation], groups: int) -> Computation | None:
    """One that two workers agree on. Without a third worker to ask, one that is usual and can be repeated."""
    agreeing = [(a, b) for a, b in combinations(results, 2) if _agree(a, b)]
    if confirmed := [b for a, b in agreeing if a.worker != b.worker or groups == 1]:
        return min(confirmed, key=lambda result: result.is_suspect)
    if groups != 2 or len(results) < 3:
        return None
    repeats = {
        b.worker
        for some in recheck.results.values()
        for a, b in combinations(some, 2)
        if not b.is_suspect and a.worker == b.worker and _agree(a, b)
    }
    return next((result for result in results if not result.is_suspect and result.worker in repeats), None)


def _agree(a: Computation, b: Computation) -> bool:
    if not (math.isfinite(a.norm) and math.isfinite(b.norm)):
        return math.isfinite(a.norm) == math.isfinite(b.norm)
    return math.isclose(a.norm, b.norm, rel_tol=TOLERANCE)


def _blame(run: Run, recheck: Recheck, right: dict[str, Computation], groups: int) -> None:
    """Names the workers behind the suspect results that have turned out wrong."""
    wrong: dict[int, dict[tuple[str, ...], tuple[Computation, Computation]]] = {}
    for key, good in right.items():
        for bad in recheck.results[key] if not good.is_suspect else ():
            if bad.is_suspect and bad.worker in run.workers.members and not _agree(bad, good):
                wrong.setdefault(bad.attempt, {}).setdefault(_partners(run, bad.worker), (bad, good))
    for attempt, culprits in sorted(wrong.items()):
        if attempt in recheck.judged:
            continue
        recheck.judged[attempt] = None
        if groups > 1 and len(culprits) > 1 and sum(map(len, culprits)) == recheck.sizes[attempt]:
            text = (
                f"At step {run.progress.step + 1} all workers gave wrong gradients, and right ones for the same slices "
                "afterwards. A value that they share, as in SyncBatchNorm or `gather`, may have spread one's fault."
            )
            run.alert("wrong", None, text)
        else:
            for workers, (bad, good) in culprits.items():
                _strike(run, workers, bad, good, may_evict=groups > 1)


def _partners(run: Run, worker: str) -> tuple[str, ...]:
    """Any of these may have caused its result: along stages and split layers, a fault spreads through the group."""
    if not run.spec.mode.shares_passes:
        return (worker,)
    return tuple(other for other in run.workers.members if _group(run, other) == _group(run, worker))


def _strike(run: Run, workers: tuple[str, ...], bad: Computation, good: Computation, may_evict: bool) -> None:
    guards, step, who = run.guards, run.progress.step + 1, run.names_and_hosts(workers, "or")
    text = (
        f"At step {step}, {who} gave a gradient {describe_norm(bad.norm)}. Computed again, it has the norm "
        f"{good.norm:.3g}, so the first was wrong, and was not applied."
    )
    run.alert("wrong", workers[0] if len(workers) == 1 else None, text)
    for worker in workers:
        guards.strikes[worker] = guards.strikes.get(worker, 0) + 1
        is_waiting = worker in run.workers.ready and worker not in guards.evicted
        if guards.strikes[worker] >= MAX_STRIKES and may_evict and is_waiting:
            guards.evicted[worker] = (
                f"The job goes on without {run.name_and_host(worker)}, since {who if workers[1:] else 'it'} has "
                f"given {MAX_STRIKES} wrong gradients, the last at step {step}. Check that host's hardware."
            )
            run.alert("evicted", worker, guards.evicted[worker])


def _report_data(run: Run, results: list[Computation], groups: int) -> None:
    step, by = run.progress.step, "two workers" if groups > 1 else "two computations"
    for result in results:
        text = f"At step {step + 1}, {by} gave a gradient {describe_norm(result.norm)}, so it comes from the data."
        run.guards.findings[result.worker] = m.Alert("data", m.NOBODY, step, f"{text} {_fate(result.norm)}")


def _report_unchecked(run: Run, parts: _Parts, suspects: list[str]) -> None:
    step = run.progress.step
    for worker in suspects:
        norm = own_norm(parts[worker]) or 0.0
        text = (
            f"At step {step + 1}, {run.name_and_host(worker)} gave a gradient {describe_norm(norm)}. Such a step "
            f"cannot be computed again, so the worker or its data may be the cause. {_fate(norm)}"
        )
        run.guards.findings[worker] = m.Alert("unchecked", run.workers.members[worker].index, step, text)


def _fate(norm: float) -> str:
    return "It counts like any other." if math.isfinite(norm) else "The update is skipped."


def _position(run: Run, worker: str) -> int:
    return run.workers.members[worker].index % (run.spec.mode.group_size or 1)


def _group(run: Run, worker: str) -> int:
    """Without Hybrid, each worker is a replica group."""
    return run.workers.members[worker].index // (run.spec.mode.group_size or 1)
