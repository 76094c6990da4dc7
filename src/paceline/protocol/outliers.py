"""When one worker's gradient is suspect. The worker knows its recent norms, and the coordinator those of its peers."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median

from paceline.protocol.step import Ready

FACTOR = 32.0
"""A norm is far outside others if it is so many times larger or smaller."""
RECENT_STEPS = 64


class RecentNorms:
    """A worker's own, of the latest applied updates of each set of optimizers."""

    def __init__(self) -> None:
        self._norms: dict[tuple[int, ...], deque[float]] = {}

    def add(self, optimizers: tuple[int, ...], norm: float) -> None:
        """Of a gradient that has counted."""
        if optimizers not in self._norms:
            self._norms[optimizers] = deque(maxlen=RECENT_STEPS)
        self._norms[optimizers].append(norm)

    def usual_range(self, optimizers: tuple[int, ...]) -> tuple[float, float] | None:
        """None until there has been a gradient other than zero."""
        norms = self._norms.get(optimizers)
        return (min(norms) / FACTOR, largest * FACTOR) if norms and (largest := max(norms)) else None


def own_norm(ready: Ready) -> float | None:
    """NaN if the loss is not finite. None for a gradient that is not judged, such as a loss scale's overflow."""
    if ready.check is None or not ready.check.has_weight or ready.own_norm is None:
        return None
    if not math.isfinite(ready.loss):
        return math.nan
    return None if ready.check.may_overflow and not math.isfinite(ready.own_norm) else ready.own_norm


def is_unusual(ready: Ready) -> bool:
    """By what its own worker knows."""
    if ready.check is None or (norm := own_norm(ready)) is None:
        return False
    return not math.isfinite(norm) or is_outside(norm, ready.check.usual)


def is_outside(norm: float, usual: tuple[float, float] | None) -> bool:
    """Of a range from `RecentNorms`."""
    return usual is not None and not usual[0] <= norm <= usual[1]


def is_suspect(ready: Ready, peers: Sequence[Ready]) -> bool:
    """Whether it is not finite, or far outside both its worker's recent ones and its peers', as far as those exist."""
    if ready.check is None or (norm := own_norm(ready)) is None:
        return False
    if not math.isfinite(norm):
        return True
    theirs = [other for peer in peers if peer is not ready and (other := own_norm(peer)) and math.isfinite(other)]
    if ready.check.usual is None:  # Of two that are far apart, either may be wrong. The larger would do the harm.
        return bool(theirs) and norm > FACTOR * median(theirs)
    return is_unusual(ready) and not (theirs and median(theirs) / FACTOR <= norm <= median(theirs) * FACTOR)


def describe_norm(norm: float) -> str:
    """To follow "a gradient"."""
    return f"of norm {norm:.3g}" if math.isfinite(norm) else "or loss that is not finite"
