"""Spreads the model over other servers when one has joined the job, or wants to leave it.

The donor copies the servers' state while no update is made. The session is then initialized from that copy, as after
a server's death, so no step is lost.
"""

from paceline.protocol import messages as m
from paceline.protocol.coordinator import commits, recovery
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.servers import Servers


def advance(run: Run, servers: Servers) -> bool:
    """Begins or ends the copy if it can, and says whether it did."""
    state, workers = run.recovery, run.workers
    state.must_resize = _is_due(run, servers)
    if state.copying:
        return False
    if state.resizer:
        resizer, state.resizer = state.resizer, None
        if state.must_resize and state.has_copy and resizer == run.donor:
            recovery.forget_state(run, servers)
        return True
    if not state.must_resize or run.commit.round or (donor := run.donor) is None or donor not in workers.waiting:
        return False
    if run.lockstep and (workers.running or workers.ready or workers.reducing_stats):
        return False  # The step that is under way ends first.
    state.resizer, state.copying = donor, (donor, run.number())
    commits.screen_all(run, servers)
    run.answer(donor, m.CopyServerState(state.copying[1], resizes=True))
    return True


def _is_due(run: Run, servers: Servers) -> bool:
    if not (run.spec.mode.takes_servers and run.recovery.initialized and servers.is_outdated):
        return False
    trains_on = any(run.workers.members[worker].point != m.END for worker in run.workers.admitted)
    return trains_on and not run.stopped
