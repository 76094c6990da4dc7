"""Turns gradients that are ready into numbered updates: the one place where a step is decided."""

import math
from collections.abc import Iterable
from functools import reduce
from operator import or_

from msgspec import structs

from paceline.protocol import messages as m
from paceline.protocol.coordinator import (
    balance,
    calls,
    comparisons,
    epoch_loops,
    further_updates,
    leases,
    plans,
    rounds,
    speculation,
    statistics,
    suspects,
)
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.servers import Servers
from paceline.protocol.coordinator.state import Round
from paceline.protocol.journal import tallied
from paceline.protocol.outcome import MAX_SKIPPED_IN_A_ROW, exceeds, has_repeats, judge

MAX_FAILED_ROUNDS = 8
_MAX_SCORES = 4096


def on_ready(run: Run, servers: Servers, worker: str, ready: m.Ready) -> None:
    """Adds a gradient to those that wait for a round, or turns it away if it cannot count."""
    run.workers.ready[worker] = ready
    run.workers.running.pop(worker, None)
    run.data.size_matters |= ready.size_matters
    if ready.samples and not calls.compare_batches(run, worker, ready):
        return
    speculation.on_ready(run, ready)
    _screen(run, servers, worker)


def on_withdraw(run: Run, servers: Servers, worker: str) -> None:
    """`worker` is about to leave, so its step stops waiting for the other workers, of which one may hang."""
    run.workers.members[worker].is_leaving = True
    run.commit.speculation.is_on = False
    statistics.release(run, worker)
    if run.commit.round and run.commit.round.is_shown:
        rounds.abort(run, servers)
    screen_all(run, servers)


def on_vote(run: Run, servers: Servers, worker: str, vote: m.Vote) -> None:
    """Records how the all-reduce went on one worker. One failure aborts the round for all."""
    round_ = run.commit.round
    if round_ is None or round_.number != vote.round or round_.is_shown:
        run.answer(worker, m.Resend())
        return
    del round_.awaited[worker]
    round_.voted[worker] = None
    if vote.squares is not None:
        round_.squares[worker] = vote.squares
        return
    rounds.abort(run, servers)
    run.commit.failed_rounds += 1
    if run.commit.failed_rounds >= MAX_FAILED_ROUNDS:
        run.fail(
            "ClusterError",
            f"{MAX_FAILED_ROUNDS} all-reduces in a row failed, last on {run.name(worker)}, though every worker is "
            f"alive. The cause: {vote.cause or 'unknown'}\nWorkers must reach each other on any port, and NCCL needs "
            "room in /dev/shm. `--transport tcp` uses Gloo in place of NCCL, and servers need neither.",
        )


def on_measured(run: Run, number: int, squares: dict[int, float]) -> None:
    """Records the squared norms that a server has measured for round `number`, by shard."""
    if run.commit.round and run.commit.round.number == number and not run.commit.round.is_shown:
        for shard, value in squares.items():
            run.commit.round.awaited.pop(str(shard), None)
            run.commit.round.squares[str(shard)] = value


def screen_all(run: Run, servers: Servers) -> None:
    """Turns away the waiting gradients that can no longer count."""
    if run.commit.round is None:
        for worker in list(run.workers.ready):
            _screen(run, servers, worker)


def advance(run: Run, servers: Servers) -> bool:
    """Opens or decides a round if it can, and says whether it did."""
    if run.commit.round is not None:
        if run.commit.round.awaited:
            return run.commit.round.is_shown and statistics.advance(run)
        _decide(run, servers, run.commit.round)
        return True
    if statistics.advance(run):
        return True
    if not run.workers.ready or (run.workers.running and len(run.workers.ready) < (run.spec.mode.quorum or math.inf)):
        return False
    waiting = len(run.workers.ready)
    screen_all(run, servers)
    if len(run.workers.ready) < waiting:
        return True
    parts = _lockstep_parts(run, servers) if run.lockstep else _quorum_parts(run)
    doubtful = suspects.find(run, parts)
    if comparisons.begin_at_gradients(run, parts, doubtful):
        return True
    if parts and not suspects.must_repeat(run, parts, doubtful):
        _open_round(run, servers, parts)
        if (opened := run.commit.round) and not opened.awaited:
            _decide(run, servers, opened)
        return True
    screen_all(run, servers)
    return len(run.workers.ready) < waiting


