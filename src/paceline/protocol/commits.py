"""Turns gradients that are ready into numbered updates: the one place where a step is decided."""

import math
from collections.abc import Iterable
from functools import reduce
from operator import or_

from msgspec import structs

from paceline.protocol import ahead, leases, shares
from paceline.protocol.journal import tallied
from paceline.protocol.messages import (
    Again,
    Commit,
    Deal,
    Decision,
    Drop,
    Group,
    Measure,
    Part,
    Pool,
    Pooled,
    Ready,
    Reason,
    Reduce,
    Vote,
)
from paceline.protocol.run import Round, Run
from paceline.protocol.servers import Servers

MAX_SKIPPED_IN_A_ROW = 100
MAX_FAILED_ROUNDS = 8
_MAX_SCORES = 4096


def clipping_scale(norm: float, clip_norm: float | None) -> float:
    """As torch.nn.utils.clip_grad_norm_."""
    return 1.0 if clip_norm is None else min(1.0, clip_norm / (norm + 1e-6))


def on_ready(run: Run, servers: Servers, worker: str, ready: Ready) -> None:
    run.ready[worker] = ready
    run.running.pop(worker, None)
    ahead.on_ready(run, ready)
    _screen(run, servers, worker)


def on_pool(run: Run, worker: str, pool: Pool) -> None:
    if not run.is_current(worker) or run.seats[worker].is_leaving:
        run.answer(worker, Pooled(pool.values))
        return
    run.pooling[worker] = pool
    del run.running[worker]


def on_withdraw(run: Run, servers: Servers, worker: str) -> None:
    """Ends each wait of its step for the other workers, of which one may hang."""
    run.seats[worker].is_leaving = True
    run.ahead.weight = 0.0
    if worker in run.pooling:
        run.answer(worker, Pooled(run.pooling[worker].values))
    screen_all(run, servers)


def _close_pool(run: Run) -> None:
    """Nobody is left to add to it. Whoever is ready or parked has nothing for this key."""
    pools = {worker: run.pooling[worker] for worker in run.members if worker in run.pooling}
    key = next(iter(pools.values())).key
    pools = {worker: pool for worker, pool in pools.items() if pool.key == key}
    total = Pooled([sum(column) for column in zip(*(pool.values for pool in pools.values()), strict=True)])
    for worker in pools:
        run.answer(worker, total)


def on_vote(run: Run, worker: str, vote: Vote) -> None:
    round_ = run.round
    if round_ is None or round_.number != vote.round:
        run.answer(worker, Again())
        return
    del round_.awaited[worker]
    round_.voted[worker] = None
    if vote.squares is not None:
        round_.squares[""] = vote.squares  # Every rank measured the same sum.
        return
    abort_round(run)
    run.failed_rounds += 1
    if run.failed_rounds >= MAX_FAILED_ROUNDS:
        run.fail(
            "ClusterError",
            f"{MAX_FAILED_ROUNDS} all-reduces in a row failed, last on {run.name(worker)}, though every worker is "
            f"alive. The cause: {vote.cause or 'unknown'}\nWorkers must reach each other on any port, and NCCL needs "
            "room in /dev/shm. `--transport tcp` uses Gloo in place of NCCL, and servers need neither.",
        )


def on_measured(run: Run, number: int, squares: dict[int, float]) -> None:
    if run.round and run.round.number == number:
        for shard, value in squares.items():
            run.round.awaited.pop(str(shard), None)
            run.round.squares[str(shard)] = value


def abort_round(run: Run) -> None:
    """Gradients on servers stay ready. Those in a collective are offered again, in a new group."""
    round_, run.round, run.group = run.round, None, None
    for worker in round_.voted if round_ else ():
        if worker in run.seats:
            run.answer(worker, Again())


def screen_all(run: Run, servers: Servers) -> None:
    """Turns away the waiting gradients that can no longer count."""
    if run.round is None:
        for worker in list(run.ready):
            _screen(run, servers, worker)


def advance(run: Run, servers: Servers) -> bool:
    """Opens or decides a round if it can, and says whether it did."""
    if run.round is not None:
        if run.round.awaited:
            return False
        _decide(run, servers, run.round)
        return True
    if run.pooling and not run.running:
        _close_pool(run)
        return True
    if not run.ready or (run.running and len(run.ready) < (run.terms.mode.quorum or math.inf)):
        return False
    waiting = len(run.ready)
    screen_all(run, servers)
    if len(run.ready) < waiting:
        return True
    parts = _lockstep_parts(run) if run.lockstep else _quorum_parts(run)
    if parts:
        _open_round(run, servers, parts)
        return True
    screen_all(run, servers)
    return len(run.ready) < waiting


