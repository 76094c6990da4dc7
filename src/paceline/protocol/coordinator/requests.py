"""Routes a member's requests to the modules that decide them, and builds the view that goes with each answer."""

from paceline.protocol import messages as m
from paceline.protocol.coordinator import (
    boundaries,
    calls,
    commits,
    comparisons,
    epoch_loops,
    journal_copies,
    leases,
    plans,
    poison,
    recovery,
    replica_groups,
    rounds,
    speculation,
    statistics,
    transfers,
    work,
)
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.servers import Servers
from paceline.protocol.journal import JournalDelta

_BESIDE_WORK = (m.Work, m.TakeSnapshot, m.Stop, m.HookState, m.Epochs, m.CollectiveRequest, m.Compare, m.WeightHashes)
_ABOUT_GROUPS = (m.Connected, m.OperationFailed, m.HoldsPieces)


def on_request(run: Run, servers: Servers, name: str, body: m.RequestBody) -> None:
    """Handles a request from a member of `run`. The answer may come now, or after later events."""
    # A new request replaces one that its sender has stopped waiting for.
    if run.stop_waiting(name) and name in run.workers.admitted:
        run.workers.running[name] = None
    if (run.work.jobs or run.work.predictions or run.work.working) and not isinstance(
        body, _BESIDE_WORK + _ABOUT_GROUPS
    ):
        is_nested = isinstance(body, m.Next) and body.wants == "look" and work.is_merging(run, name)
        run.stop_working(name) if is_nested else work.release(run, name)
    if run.failure:
        run.answer(name, run.failure)
        return
    transfers.on_other_request(run, name, body)
    if not isinstance(body, m.WeightHashes):
        comparisons.drop(run, name)
    if isinstance(body, m.Next | m.Ready | m.Work):
        rounds.on_other_request(run, servers, name)
    match body:
        case m.Ready() if run.closed:
            run.answer(name, m.Decision("stale"))
        case m.Ready():
            move(run, name, body.point)
            commits.on_ready(run, servers, name, body)
            if run.spec.mode.is_sharded and body.broken_group:
                _on_failure(run, servers, body.broken_group, "A sum has failed.")
        case m.Compare() | m.WeightHashes() if run.closed:
            run.answer(name, m.Compared())
        case m.Compare():
            comparisons.on_compare(run, name, body)
        case m.WeightHashes():
            comparisons.on_hashes(run, name, body)
        case m.AllReduceStats():
            statistics.on_request(run, name, body)
        case m.CollectiveRequest() if run.closed:
            run.answer(name, run.closed)
        case m.CollectiveRequest() if (round_ := run.commit.round) and round_.is_shown and name in round_.awaited:
            run.fail("UsageError", "A cut model cannot be run or read between `backward` and optimizer.step().")
            run.answer(name, run.failure or m.Ok())
        case m.CollectiveRequest():
            run.workers.collective_requests[name] = body
        case m.Connected():
            replica_groups.on_connected(run, name, body.number)
            run.answer(name, m.Ok())
        case m.HoldsPieces():
            replica_groups.on_holds_pieces(run, name)
            run.answer(name, m.Ok())
        case m.OperationFailed():
            _on_failure(run, servers, body.number, body.cause)
            run.answer(name, run.failure or m.Ok())
        case m.Vote():
            if body.squares is None and run.commit.round and run.commit.round.number == body.round:
                _on_failure(run, servers, run.topology.number, body.cause)
            if run.failure:
                run.answer(name, run.failure)
                return
            commits.on_vote(run, servers, name, body)
        case m.StepChoice():
            rounds.on_choice(run, name, body)
        case m.Next():
            move(run, name, body.point)
            boundaries.on_next(run, name, body)
        case m.Initialized():
            recovery.on_initialized(run, name, body)
        case m.StateOffered():
            transfers.on_offered(run, name, body)
        case m.Work():
            work.on_work(run, name, body)
        case m.TakeSnapshot():
            available = run.live and run.recovery.initialized and run.workers.behind.get(name) != "model"
            if available and run.spec.mode.servers and body.unless_step != run.progress.step:
                servers.snapshot(name, body.optimizer)
            run.answer(name, m.SnapshotTaken(journal_copies.delta_since(run, body.told) if available else None))
        case m.PrepareSnapshot():
            if run.live and run.recovery.initialized and run.spec.mode.servers:
                servers.append(m.SnapshotSoon(servers.sources))
            run.answer(name, m.Ok())
        case m.Resume():
            run.answer(name, calls.on_resume(run, body))
        case m.HookState():
            run.hook_state = run.hook_state if body.state is None else body.state
            run.answer(name, m.HookState(run.hook_state if body.state is None else None))
        case m.Epochs():
            epoch_loops.on_epochs(run, name, body)
        case m.Stop():
            run.stop_at = body.at_step if run.stop_at is None else min(run.stop_at, body.at_step)
            commits.screen_all(run, servers)
            run.answer(name, m.Ok())
        case m.Withdraw():
            commits.on_withdraw(run, servers, name)
            run.answer(name, m.Ok())
        case m.Finish():
            run.closed = m.Closed(body.where, run.workers.members[name].index)
            for worker in [name, *run.workers.waiting, *run.workers.collective_requests]:
                request = run.workers.waiting.get(worker)
                if request is None:
                    run.answer(worker, run.closed)
                else:
                    boundaries.on_next(run, worker, request)
        case m.Fail():
            run.fail(body.error, body.text)
            run.answer(name, m.Ok())
        case _:
            run.answer(name, m.Refused("UsageError", f"A worker cannot send {type(body).__name__}."))