def _staleness(run: Run, ready: m.Ready) -> int:
    return sum(run.progress.updates[optimizer] for optimizer in ready.optimizers) - ready.basis


def _screen(run: Run, servers: Servers, worker: str) -> None:
    ready = run.workers.ready[worker]
    mode = run.spec.mode
    lease = leases.lease_of(run, worker)
    reason: m.Reason
    if not run.takes_updates:
        reason = "stale"
    elif (
        not (run.recovery.initialized and run.is_current(worker))
        or run.recovery.resizer
        or run.workers.members[worker].is_leaving
        or worker in run.guards.must_pull
        or ready.is_void
        or (mode.is_sharded and not run.topology.can_step)
        or (mode.servers and ready.generation != servers.generation)
        or (ready.assignment and (lease is None or lease.number != ready.assignment))
        or further_updates.lacks_slices(run, ready)
    ):
        reason = "retry"
    elif mode.max_staleness is not None and _staleness(run, ready) > mode.max_staleness:
        reason = "stale"
        if ready.assignment:
            leases.cancel(run, worker)
    else:
        if mode.servers and ready.shard_map < servers.widened:
            run.answer(worker, m.Resend())
        return
    _turn_away(run, servers, worker, reason)


def _turn_away(run: Run, servers: Servers, worker: str, reason: m.Reason) -> None:
    ready = run.workers.ready[worker]
    run.guards.must_pull.pop(worker, None)
    if run.spec.mode.servers:
        servers.append(m.Drop(worker, ready.gradient))
    if ready.further:
        further_updates.give_back(run, worker, ready.further.assignment)
    run.answer(worker, m.Decision(reason))


def _lockstep_parts(run: Run, servers: Servers) -> dict[str, m.Ready]:
    """Every admitted worker is ready or waiting. Gradients are summed by seniority, so that runs repeat."""
    parts = {worker: run.workers.ready[worker] for worker in run.workers.admitted if worker in run.workers.ready}
    leased = [worker for worker, ready in parts.items() if ready.assignment]
    if leased and run.shares_batches:
        lease = run.data.leases[leases.SHARED]
        is_partial = len(leased) < len(parts) or len(leased) + len(lease.passed) < len(lease.holders)
        is_mixed = len({ready.holds_sum for ready in parts.values()}) > 1
        if is_partial or is_mixed or (lease.is_resized and balance.must_keep_sizes(run)):
            leases.cancel(run, leases.SHARED)
            return {}
    lacks_rows = any(ready.gathered_from not in (0, len(parts)) for ready in parts.values())
    is_mistake = leased and run.shares_batches and all(ready.gathered_from >= 0 for ready in parts.values())
    if (lacks_rows and not is_mistake) or len({ready.torn_at for ready in parts.values()}) > 1:
        for worker in parts:
            _turn_away(run, servers, worker, "retry")
        return {}
    first = next(iter(parts))
    for worker, ready in parts.items():
        if difference := _difference(parts[first], ready, len(parts)):
            run.fail(
                "MismatchError",
                f"At step {run.progress.step}, {difference.format(run.name(first), run.name(worker))}. Under a "
                "synchronous strategy, make the same updates in the same order on every worker.",
            )
            return {}
    return parts


def _difference(first: m.Ready, other: m.Ready, workers: int) -> str:
    """Why two gradients cannot make one update, with places for their workers' names; empty if they can."""
    if other.optimizers != first.optimizers:
        return f"{{0}} updates optimizers {list(first.optimizers)} and {{1}} updates {list(other.optimizers)}"
    if other.awaits_script != first.awaits_script:
        return "one of {0} and {1} calls `backward`, and the other `update` or `step`"
    return "not all workers took part in the `gather` of {1}" * (other.gathered_from not in (0, workers))


def _quorum_parts(run: Run) -> dict[str, m.Ready]:
    """A full quorum for one set of optimizers, or whatever there is if nobody is left to fill it."""
    groups: dict[tuple[int, ...], dict[str, m.Ready]] = {}
    for worker, ready in run.workers.ready.items():
        group = groups.setdefault(ready.optimizers, {})
        group[worker] = ready
        if len(group) == run.spec.mode.quorum:
            return group
    return {} if run.workers.running else next(iter(groups.values()))


