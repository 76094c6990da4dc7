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

_KEEPERS = 16
"""Where each worker has its own lease, news grows with their number. So at most so many get it, spread over the job."""


def delta_for(run: Run, member: Member, made: dict[tuple[int, int, int], JournalDelta]) -> JournalDelta | None:
    """`made` keeps it for the others that are answered at the same moment."""
    if not (member.keeps_journal and run.lockstep and run.recovery.initialized and run.live):
        return None
    has_own_leases = run.by_files or run.spec.mode.period
    spacing = 1 << ((len(run.workers.members) - 1) // _KEEPERS).bit_length()
    if has_own_leases and member.index % spacing and member.told[0] in (0, run.recovery.history):
        return None  # A copy that it has falls behind, but is never of an abandoned history.
    told, member.told = member.told, (run.recovery.history, len(run.progress.calls), len(run.progress.results))
    if told not in made:
        made[told] = delta_since(run, told)
    return made[told]


def delta_since(run: Run, told: tuple[int, int, int]) -> JournalDelta:
    """Whatever is not committed counts in it as still to be done."""
    now, (history, calls, results) = run.progress, told
    calls, results = (max(calls - 1, 0), results) if history == run.recovery.history else (0, 0)
    fresh = dict(islice(now.results.items(), results, None))
    latest = [*now.calls[calls:-1], leases.settled_call(run)] if now.calls else []
    return JournalDelta(calls, results, structs.replace(now, calls=latest, results=fresh, loops=now.loops.copy()))


def recall(run: Run) -> None:
    """Before a first founding: takes over the copy that is furthest on, whose worker becomes the founder."""
    copies = {
        worker: member.journal_copy
        for worker, member in run.workers.members.items()
        if member.journal_copy and member.journal_copy.progress
    }
    if not copies:
        return
    best = max(copies, key=lambda worker: (copies[worker].rank, -run.workers.members[worker].index))
    progress = copies[best].progress
    assert progress is not None
    run.progress, run.recovery.history, run.recovery.initialized_at = progress, copies[best].history, progress.step
    run.admit(best)
    for member in run.workers.members.values():
        member.journal_copy = None
