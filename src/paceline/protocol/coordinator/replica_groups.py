"""Keeps a cut model going when its workers change.

A loss breaks the process groups of all. The replica groups that are still complete connect again and go on. A group
that has become complete comes in between two steps, with pieces from its twins or from copies. The session restarts
only if some piece is nowhere.
"""

from collections import Counter
from collections.abc import Iterable

from paceline.protocol import messages as m
from paceline.protocol.coordinator import predictions, rounds, statistics, work
from paceline.protocol.coordinator.run import Run

MAX_FAILURES = 8


def on_open(run: Run, worker: str) -> None:
    """A new member has no pieces, even if its process has had some."""
    if run.spec.mode.is_sharded:
        run.topology.outside[worker] = None
        run.topology.absent.pop(run.workers.members[worker].index, None)


def on_loss(run: Run, worker: str) -> bool:
    """Says whether the process groups are broken by it."""
    if not run.spec.mode.is_sharded:
        return False
    topology, index = run.topology, run.workers.members[worker].index
    is_needed = worker in topology.ranks or worker in topology.connecting
    had_pieces = worker in topology.holders
    for table in (
        topology.ranks,
        topology.outside,
        topology.holders,
        topology.early,
        topology.copies,
        topology.overdue,
    ):
        table.pop(worker, None)
    topology.ending = None if topology.ending == worker else topology.ending
    if is_needed or had_pieces:
        topology.losses, topology.failures = topology.losses + 1, 0
        if is_needed:
            _break(run)
        _restart_unless_whole(run, f"Worker {index} left at step {run.progress.step} with its part of the model.")
    return is_needed


def on_failure(run: Run, number: int, cause: str) -> bool:
    """An operation in the process groups of this number has failed on some worker. Says whether that is news."""
    topology = run.topology
    if not number or number != topology.number:
        return False
    _break(run)
    topology.failures = topology.failures + 1 if topology.failed_at == run.progress.step else 1
    topology.failed_at = run.progress.step
    if topology.failures >= MAX_FAILURES:
        run.fail(
            "ClusterError",
            f"Step {run.progress.step + 1} has failed {MAX_FAILURES} times in a row, though every worker is alive. "
            f"{cause}\nWorkers must reach each other on any port, and NCCL needs room in /dev/shm.",
        )
    _restart_unless_whole(run, cause)
    return True


def can_replace(run: Run, workers: list[str]) -> bool:
    """Whether others have the pieces of these workers, or copies of them."""
    holders, copies = run.topology.holders, run.topology.copies
    size, members = run.spec.mode.group_size, run.workers.members
    held = {members[worker].index % size for worker in holders if worker not in workers}
    held.update(position for worker, positions in copies.items() if worker not in workers for position in positions)
    return run.has_pieces and len(held) == size


def replace_pieces(run: Run, workers: list[str]) -> None:
    """Theirs are wrong, so they get them as a replacement would."""
    for worker in workers:
        run.topology.holders.pop(worker, None)
        run.topology.copies.pop(worker, None)
    _break(run)


def on_holds_pieces(run: Run, worker: str) -> None:
    """The chief has distributed the model, and this worker has its pieces and its copies."""
    if worker in run.topology.ranks:
        _note_holder(run, worker)


def on_connected(run: Run, worker: str, number: int) -> None:
    """Once all have, the ranks are the workers that take part in steps."""
    topology, workers = run.topology, run.workers
    if number != topology.number or worker not in topology.connecting:
        return
    del topology.connecting[worker]
    if topology.connecting:
        return
    topology.was_broken = False
    if not topology.holders:
        return
    _renew_holders(run)
    for name in topology.ranks:
        if name not in workers.admitted:
            run.admit(name)
            run.set_behind(name, "script")
            if not (name in workers.waiting or name in workers.reducing_stats):
                workers.running[name] = None
            _requeue(run, name)
    _dismiss_outsiders(run)


