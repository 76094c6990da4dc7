"""Sizes the slices of a batch by the speed of their workers, so that a slow one holds the others up less.

New sizes cost the workers what they have prefetched, and a compiled model a compilation. So shares move
only for a clear gain that has shown twice running, and each move doubles the time until the next.
"""

from statistics import median

from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.state import LoadBalance
from paceline.protocol.messages import Ready, SliceShare

EVEN = 1024
"""A worker's share while all are equal."""
_LEAST = EVEN // 16
_SAMPLES = 15
_FIRST_SECONDS, _LONGEST_SECONDS = 1.0, 60.0
_CLEAR_GAIN = 1.15


def of(run: Run, workers: list[str]) -> list[SliceShare | None]:
    """Each worker's share of the next batch, in order. All are None while the slices are equal."""
    shares = run.data.balance.shares
    if len(shares) != len(workers) or not all(worker in shares for worker in workers):
        return [None] * len(workers)
    portions: list[SliceShare | None] = []
    before, total = 0, sum(shares.values())
    for worker in workers:
        portions.append(SliceShare(before, shares[worker], total))
        before += shares[worker]
    return portions


def observe(run: Run, parts: dict[str, Ready]) -> None:
    """Takes the timings of a step that has been decided, and moves the shares if that is a clear gain."""
    balance = run.data.balance
    if run.spec.mode.max_slice == 1 or not 1 < len(parts) == len(run.workers.admitted):
        return
    if balance.times.keys() != parts.keys():
        balance = run.data.balance = LoadBalance(times={worker: [] for worker in parts})
    for worker, ready in parts.items():
        times = balance.times[worker]
        times[:] = [*times[1 - _SAMPLES :], ready.spent[0] + ready.spent[1]]
    balance.seconds += max(times[-1] for times in balance.times.values())
    if len(times) < _SAMPLES or balance.seconds < min(_FIRST_SECONDS * 2**balance.moves, _LONGEST_SECONDS):
        return
    busy = {worker: median(times) for worker, times in balance.times.items()}
    balance.times, balance.seconds = {worker: [] for worker in parts}, 0.0
    if not all(0 < seconds < 1e9 for seconds in busy.values()):
        return
    speeds = {worker: balance.shares.get(worker, EVEN) / seconds for worker, seconds in busy.items()}
    better = _by_speed(speeds, run.spec.mode.max_slice * EVEN)
    longest = max(better[worker] / speed for worker, speed in speeds.items())
    is_gain = max(busy.values()) > _CLEAR_GAIN * longest
    if is_gain and balance.has_seen_gain:
        is_even = max(EVEN / speed for speed in speeds.values()) <= _CLEAR_GAIN * longest
        balance.shares = {} if is_even else better
        balance.moves = min(balance.moves + 1, 16)
        is_gain = False
    balance.has_seen_gain = is_gain


def _by_speed(speeds: dict[str, float], most: float) -> dict[str, int]:
    """In proportion, except that none gets more than `most`. The others take what that leaves."""
    shares = {}
    left, speed_left = float(EVEN * len(speeds)), sum(speeds.values())
    for worker, speed in sorted(speeds.items(), key=lambda item: -item[1]):
        share = min(left * speed / max(speed_left, speed), most)
        shares[worker] = max(int(share), _LEAST)
        left, speed_left = left - share, speed_left - speed
    return shares
