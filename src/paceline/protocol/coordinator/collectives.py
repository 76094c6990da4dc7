"""Brings the workers of a cut model together for work that any of them asks for.

No worker can run or read such a model alone. So once all are waiting, for whatever reason, each is
told to take part. Those who had asked for something else then ask again.
"""

from paceline.protocol import messages as m
from paceline.protocol.coordinator import replica_groups
from paceline.protocol.coordinator.run import Run


def advance(run: Run) -> bool:
    """Starts one requested operation if every rank waits, and says whether it did."""
    topology, members, requests = run.topology, run.workers.members, run.workers.collective_requests
    if not requests or run.commit.round or topology.connecting:
        return False
    if not topology.number:
        return _save_from_survivors(run)
    idle = sum(map(len, run.unanswered)) - sum(map(run.is_idle, topology.outside))
    if idle < len(topology.ranks):
        return False
    by_rank = [(worker, requests[worker]) for worker in topology.ranks if worker in requests]
    if not by_rank:
        return False
    # Training comes last, so that a checkpoint or a score is of the step at which it was asked for.
    first, chosen = min(by_rank, key=lambda item: item[1].trains)
    callers = {first: chosen} if chosen.alone else {w: request for w, request in by_rank if request.job == chosen.job}
    about: list[tuple[int, int, bytes]] = []
    for worker, request in callers.items():
        rank = members[worker].index
        goes_on = bool(about) and about[-1][1:] == (rank, request.about)
        about.append((about.pop()[0] if goes_on else rank, rank + 1, request.about))
    adds = bool(run.workers.ready)
    arrangement = replica_groups.arrangement(run) if chosen.job == m.SAVE else None
    for worker in topology.ranks:
        order = m.RunCollective(chosen.job, about, worker in callers, adds, topology.number, arrangement=arrangement)
        run.answer(worker, order)
    return True


def refuse_pointless(run: Run) -> bool:
    """Turns away the requests that a loss has made pointless, and says whether there were any."""
    topology, requests = run.topology, run.workers.collective_requests
    callers = (worker for worker in topology.outside if worker in requests) if topology.number else requests
    refused = [
        worker
        for worker in callers
        if requests[worker].purpose == "update"
        or (requests[worker].purpose == "job" and worker not in run.workers.admitted)
    ]
    for worker in refused:
        run.answer(worker, m.Resend())
    return bool(refused)


def _save_from_survivors(run: Run) -> bool:
    """Each writes its own files, which takes no process group."""
    savers = [worker for worker, request in run.workers.collective_requests.items() if request.job == m.SAVE]
    if not savers or (run.plan and not run.plan.is_settled):
        return False
    saver = savers[0]
    everyone = dict.fromkeys([saver, *(worker for some in replica_groups.sources(run) for worker in some)])
    if not all(map(run.is_idle, everyone)):
        return False
    index, arrangement = run.workers.members[saver].index, replica_groups.arrangement(run)
    about = [(index, index + 1, run.workers.collective_requests[saver].about)]
    for worker in everyone:
        run.answer(worker, m.RunCollective(m.SAVE, about, worker == saver, False, 0, arrangement=arrangement))
    return True
