"""Grants a plan to the workers of a steady job, follows their reports, and takes the steps back into its own hands.

A report leaves the run as if the coordinator had decided those steps itself. docs/architecture.md says why it is safe.
"""

from msgspec import structs

from paceline.protocol import messages as m
from paceline.protocol.coordinator import balance, leases, rounds, speculation
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.state import Lease, PlanState, Round, UsedBatch
from paceline.protocol.journal import Call, Progress


def grant(run: Run, parts: dict[str, m.Ready], assignments: dict[str, m.Assignment]) -> None:
    """After a round of `parts`, whose next batches are `assignments`. It does nothing unless the job is steady."""
    first, steady = next(iter(parts.values())), run.commit.speculation
    is_in_call = not first.point.after
    if (
        not (steady.is_on or first.alone)
        or not run.spec.mode.slices_batches
        or run.spec.mode.servers
        or len(parts) != len(run.workers.admitted)
        or len(assignments) != len(parts) * is_in_call
        or any(ready.point != first.point for ready in parts.values())
        or any(assignment.done for assignment in assignments.values())
    ):
        return
    shared = run.data.leases.get(leases.SHARED) if is_in_call else None
    start = m.Standing(_counters(run, is_in_call), run.commit.skipped_in_a_row)
    if shared:
        used, unfinished = run.data.used, run.ledger.unfinished
        if used is None or (unfinished and unfinished[0] > shared.spans[0]):  # That batch has yet to come again.
            return
        further = m.FurtherUpdate(used.assignment, used.span, used.done)
        start = structs.replace(start, span=shared.spans[0], used=further)
    group = run.commit.group or m.Group(0, next(iter(parts)), 1)
    plan = m.Plan(run.number(), group, first.point, steady.patterns.copy(), run.data.size_matters, start)
    if shared and run.data.spec:
        plan = structs.replace(plan, batch_size=run.data.spec.batch_size, lookahead=run.data.spec.lookahead)
    elif is_in_call:
        files = {run.ledger.serial(each.span): (each.offset, each.size) for each in assignments.values()}
        plan = structs.replace(plan, files=files)
    ranks = {worker: rank for rank, worker in enumerate(parts)}
    run.plan = PlanState(plan, ranks, start, run.stop_at, run.data.balance.moves, shared.number if shared else 0)


def plan_for(run: Run, worker: str, with_files: bool) -> m.Plan | None:
    """The plan that is in force, if `worker` is part of it."""
    state = run.plan
    if state is None or state.is_revoked or worker not in state.ranks:
        return None
    group = structs.replace(state.plan.group, rank=state.ranks[worker])
    return structs.replace(state.plan, group=group, files=state.plan.files if with_files else {})


def receipt_for(run: Run | None, report: m.PlanReport) -> m.Receipt:
    """`run` is None for a worker that has been evicted."""
    state = run.plan if run else None
    is_in_force = state is not None and state.plan.name == report.plan and not state.is_revoked
    return m.Receipt(report.plan, is_in_force, run.progress.step if run else 0)


def on_report(run: Run, worker: str, report: m.PlanReport) -> None:
    """From a member, or from a worker that has been evicted. Either way it proves that all had agreed."""
    state = run.plan
    if state is None or state.plan.name != report.plan or state.is_settled or not run.live:
        return
    if report.standing.votes > state.standing.votes:
        _catch_up(run, state, report)
    if report.bookmark and worker in state.ranks and report.standing.votes == state.standing.votes:
        if state.plan.batch_size:  # There is no lease once a stop has come.
            run.ledger.bookmarks = dict([report.bookmark])
        elif lease := leases.lease_of(run, worker):
            leases.keep_bookmark(run, worker, lease.number, *report.bookmark)


def on_request(run: Run, worker: str, body: m.RequestBody, report: m.PlanReport | None) -> bool:
    """Between `on_report` and the handling of a member's request. False if that has to wait for the plan's end."""
    state = run.plan
    if state is None or worker not in state.ranks or not run.live:
        return True
    state.doubting.pop(worker, None)
    if report is None or report.plan != state.plan.name:
        settle(run)
        return True
    if report.doubt:
        state.is_revoked = True
        if run.commit.group == state.plan.group:
            run.commit.group = None  # That ends the others' waits.
        state.doubting[worker] = (body, report.standing.votes, report.doubt)
        state.fewest_votes = min(report.standing.votes, state.fewest_votes)
        return False
    if state.is_revoked or _leaves_plan(body):
        settle(run)  # The answer tells this worker, and no step is decided without it.
    return True


def on_left_loop(run: Run, note: m.LeftLoop) -> bool:
    """False if the note is of no use, as it does not say how far the plan has come."""
    state, report = run.plan, note.report
    if state is None or state.is_settled or note.task not in state.ranks:
        return True
    if report is None or report.plan != state.plan.name or report.doubt:
        return False
    on_report(run, note.task, report)
    settle(run)
    return True


def on_open(run: Run, report: m.PlanReport | None) -> bool:
    """Whether a worker that joins again has applied steps that do not count."""
    if report is None or not run.recovery.history:
        return False
    on_report(run, "", report)
    state = run.plan
    if state is None or state.plan.name != report.plan:
        return True
    if not state.ranks:
        settle(run)
    return report.standing.decided > state.standing.decided


def on_loss(run: Run, worker: str) -> bool:
    """True if what `worker` held must stay as it is, until the others have said how far they came."""
    state = run.plan
    if state is None or state.ranks.pop(worker, None) is None:
        return False
    state.doubting.pop(worker, None)
    if state.is_settled:
        return False
    state.is_revoked, state.lost[worker] = True, None
    run.commit.group = None
    return True


