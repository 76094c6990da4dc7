"""The workers' copies of the journal, from which a coordinator that has lost its own log goes on.

They are kept in lockstep only, where a copy changes by little with each step. A worker that writes
checkpoints has one more, under any strategy, so that each costs only what is new.
"""

from itertools import islice

from msgspec import structs

from paceline.protocol import leases
from paceline.protocol.journal import Progress
from paceline.protocol.messages import News
from paceline.protocol.run import Run, Seat

_KEEPERS = 16
"""Where each worker has its own lease, news grows with their number. So at most so many get it, spread over the job."""


def news_for(run: Run, seat: Seat, made: dict[tuple[int, int, int], News]) -> News | None:
    """`made` keeps it for the others that are answered at the same moment."""
    if not (seat.remembers and run.lockstep and run.founded and run.live):
        return None
    has_own_leases = run.by_files or run.terms.mode.period
    spacing = 1 << ((len(run.seats) - 1) // _KEEPERS).bit_length()
    if has_own_leases and seat.index % spacing and seat.told[0] in (0, run.history):
        return None  # A copy that it has falls behind, but is never of an abandoned history.
    told, seat.told = seat.told, (run.history, len(run.progress.calls), len(run.progress.results))
    if told not in made:
        made[told] = news_since(run, told)
    return made[told]


def news_since(run: Run, told: tuple[int, int, int]) -> News:
    """Whatever is not committed counts in it as still to be done."""
    now, (history, calls, results) = run.progress, told
    calls, results = (max(calls - 1, 0), results) if history == run.history else (0, 0)
    fresh = dict(islice(now.results.items(), results, None))
    latest = [*now.calls[calls:-1], leases.settled_call(run)] if now.calls else []
    return News(calls, results, structs.replace(now, calls=latest, results=fresh, loops=now.loops.copy()))


def updated(copy: Progress | None, news: News) -> Progress | None:
    """None if some news was missed."""
    if not (news.calls or news.results):
        return news.progress
    if copy is None or len(copy.calls) < news.calls or len(copy.results) != news.results:
        return None
    copy.calls[news.calls :] = news.progress.calls
    copy.results |= news.progress.results
    return structs.replace(news.progress, calls=copy.calls, results=copy.results)


def recall(run: Run) -> None:
    """Before a first founding: takes over the copy that is furthest on, whose worker becomes the founder."""
    copies = {worker: seat.memory for worker, seat in run.seats.items() if seat.memory and seat.memory.progress}
    if not copies:
        return
    best = max(copies, key=lambda worker: (copies[worker].rank, -run.seats[worker].index))
    progress = copies[best].progress
    assert progress is not None
    run.progress, run.history, run.founded_at = progress, copies[best].history, progress.step
    run.admit(best)
    for seat in run.seats.values():
        seat.memory = None