def _on_failure(run: Run, servers: Servers, number: int, cause: str) -> None:
    if replica_groups.on_failure(run, number, cause) and run.live:
        commits.screen_all(run, servers)


def move(run: Run, name: str, point: m.ProgramPoint) -> None:
    """Records where a worker's script is. One that has moved on gives its leases back, unless a round has them."""
    member = run.workers.members[name]
    if point != member.point:
        member.point, member.moved_at = point, run.work_done
        if run.commit.round is None or name not in run.commit.round.parts:
            leases.release(run, name)


class ViewBuilder:
    """Makes the views for one event's answers. What they have in common is worked out once."""

    def __init__(self, run: Run, servers: Servers) -> None:
        self._run = run
        self._servers = servers
        self._leader = run.leader if run.live else None
        self._sums_early = speculation.sums_early(run)
        self._boundaries: dict[m.ProgramPoint, bool] = {}
        self._deltas: dict[tuple[int, int, int], JournalDelta] = {}

    def view(self, name: str) -> m.View:
        """The session as worker `name` should see it."""
        run, servers = self._run, self._servers
        progress = run.progress
        member = run.workers.members[name]
        leader = name == self._leader
        current = run.is_current(name)
        delta = journal_copies.delta_for(run, member, self._deltas)
        return m.View(
            progress.step,
            progress.updates,
            progress.examples,
            progress.loss_scale if run.spec.scales_loss else 1.0,
            run.recovery.history,
            stop=run.stopped or run.closed is not None,
            current=current,
            chief=run.closed.chief == member.index if run.closed else name == run.chief,
            leader=leader,
            needs_boundary=not current or member.overtaken_at == member.point or self._needs_boundary(member.point),
            save=leader and not run.stopped and servers.needs_checkpoint,
            index=servers.index,
            shard_map=servers.shard_map if run.spec.mode.servers else None,
            stop_at=run.stop_at,
            tally=progress.calls[member.point.call - 1].tally if 0 < member.point.call <= len(progress.calls) else [],
            delta=delta,
            sums_early=self._sums_early,
            slices=progress.slices or run.spec.slices,
            torch_seed=progress.torch_seed,
            plan=plans.plan_for(run, name, with_files=delta is not None),
            failed=poison.failed_batches(run, member.point.call) if run.poison.failures else [],
            is_outside=name in run.topology.outside,
        )

    def _needs_boundary(self, point: m.ProgramPoint) -> bool:
        if point not in self._boundaries:
            self._boundaries[point] = self._run.needs_boundary(point)
        return self._boundaries[point]