def missing_workers(run: Run) -> list[int]:
    """Those that the session waits for: at its start all listed ones, and then those of the fullest replica group."""
    mode, topology = run.spec.mode, run.topology
    if not mode.is_sharded or topology.number:
        return []
    present = {member.index for member in run.workers.members.values()}
    listed = sorted(set(range(mode.ranks)) - present - topology.absent.keys())
    if not run.recovery.history and (listed or run.complete_groups(run.workers.members)):
        return listed
    return min(filter(lambda some: topology.absent.keys().isdisjoint(some), _gaps(run)), key=len, default=[])


def awaited_from_outside(run: Run) -> list[int]:
    """The missing indices of the replica groups whose other workers wait, while the rest of the job goes on."""
    if not run.topology.outside:
        return []
    return [index for gap in _gaps(run) if len(gap) < run.spec.mode.group_size for index in gap]


def on_absent(run: Run, indices: Iterable[int]) -> None:
    """These will not come, or not in time."""
    run.topology.absent |= dict.fromkeys(indices)


def release_overdue(run: Run) -> bool:
    """Ends their waits for a replica group, so that they can save and leave. Says whether it ended any."""
    topology, workers = run.topology, run.workers
    for worker in topology.overdue:
        request = workers.collective_requests.get(worker)
        waits = worker in workers.waiting or (request is not None and request.purpose == "script")
        if waits and (worker in topology.outside or not topology.number):
            del topology.overdue[worker]
            run.answer(worker, m.Resend())
            return True
    return False


def has_pieces_to_mend(run: Run) -> bool:
    """Whether an early rank is due to get its pieces again. No step may come before that."""
    return any(_has_caught_up(run, worker) for worker in run.topology.early)


def advance(run: Run) -> bool:
    """Tells the workers to connect anew if it is time, and says whether it did."""
    topology = run.topology
    if not run.spec.mode.is_sharded or topology.connecting or run.commit.round:
        return False
    if run.recovery.history and not run.recovery.initialized:
        restart(run, "No worker is left that has the script's latest state.")
        return True
    if topology.number:
        return _dismiss_outsiders(run) or _grow(run)
    if (run.plan and not run.plan.is_settled) or not run.workers.members:
        return False
    present, mode = len(run.workers.members), run.spec.mode
    least = mode.group_size if run.recovery.history else max(present, mode.ranks)
    if not topology.absent and sum(map(len, run.unanswered)) < least:  # Spares most events a look at every worker.
        return False
    if all(not topology.absent.keys().isdisjoint(gap) for gap in _gaps(run)):
        return _end(run)
    complete = run.complete_groups(run.workers.members)
    if not run.recovery.history:
        everyone = [worker for group in complete for worker in group]
        return not (missing_workers(run) or run.workers.expected) and _connect(run, everyone)
    if intact := [worker for group in complete if all(name in topology.holders for name in group) for worker in group]:
        return _connect(run, intact)
    return _connect(run, [worker for group in complete if all(map(run.is_idle, group)) for worker in group])


def sources(run: Run) -> list[list[str]]:
    """For each position: the workers that have its pieces, or failing those a copy of them."""
    size, topology = run.spec.mode.group_size, run.topology
    found: list[list[str]] = [[] for _ in range(size)]
    for worker in topology.holders:
        found[run.workers.members[worker].index % size].append(worker)
    lacking = {position for position, some in enumerate(found) if not some}
    for worker, positions in topology.copies.items() if lacking else ():
        for position in lacking.intersection(positions):
            found[position].append(worker)
    return found


def arrangement(run: Run, receivers: Iterable[str] = ()) -> m.Arrangement:
    """The topology as workers are told it."""

    def indices(workers: Iterable[str]) -> list[int]:
        return sorted(run.workers.members[worker].index for worker in workers)

    topology = run.topology
    return m.Arrangement(
        indices(topology.ranks), indices(receivers), [indices(some) for some in sources(run)], topology.keepers,
        topology.was_broken, topology.losses,
    )  # fmt: skip


def _break(run: Run) -> None:
    topology = run.topology
    topology.number, topology.connecting, topology.was_broken = 0, {}, True
    run.commit.group = None