def _open_round(run: Run, servers: Servers, parts: dict[str, m.Ready]) -> None:
    round_ = run.commit.round = Round(run.number(), parts)
    counted = [ready for ready in parts.values() if ready.weight]
    # An early sum may lack terms, so its norm says nothing until that is ruled out.
    if not counted or not all(
        math.isfinite(ready.loss + (0 if ready.summed_in else ready.squares)) for ready in counted
    ):
        round_.squares[""] = math.nan
    elif not (run.spec.mode.servers or counted[0].alone):
        present = _union(ready.present for ready in parts.values())
        round_.was_early = speculation.is_confirmed(run, parts, present)
        if round_.was_early:
            round_.squares = {worker: ready.squares for worker, ready in parts.items()}
        else:
            _start_collective(run, round_, present)
    elif len(counted) == 1:
        round_.squares[""] = counted[0].squares
    elif run.spec.clip_norm is not None or counted[0].limits:
        # The norm of a sum cannot be had from the norms of its terms.
        round_.awaited = {str(shard): None for shard in range(len(servers.holders))}
        servers.append(m.MeasureNorm(round_.number, _log_parts(parts)))


def _union(flags: Iterable[bytes]) -> bytes:
    distinct = set(flags)
    return reduce(or_, map(int.from_bytes, distinct)).to_bytes(max(map(len, distinct)))


def _start_collective(run: Run, round_: Round, present: bytes) -> None:
    """Those who sit out take part with nothing, so that one group serves for a whole membership."""
    workers = [worker for worker in run.workers.admitted if run.workers.behind.get(worker) != "model"]
    if run.commit.group is None or run.commit.ranks != workers:
        gpus = {run.workers.members[worker].gpu for worker in workers}
        run.commit.ranks = workers
        run.commit.group = m.Group(
            run.number(),
            workers[0],
            len(workers),
            own_gpus=len(gpus - {""}) == len(workers),
            may_share=all(run.workers.members[worker].may_share for worker in workers),
            may_sum_early=not run.spec.mode.is_local,
        )
    round_.was_ordered = True
    total = sum(ready.weight for ready in round_.parts.values())
    first = next(iter(round_.parts.values()))
    speculation.on_ordered(run, first.optimizers, present)
    weighty = next(worker for worker, ready in round_.parts.items() if ready.weight)
    for rank, worker in enumerate(workers):
        group = structs.replace(run.commit.group, rank=rank)
        share = round_.parts[worker].weight / total if worker in round_.parts else 0.0
        round_.awaited[worker] = None
        run.answer(worker, m.Reduce(round_.number, group, share, first.optimizers, present, total, worker == weighty))


def _log_parts(parts: dict[str, m.Ready]) -> list[m.CommitPart]:
    return [m.CommitPart(worker, ready.gradient, ready.weight) for worker, ready in parts.items()]