def _screen(run: Run, servers: Servers, worker: str) -> None:
    ready, mode = run.ready[worker], run.terms.mode
    lease = leases.lease_of(run, worker)
    staleness = sum(run.progress.updates[optimizer] for optimizer in ready.optimizers) - ready.basis
    reason: Reason
    if not run.takes_updates:
        reason = "stale"
    elif (
        not (run.founded and run.is_current(worker))
        or run.seats[worker].is_leaving
        or (mode.servers and ready.era != servers.era)
        or (ready.deal and (lease is None or lease.number != ready.deal))
    ):
        reason = "retry"
    elif mode.max_staleness is not None and staleness > mode.max_staleness:
        reason = "stale"
        if ready.deal:
            leases.cancel(run, worker)
    else:
        if mode.servers and ready.roster < servers.widened:
            run.answer(worker, Again())
        return
    if mode.servers:
        servers.append(Drop(worker, ready.gradient))
    run.answer(worker, Decision(reason))


def _lockstep_parts(run: Run) -> dict[str, Ready]:
    """Every member is ready or parked. Gradients are summed in order of seniority, so that runs repeat."""
    parts = {worker: run.ready[worker] for worker in run.members if worker in run.ready}
    leased = [worker for worker, ready in parts.items() if ready.deal]
    if leased and run.shares_batches:
        lease = run.leases[leases.SHARED]
        if len(leased) < len(parts) or len(leased) + len(lease.passed) < len(lease.holders):
            leases.cancel(run, leases.SHARED)
            return {}
    first = next(iter(parts))
    for worker, ready in parts.items():
        if ready.optimizers != parts[first].optimizers:
            run.fail(
                "MismatchError",
                f"At step {run.progress.step}, {run.name(first)} updates optimizers {list(parts[first].optimizers)} "
                f"and {run.name(worker)} updates {list(ready.optimizers)}. Under a synchronous strategy, make "
                "the same updates in the same order on every worker.",
            )
            return {}
    return parts


def _quorum_parts(run: Run) -> dict[str, Ready]:
    """A full quorum for one set of optimizers, or whatever there is if nobody is left to fill it."""
    groups: dict[tuple[int, ...], dict[str, Ready]] = {}
    for worker, ready in run.ready.items():
        group = groups.setdefault(ready.optimizers, {})
        group[worker] = ready
        if len(group) == run.terms.mode.quorum:
            return group
    return {} if run.running else next(iter(groups.values()))


def _open_round(run: Run, servers: Servers, parts: dict[str, Ready]) -> None:
    round_ = run.round = Round(run.number(), parts)
    counted = [ready for ready in parts.values() if ready.weight]
    # A sum that was made ahead may lack terms, so its norm says nothing until that is ruled out.
    if not counted or not all(math.isfinite(ready.loss + (0 if ready.guess else ready.squares)) for ready in counted):
        round_.squares[""] = math.nan
    elif not (run.terms.mode.servers or counted[0].alone):
        present = _union(ready.present for ready in parts.values())
        round_.guess = ahead.guessed_weight(run, parts, present)
        if round_.guess:
            round_.squares[""] = counted[0].squares
        else:
            _start_collective(run, round_, present)
    elif len(counted) == 1:
        round_.squares[""] = counted[0].squares
    elif run.terms.clip_norm is not None:
        # The norm of a sum cannot be had from the norms of its terms.
        round_.awaited = {str(shard): None for shard in range(len(servers.holders))}
        servers.append(Measure(round_.number, _log_parts(parts)))


def _union(flags: Iterable[bytes]) -> bytes:
    distinct = set(flags)
    return reduce(or_, map(int.from_bytes, distinct)).to_bytes(max(map(len, distinct)))


def _start_collective(run: Run, round_: Round, present: bytes) -> None:
    """Those who sit out take part with nothing, so that one group serves for a whole membership."""
    workers = [worker for worker in run.members if run.behind.get(worker) != "model"]
    if run.group is None or run.ranks != workers:
        gpus = {run.seats[worker].gpu for worker in workers}
        run.ranks = workers
        run.group = Group(
            run.number(),
            workers[0],
            len(workers),
            own_gpus=len(gpus - {""}) == len(workers),
            may_share=all(run.seats[worker].may_share for worker in workers),
        )
    total = sum(ready.weight for ready in round_.parts.values())
    first = next(iter(round_.parts.values()))
    ahead.on_ordered(run, first.optimizers, present)
    for rank, worker in enumerate(workers):
        group = structs.replace(run.group, rank=rank)
        share = round_.parts[worker].weight / total if worker in round_.parts else 0.0
        round_.awaited[worker] = None
        run.answer(worker, Reduce(round_.number, group, share, first.optimizers, present, total))