def _restart_unless_whole(run: Run, cause: str) -> None:
    is_begun = run.recovery.history or run.recovery.initializer
    if is_begun and not (run.has_pieces and all(sources(run))):
        restart(run, cause)


def restart(run: Run, cause: str) -> None:
    """Ends the session, so that all workers begin it again."""
    origin = "the last checkpoint" if run.spec.directory else "the beginning, as the Session has no directory"
    run.fail(
        "RestartRequired", f"{cause} Start every worker again, as `paceline run` does; they will go on from {origin}."
    )


def _gaps(run: Run) -> list[list[int]]:
    """The missing indices of each replica group that was listed or has a member."""
    mode, present = run.spec.mode, {member.index for member in run.workers.members.values()}
    size = mode.group_size
    groups = sorted({*range(mode.ranks // size), *(index // size for index in present)})
    return [[index for index in range(group * size, (group + 1) * size) if index not in present] for group in groups]


def _grow(run: Run) -> bool:
    """Between two steps: takes in the groups that have become complete, and mends the pieces of early ranks."""
    topology, waiting = run.topology, run.workers.waiting
    if not (topology.outside or topology.early) or len(waiting) < len(topology.ranks):
        return False
    arrivals = run.arrivals()
    if not (arrivals or has_pieces_to_mend(run)) or not all(sources(run)):
        return False
    return all(worker in waiting for worker in topology.ranks) and _connect(run, [*topology.ranks, *arrivals])


def _has_caught_up(run: Run, worker: str) -> bool:
    """Its script has no code left to replay before it gets the donor's state."""
    request, donor = run.workers.waiting.get(worker), run.donor
    if request is None or request.wants == "epoch":
        return False
    return request.wants != "look" or donor is None or request.point >= run.workers.members[donor].point


def _connect(run: Run, workers: list[str]) -> bool:
    """Makes these the ranks, once they and those that have to send them pieces are all waiting."""
    topology, members = run.topology, run.workers.members
    size, found = run.spec.mode.group_size, sources(run)
    receivers = [worker for worker in workers if worker not in topology.holders] if topology.holders else []
    positions = dict.fromkeys(members[worker].index % size for worker in receivers)
    everyone = dict.fromkeys([*workers, *(sender for position in positions for sender in found[position])])
    if not workers or not all(map(run.is_idle, everyone)):
        return False
    outsiders = everyone.keys() & topology.holders.keys() - set(workers)
    are_level = all(_is_level(run, outsider, workers) for outsider in outsiders)
    if topology.number and not are_level and has_pieces_to_mend(run):
        restart(run, "The only worker with some pieces of the model cannot go on to where the others are.")
        return True
    topology.number, topology.connecting = run.number(), everyone
    topology.ranks = dict.fromkeys(sorted(workers, key=lambda worker: members[worker].index))
    topology.outside = {worker: None for worker in members if worker not in topology.ranks}
    topology.was_broken |= bool(topology.early)  # Passes may have run on pieces that lacked an edit.
    is_boundary = are_level and all(worker in run.workers.waiting for worker in workers if worker in topology.holders)
    topology.early = {worker: None for worker in receivers if not (is_boundary and _has_caught_up(run, worker))}
    topology.keepers = _keepers(run) if len(workers) == size else []
    gpus = {members[worker].gpu for worker in workers} - {""}
    order = m.RunCollective(
        m.CONNECT, [], False, False, topology.number, next(iter(topology.ranks)), len(gpus) == len(workers),
        arrangement(run, receivers),
    )  # fmt: skip
    run.commit.group = None
    for worker in everyone:
        run.answer(worker, order)
    return True


def _is_level(run: Run, outsider: str, workers: list[str]) -> bool:
    """Whether its script has come as far as theirs. If it waits in an evaluation, an edit may be still to come."""
    if (request := run.workers.waiting.get(outsider)) is None:
        operation = run.workers.collective_requests.get(outsider)
        return operation is not None and operation.trains
    theirs = filter(None, map(run.workers.waiting.get, workers))
    return any((other.point, other.wants == "look") == (request.point, request.wants == "look") for other in theirs)


def _keepers(run: Run) -> list[list[int]]:
    """For a lone replica group. A copy goes to a host that has none yet, and there to the worker that has fewest."""
    members = [run.workers.members[worker] for worker in run.topology.ranks]
    load = Counter[int]()
    keepers = []
    for position, owner in enumerate(members if run.spec.mode.copies > 1 else ()):
        others, hosts, chosen = members[position + 1 :] + members[:position], {owner.host}, []
        for _ in range(min(run.spec.mode.copies - 1, len(others))):
            keeper = min(others, key=lambda other: (other.host in hosts, load[other.index]))
            others.remove(keeper)
            hosts.add(keeper.host)
            load[keeper.index] += 1
            chosen.append(keeper.index)
        keepers.append(chosen)
    return keepers


def _renew_holders(run: Run) -> None:
    """They are the ranks that are not early. Where that leaves a position none, its sources stay, to send it again."""
    topology, size = run.topology, run.spec.mode.group_size
    before, holders = sources(run), topology.holders
    topology.holders, topology.copies = {}, {}
    for name in topology.ranks:
        if name not in topology.early:
            _note_holder(run, name)
    for position in [position for position, some in enumerate(sources(run)) if not some]:
        for name in before[position]:
            if name in holders and run.workers.members[name].index % size == position:
                topology.holders[name] = None
            else:
                topology.copies.setdefault(name, []).append(position)


def _note_holder(run: Run, worker: str) -> None:
    topology, index = run.topology, run.workers.members[worker].index
    topology.holders[worker] = None
    if positions := [position for position, keepers in enumerate(topology.keepers) if index in keepers]:
        topology.copies[worker] = positions


def _dismiss_outsiders(run: Run) -> bool:
    """If no rank has the script's state, the donor stays until it has sent that. Says whether any has gone."""
    workers = run.workers
    leaving = [worker for worker in run.topology.outside if worker in workers.admitted]
    if leaving and not any(map(run.is_current, run.topology.ranks)):
        can_send = (worker for worker in leaving if worker not in workers.collective_requests)
        donor = next(filter(run.is_current, can_send), None)
        leaving = [worker for worker in leaving if worker != donor]
    for worker in leaving:
        _dismiss(run, worker)
    return bool(leaving)


def _dismiss(run: Run, worker: str) -> None:
    """Its replica group is incomplete, so the others go on without it."""
    workers = run.workers
    rounds.release(run, worker)
    for table in (workers.admitted, workers.behind, workers.running):
        table.pop(worker, None)
    if request := workers.waiting.get(worker):
        run.start_waiting(worker, request)
    statistics.release(run, worker)
    if worker in run.work.working:
        predictions.release(run, worker)
    else:
        work.release(run, worker)
    _requeue(run, worker)


def _requeue(run: Run, worker: str) -> None:
    """Its queue for shared work depends on whether it is admitted."""
    if request := run.work.working.get(worker):
        work.on_work(run, worker, request)


def _end(run: Run) -> bool:
    """No replica group can be completed. One worker has the survivors save, and then ends the session."""
    topology, workers = run.topology, run.workers
    gone = next(index for gap in _gaps(run) for index in gap if index in topology.absent)
    size = run.spec.mode.group_size
    text = f"Worker {gone} has ended or has not come within PACELINE_PATIENCE, and this layout needs all {size} workers"
    text += " of a replica group." if run.spec.mode.ranks > size else "."
    if run.donor is None or not run.spec.directory:
        run.fail("JobError", f"{text} Start the job again; it resumes on any layout.")
        return True
    can_save = (name for name in (*workers.waiting, *workers.collective_requests) if run.is_current(name))
    if topology.ending or (saver := next(can_save, None)) is None:
        return False
    topology.ending = saver
    run.answer(saver, m.SaveAndEnd(text))
    return True