def _decide(run: Run, servers: Servers, round_: Round) -> None:
    """Commits the round's update, or skips it, and tells its workers. Scripts that step themselves see it first."""
    parts = round_.parts
    spec = run.spec
    first = next(iter(parts.values()))
    weight = sum(ready.weight for ready in parts.values())
    loss = sum(ready.loss * (ready.weight / weight) for ready in parts.values() if ready.weight) if weight else math.nan
    norm, scale, finite = judge(math.fsum(round_.squares.values()) if round_.squares else None, spec.clip_norm)
    is_spike = finite and not round_.is_shown and exceeds(first.limits, loss, norm)
    if finite and first.awaits_script and not (round_.is_shown or is_spike):
        rounds.show(run, round_, m.Summed(round_.number, norm, scale))
        return
    run.commit.round = None
    run.commit.failed_rounds = 0
    reason: m.Reason | None = "skipped" if is_spike else None if finite else "nonfinite"
    if round_.choice:
        reason, scale = None if round_.choice[1].steps else "skipped", scale * round_.choice[1].scale
    if round_.was_early or round_.was_ordered:
        speculation.on_summed(run, len(parts), round_.was_early)
    if first.assignment and run.shares_batches and not round_.lost:
        balance.observe(run, parts)
    if spec.scales_loss and weight:
        run.progress.rescale(finite)

    tally = tallied(*(ready.tally for ready in parts.values()))
    if reason is None:
        _count_update(run, round_, tally)
        if spec.mode.servers:
            servers.append(m.Commit(_log_parts(parts), first.optimizers, first.rates, scale))
    elif spec.mode.servers:
        for worker, ready in parts.items():
            servers.append(m.Drop(worker, ready.gradient))
    suspects.note_outcome(run, parts, finite)
    run.commit.skipped_in_a_row = 0 if finite else run.commit.skipped_in_a_row + 1

    further_updates.on_decided(run, parts)
    saves_next = run.lockstep and any(ready.saves_next for ready in parts.values())
    run.commit.speculation.is_on &= bool(first.assignment or first.further) or not saves_next
    assignments = _assign_next(run, round_, saves_next)
    rounds.release_lost(run, round_)
    if not round_.lost:
        plans.grant(run, parts, assignments)
    draws = [ready.draws for ready in parts.values() if ready.draws]
    same_batches = len(parts) > 1 and all(ready.digest and ready.digest == first.digest for ready in parts.values())
    leader = run.leader
    for worker in parts | round_.voted:
        if worker in round_.lost:
            continue
        decision = m.Decision(reason, loss, norm, scale, assignments.get(worker))
        decision.same_batches = same_batches
        decision.same_draws = worker == leader and has_repeats(draws)
        decision.finding = run.guards.findings.pop(worker, None)
        decision.weight = weight
        decision.tally = tally
        decision.edited = round_.number if round_.passes_on and worker not in parts else 0
        if run.lockstep and (worker not in parts or parts[worker].rates != first.rates):
            decision.rates = first.rates
        if worker == leader:
            decision.scores, run.commit.scores = run.commit.scores, []
        run.answer(worker, decision)
    if run.commit.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
        culprit = run.guards.only_nonfinite
        advice = f"Only those of {culprit} were, so check its host and its data." if culprit else ""
        run.fail(
            "DataError",
            f"{MAX_SKIPPED_IN_A_ROW} updates in a row after step {run.progress.step} were skipped, as their loss or "
            f"gradient was not finite or had no weight. {advice or 'Lower the learning rate, or check the data.'}",
        )


def _count_update(run: Run, round_: Round, tally: list[float]) -> None:
    progress, parts = run.progress, round_.parts
    first = next(iter(parts.values()))
    is_in_call = not first.point.after and first.point.call == len(progress.calls)
    progress.count_update(first.optimizers, sum(ready.examples for ready in parts.values()), tally, is_in_call)
    run.recovery.has_copy, run.recovery.copying = False, None
    for ready in parts.values():
        if ready.scores and len(run.commit.scores) < _MAX_SCORES:
            run.commit.scores.append(ready.scores)
    if run.lockstep:
        run.recovery.transfer = None
        if round_.lost or len(parts) < len(run.workers.admitted):
            for worker in run.workers.admitted:
                if worker not in parts and worker not in run.workers.behind:
                    sat_out = run.workers.members[worker].point == first.point and not first.point.after
                    run.set_behind(worker, "script", sat_out)


def _assign_next(run: Run, round_: Round, saves_next: bool) -> dict[str, m.Assignment]:
    """Uses up the round's leases. The next ones are sent with the decision, which saves a round trip."""
    parts = round_.parts
    leased = [worker for worker, ready in parts.items() if ready.assignment and leases.lease_of(run, worker)]
    if not leased:
        return {}
    go_on = not (run.stopped or round_.lost or saves_next) and not run.needs_boundary(parts[leased[0]].point)
    if is_shared := run.shares_batches:
        go_on &= not run.data.leases[leases.SHARED].passed
    elif go_on:
        go_on = not any(epoch_loops.exit_of(run, run.workers.members[worker].follows) for worker in leased)
    for worker in leased[:1] if is_shared else leased:
        leases.use_up(run, worker, parts[worker].used)
    return leases.assign(run, leased) if go_on else {}
