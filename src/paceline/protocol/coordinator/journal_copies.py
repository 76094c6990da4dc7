"""The workers' copies of the journal, from which a coordinator that has lost its own log goes on.

They are kept in lockstep only, where a copy changes by little with each step. A worker that writes
checkpoints has one more, under any strategy, so that each costs only what is new.
"""

from itertools import islice

from msgspec import structs

from paceline.protocol.coordinator import leases
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.state import Member
from paceline.protocol.journal import JournalDelta

_MAX_COPIES = 16
"""Where each worker has its own lease, a delta grows with their number. So only so many get it, spread over the job."""


def delta_for(run: Run, member: Member, made: dict[tuple[int, int, int], JournalDelta]) -> JournalDelta | None:
    """What `member` lacks of the journal, if it keeps a copy. `made` caches deltas among one event's answers."""
    if not (member.keeps_journal and run.lockstep and run.recovery.initialized and run.live):
        return None
    has_own_leases = run.by_files or run.spec.mode.is_local
    spacing = 1 << ((len(run.workers.members) - 1) // _MAX_COPIES).bit_length()
    if has_own_leases and member.index % spacing and member.told[0] in (0, run.recovery.history):
        return None  # A copy that it has falls behind, but is never of an abandoned history.
    told, member.told = member.told, (run.recovery.history, len(run.progress.calls), len(run.progress.results))
    if told not in made:
        made[told] = delta_since(run, told)
    return made[told]


def delta_since(run: Run, told: tuple[int, int, int]) -> JournalDelta:
    """The journal after what a worker was `told`. Whatever is not committed counts as still to be done."""
    now = run.progress
    history, calls, results = told
    calls, results = (max(calls - 1, 0), results) if history == run.recovery.history else (0, 0)
    fresh = dict(islice(now.results.items(), results, None))
    latest = [*now.calls[calls:-1], leases.settled_call(run)] if now.calls else []
    return JournalDelta(calls, results, structs.replace(now, calls=latest, results=fresh, loops=now.loops.copy()))


def restore(run: Run) -> None:
    """Before the first initialization: takes over the copy that is furthest on. Its worker becomes the initializer."""
    members = run.workers.members
    copies = {name: copy for name, member in members.items() if (copy := member.journal_copy) and copy.progress}
    if not copies:
        return
    best = max(copies, key=lambda worker: (copies[worker].rank, -members[worker].index))
    progress = copies[best].progress
    assert progress is not None
    run.progress = progress
    run.recovery.history = run.recovery.oldest_history = copies[best].history
    run.recovery.initialized_at = progress.step
    run.admit(best)
    for member in members.values():
        member.journal_copy = None
