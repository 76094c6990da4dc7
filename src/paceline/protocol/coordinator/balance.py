"""Divides a batch's work by the speed of the workers, so that a slow one holds the others up less.

With more slices than workers, a slow one carries fewer. With one slice each, their sizes change, if the result
allows it. A change costs the workers what they have prefetched, and new sizes cost a compiled model a compilation.
So shares move only for a clear gain that has shown twice running, and each move doubles the time until the next.
"""

import heapq
from collections.abc import Sequence
from statistics import median

from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.state import LoadBalance
from paceline.protocol.messages import Ready, SliceShare

EVEN = 1024
"""A slice's size, as a share, while all are equal."""
_LEAST = EVEN // 16
_SAMPLES, _FEWEST_SAMPLES = 15, 5
_SLOW_SECONDS = 5.0
"""Once the steps have taken so long, the fewest samples will do."""
_FIRST_SECONDS, _LONGEST_SECONDS = 1.0, 60.0
_CLEAR_GAIN = 1.15


def counts(run: Run, workers: list[str]) -> list[int]:
    """How many slices of the next batch each worker carries."""
    if run.slices > len(workers) and (shares := _shares(run, workers)):
        return shares
    return _even_counts(run.slices, len(workers))


def portions(run: Run, workers: list[str]) -> list[SliceShare | None]:
    """The size of each worker's slice of the next batch. All are None while the slices are equal."""
    if not (shares := _shares(run, workers)) or not _may_resize(run, len(workers)):
        return [None] * len(workers)
    sizes: list[SliceShare | None] = []
    before, total = 0, sum(shares)
    for share in shares:
        sizes.append(SliceShare(before, share, total))
        before += share
    return sizes


def must_keep_sizes(run: Run) -> bool:
    """Whether slices of unequal sizes would change the result, and the user has not allowed that."""
    return (run.data.size_matters or run.progress.slices > 0) and not run.spec.mode.always_resizes


def observe(run: Run, parts: dict[str, Ready]) -> None:
    """Takes the timings of a step that the coordinator has decided, and moves the shares if that is a clear gain."""
    is_joined = any(ready.is_joined for ready in parts.values())
    if len(parts) != len(run.workers.admitted) or is_joined or not _may_move(run):
        return
    balance = run.data.balance
    if balance.times.keys() != parts.keys() or balance.slices != run.slices:
        run.data.balance = LoadBalance(times={worker: [] for worker in parts}, slices=run.slices)
    for worker, ready in parts.items():
        _record(run.data.balance, worker, [ready.spent[0] + ready.spent[1]], ready.spent[0] + ready.spent[1])
    _review(run)


def observe_one(run: Run, worker: str, latest: Sequence[float], seconds: float) -> None:
    """As `observe`, for a worker's report of `seconds` of work under a plan, with the times of its `latest` steps."""
    balance = run.data.balance
    if worker in balance.times and len(balance.times) == len(run.workers.admitted) and _may_move(run):
        _record(balance, worker, latest, seconds)
        if worker == run.chief:
            _review(run)


def _may_move(run: Run) -> bool:
    workers = len(run.workers.admitted)
    return workers > 1 and not run.spec.mode.is_sharded and (run.slices > workers or _may_resize(run, workers))


def _record(balance: LoadBalance, worker: str, latest: Sequence[float], seconds: float) -> None:
    balance.times[worker] = [*balance.times[worker], *latest][-_SAMPLES:]
    balance.seconds[worker] = balance.seconds.get(worker, 0.0) + seconds


def _review(run: Run) -> None:
    if (busy := _usual_seconds(run.data.balance)) is None:
        return
    balance = run.data.balance
    by_count = run.slices > len(busy)
    even = dict(zip(busy, _even_counts(run.slices, len(busy)) if by_count else [EVEN] * len(busy), strict=True))
    speeds = {worker: (balance.shares or even)[worker] / seconds for worker, seconds in busy.items()}
    better = _counts_by_speed(speeds, run.slices) if by_count else _sizes_by_speed(speeds, run.spec.mode.max_slice)
    longest = max(better[worker] / speed for worker, speed in speeds.items())
    is_gain = max(busy.values()) > _CLEAR_GAIN * longest
    if is_gain and balance.has_seen_gain:
        is_even = max(even[worker] / speed for worker, speed in speeds.items()) <= _CLEAR_GAIN * longest
        balance.shares = {} if is_even else better
        balance.moves += 1
        is_gain = False
    balance.has_seen_gain = is_gain


def _may_resize(run: Run, workers: int) -> bool:
    return run.slices == workers and run.spec.mode.max_slice > 1 and not must_keep_sizes(run)


def _shares(run: Run, workers: list[str]) -> list[int]:
    """Empty unless they were set for just these workers and this number of slices."""
    balance = run.data.balance
    shares = balance.shares
    if len(shares) != len(workers) or balance.slices != run.slices or not all(worker in shares for worker in workers):
        return []
    return [shares[worker] for worker in workers]


def _usual_seconds(balance: LoadBalance) -> dict[str, float] | None:
    """Each worker's for a step, if it is time to look at them."""
    seconds = max(balance.seconds.values())
    samples = _SAMPLES if seconds < _SLOW_SECONDS else _FEWEST_SAMPLES
    is_due = seconds >= min(_FIRST_SECONDS * 2 ** min(balance.moves, 16), _LONGEST_SECONDS)
    if not is_due or any(len(times) < samples for times in balance.times.values()):
        return None
    busy = {worker: median(times) for worker, times in balance.times.items()}
    balance.times, balance.seconds = {worker: [] for worker in busy}, {}
    return busy if all(0 < seconds < 1e9 for seconds in busy.values()) else None


def _even_counts(slices: int, workers: int) -> list[int]:
    each, extra = divmod(slices, workers)
    return [each + 1] * extra + [each] * (workers - extra)


def _counts_by_speed(speeds: dict[str, float], slices: int) -> dict[str, int]:
    """One each, so that every script sees every step. Each further slice goes to whoever would finish it first."""
    carried = dict.fromkeys(speeds, 1)
    finishes = sorted((2 / speed, worker) for worker, speed in speeds.items())
    for _ in range(slices - len(speeds)):
        worker = finishes[0][1]
        carried[worker] += 1
        heapq.heapreplace(finishes, ((carried[worker] + 1) / speeds[worker], worker))
    return carried


def _sizes_by_speed(speeds: dict[str, float], max_slice: float) -> dict[str, int]:
    """In proportion, except that none exceeds `max_slice` equal ones. The others take what that leaves."""
    shares = {}
    left, speed_left = float(EVEN * len(speeds)), sum(speeds.values())
    for worker, speed in sorted(speeds.items(), key=lambda item: -item[1]):
        share = min(left * speed / max(speed_left, speed), max_slice * EVEN)
        shares[worker] = max(int(share), _LEAST)
        left, speed_left = left - share, speed_left - speed
    return shares