def advance(run: Run) -> list[tuple[str, m.RequestBody]]:
    """Revokes or settles the plan if it is time. Gives the requests that had to wait for that."""
    state = run.plan
    if state is None:
        return []
    if not state.is_settled:
        state.is_revoked = state.is_revoked or not _is_wanted(run, state)
        has_heard_all = len(state.doubting) == len(state.ranks) and bool(state.ranks or run.workers.waiting)
        is_known = state.fewest_votes < state.standing.votes
        # Under Hybrid, a request from before the loss waits for the regrouping. Its answer will tell that worker.
        is_held = state.is_revoked and run.topology.was_broken and any(map(run.is_idle, state.ranks))
        if not (has_heard_all or is_known or is_held or not run.live):
            return []
        settle(run)
    doubting, state.doubting = state.doubting, {}
    requests = []
    for worker, (body, votes, doubt) in doubting.items():
        has_missed = run.live and votes < state.standing.votes
        if has_missed and doubt == "holds" and state.last:
            run.answer(worker, state.last)
            continue
        if has_missed and not state.standing.shown:
            run.set_behind(worker, "model")
            if run.spec.mode.is_sharded:
                run.fail("RestartRequired", f"{run.name(worker)} has missed an update of its pieces. Start all again.")
        requests.append((worker, body))
    return requests


def settle(run: Run) -> None:
    """No further step can have been decided under the plan."""
    state = run.plan
    if state is None or state.is_settled:
        return
    state.is_revoked = state.is_settled = True
    if run.live and state.shown and state.ranks and (round_ := _shown_round(run, state, state.shown)):
        run.commit.round = round_
    elif run.live:
        for worker in state.lost:
            rounds.release(run, worker)


def _leaves_plan(body: m.RequestBody) -> bool:
    return isinstance(body, m.Ready | m.StepChoice | m.Withdraw | m.Compare) or (
        isinstance(body, m.Next) and body.wants != "look"
    )


def _is_wanted(run: Run, state: PlanState) -> bool:
    return (
        run.live
        and not run.stopped
        and (run.stop_at, run.data.balance.moves) == (state.stop_at, state.moves)
        and (run.commit.speculation.is_on or not state.plan.group.number)
        and not run.needs_boundary(state.plan.point)
    )


def _counters(run: Run, is_in_call: bool) -> Progress:
    calls = []
    if is_in_call:
        call = run.progress.calls[-1]
        owed = [] if run.by_files else call.ledger.owed.copy()
        ledger = structs.replace(call.ledger, owed=owed, within={}, bookmarks={})
        calls.append(Call("", call.first_epoch, call.first_step, call.last_step, ledger, call.tally))
    return structs.replace(run.progress, calls=calls, loops={}, results={}, torch_seed=None)


def _catch_up(run: Run, state: PlanState, report: m.PlanReport) -> None:
    before, now = state.standing, report.standing
    state.standing, state.last, state.shown = now, report.last, report.shown
    if now.decided == before.decided:
        return
    state.plan.write(now, run.progress)
    speculation.note_early_sums(run, now.decided - before.decided)
    run.commit.skipped_in_a_row = now.skipped_in_a_row
    run.recovery.has_copy, run.recovery.copying, run.recovery.transfer = False, None, None
    if not state.plan.batch_size or now.used is None:
        return
    lease = run.data.leases.pop(leases.SHARED, None)
    holders = dict.fromkeys([*state.ranks, *state.lost])
    run.data.used = UsedBatch(now.used.assignment, now.used.span, now.used.done, holders)
    run.data.has_further_updates |= now.has_further_updates
    if now.span and lease:
        number = m.lease_number(state.first_lease, now.batches)
        run.data.leases[leases.SHARED] = Lease(number, [now.span], lease.holders, is_resized=lease.is_resized)
    elif now.span:
        run.ledger.give_back(now.span)


def _shown_round(run: Run, state: PlanState, ballot: m.Ballot) -> Round | None:
    """The round that the coordinator would have open now. Its first part stands for the figures of all."""
    assert state.standing.shown is not None
    plan, parts, (optimizers, is_further) = state.plan, {}, state.standing.shown
    for worker in [*state.ranks, *state.lost]:
        ready = parts[worker] = m.Ready(0, plan.point, 0, optimizers, 0, 0.0, 0.0, awaits_script=True)
        if is_further:
            ready.further = state.standing.used
        elif not plan.point.after:
            if (lease := leases.lease_of(run, worker)) is None:
                return None
            ready.assignment = lease.number
            ready.used = plan.files[run.ledger.serial(lease.spans[0])][1] if plan.files else None
    first = next(iter(parts.values()))
    first.weight, first.loss, first.examples, first.tally = ballot.weight, ballot.loss, ballot.examples, ballot.tally
    run.commit.scores += ballot.scores
    awaited = dict.fromkeys(state.ranks)
    return Round(plan.number, parts, awaited, squares={"": ballot.squares}, is_shown=True, lost=state.lost.copy())


def on_usage(run: Run, worker: str, report: m.PlanReport) -> tuple[int, int]:
    """Takes a worker's own timings. Gives the steps and the examples that it has added since its last report."""
    member, usage = run.workers.members[worker], report.usage
    plan, decided, before = member.reported
    if plan != report.plan:
        decided, before = 0, m.Usage()
    if (fresh := report.standing.decided - decided) <= 0:
        return 0, 0
    member.reported = (report.plan, report.standing.decided, usage)
    state = run.plan
    if state and state.plan.name == report.plan and state.plan.batch_size and not state.is_revoked and usage.busy:
        seconds = usage.spent[0] + usage.spent[1] - before.spent[0] - before.spent[1]
        balance.observe_one(run, worker, usage.busy[-fresh:], seconds)
    return usage.steps - before.steps, usage.examples - before.examples