def _log_parts(parts: dict[str, Ready]) -> list[Part]:
    return [Part(worker, ready.gradient, ready.weight) for worker, ready in parts.items()]


def _decide(run: Run, servers: Servers, round_: Round) -> None:
    run.round, run.failed_rounds = None, 0
    parts, terms = round_.parts, run.terms
    first = next(iter(parts.values()))
    weight = sum(ready.weight for ready in parts.values())
    loss = sum(ready.loss * (ready.weight / weight) for ready in parts.values() if ready.weight) if weight else math.nan
    scale = round_.guess / weight if round_.guess else 1.0
    norm = scale * math.sqrt(math.fsum(round_.squares.values())) if round_.squares else None
    finite = norm is None or math.isfinite(norm)
    if norm is not None and finite:
        scale *= clipping_scale(norm, terms.clip_norm)
    if round_.guess or round_.voted:
        ahead.on_summed(run, len(parts), weight, bool(round_.guess))
    if first.deal and run.shares_batches:
        shares.observe(run, parts)
    if terms.scales_loss and weight:
        run.progress.rescale(finite)

    if finite:
        _count_update(run, parts)
        if terms.mode.servers:
            servers.append(Commit(_log_parts(parts), first.optimizers, first.rates, scale))
    elif terms.mode.servers:
        for worker, ready in parts.items():
            servers.append(Drop(worker, ready.gradient))
    run.skipped_in_a_row = 0 if finite else run.skipped_in_a_row + 1

    deals = _deal_next(run, parts)
    same_batches = len(parts) > 1 and all(ready.digest and ready.digest == first.digest for ready in parts.values())
    lead, tally = run.lead, tallied(*(ready.tally for ready in parts.values()))
    for worker in parts | round_.voted:
        decision = Decision(None if finite else "nonfinite", loss, norm, scale, deals.get(worker))
        decision.same_batches, decision.weight, decision.tally = same_batches, weight, tally
        if run.lockstep and (worker not in parts or parts[worker].rates != first.rates):
            decision.rates = first.rates
        if worker == lead:
            decision.scores, run.scores = run.scores, []
        run.answer(worker, decision)
    if run.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
        run.fail(
            "DataError",
            f"{MAX_SKIPPED_IN_A_ROW} updates in a row after step {run.progress.step} were skipped, as their loss or "
            "gradient was not finite or had no weight. Lower the learning rate, or check the data.",
        )


def _count_update(run: Run, parts: dict[str, Ready]) -> None:
    progress, first = run.progress, next(iter(parts.values()))
    progress.step += 1
    progress.updates = [count + (number in first.optimizers) for number, count in enumerate(progress.updates)]
    run.held, run.hold = False, None
    for ready in parts.values():
        progress.examples += ready.examples
        if ready.scores and len(run.scores) < _MAX_SCORES:
            run.scores.append(ready.scores)
    if not first.place.after and first.place.call == len(progress.calls):
        call = progress.calls[-1]
        call.last_step, call.tally = progress.step, tallied(call.tally, *(ready.tally for ready in parts.values()))
    if run.lockstep:
        run.parcel = None
        if len(parts) < len(run.members):
            for worker in run.members:
                if worker not in parts and worker not in run.behind:
                    run.set_behind(
                        worker, "script", sat_out=run.seats[worker].place == first.place and not first.place.after
                    )


def _deal_next(run: Run, parts: dict[str, Ready]) -> dict[str, Deal]:
    """Uses up the round's leases. The next ones ride on the decision, which saves a round trip."""
    leased = [worker for worker, ready in parts.items() if ready.deal and leases.lease_of(run, worker)]
    if not leased:
        return {}
    go_on = not run.stopped and not run.needs_boundary(parts[leased[0]].place)
    if run.shares_batches:
        go_on &= not run.leases[leases.SHARED].passed
    for worker in leased[:1] if run.shares_batches else leased:
        leases.use_up(run, worker, parts[worker].used)
    return leases.deal(run, leased) if go_on else {}
