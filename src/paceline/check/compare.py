"""Finds the first step at which two runs differ by more than rounding.

Training amplifies rounding, so the runs' weights drift apart in any case. What is compared is therefore each step's
own change. A mistake makes that differ at once, while rounding grows from almost nothing.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from paceline.check.way import Kind, Sketch, StepRecord

_GROWTH = 10
"""How many times larger the difference may get from one step to the next."""


@dataclass(frozen=True)
class Tolerance:
    """Relative differences that rounding explains: while the runs have been identical, and once they have not."""

    change: tuple[float, float]
    loss: tuple[float, float]
    quiet: float
    """A gradient so much smaller than the largest is only rounding, as that of a bias before BatchNorm."""

    @classmethod
    def of(cls, epsilon: float) -> "Tolerance":
        """For a model that computes in the type with this `epsilon`."""
        if epsilon < 1e-10:
            return cls((1e-6, 1e-6), (1e-9, 1e-9), 1e-12)
        return cls((1e-3, 3e-2), (1e-5, 1e-2), 1e-5) if epsilon < 1e-6 else cls((0.3, 0.6), (1e-2, 5e-2), 1e-3)


@dataclass(frozen=True)
class Difference:
    """The first one between two runs."""

    step: int
    kind: Kind | None
    """None if one run has ended."""
    name: str
    size: float
    """As a share of what the step changed."""


def quiet_weights(steps: list[StepRecord], tolerance: Tolerance) -> set[str]:
    """The parameters whose gradient is always rounding. Adam moves them all the same, in any direction."""
    quiet = [
        {name for name, rms in step.gradients.items() if rms < tolerance.quiet * max(step.gradients.values())}
        for step in steps
        if step.gradients
    ]
    return set.intersection(*quiet) if quiet else set()


def first_difference(
    ours: list[StepRecord], theirs: list[StepRecord], tolerance: Tolerance, quiet: set[str]
) -> Difference | None:
    """Both lists are in the order of their steps."""
    by_step = {record.step: record for record in theirs}
    pairs = [(record, by_step[record.step]) for record in ours if record.step in by_step]
    nothing = StepRecord(0, None, {}, {}, {})
    has_parted, largest = False, 0.0
    for before, (a, b) in pairwise([(nothing, nothing), *pairs]):
        sizes = _sizes(before, (a, b), quiet)
        limit = max(tolerance.change[has_parted], _GROWTH * largest)
        over = [difference for difference in sizes if difference.size > limit]
        has_losses = a.loss is not None and b.loss is not None
        if not over and has_losses and not math.isclose(a.loss or 0, b.loss or 0, rel_tol=tolerance.loss[has_parted]):
            over = sorted(sizes, key=lambda difference: -difference.size)
        if over:
            return over[0]
        largest = max((difference.size for difference in sizes), default=0.0)
        has_parted |= a.sketches["weight"] != b.sketches["weight"]
    ends = sorted(steps[-1].step if steps else 0 for steps in (ours, theirs))
    return Difference(ends[0] + 1, None, "", math.inf) if ends[0] < ends[1] else None


def _sizes(
    before: tuple[StepRecord, StepRecord], now: tuple[StepRecord, StepRecord], quiet: set[str]
) -> list[Difference]:
    noise, drift = _drift(*before, quiet)
    noise = max(noise, _drift(*now, quiet)[0])
    sizes = []
    for kind in now[0].sketches:
        for name in now[0].sketches[kind] | now[1].sketches[kind]:
            if name in quiet or (kind == "optimizer" and name.rpartition(".")[0] in quiet):
                continue
            a, b, was_a, was_b = (record.sketches.get(kind, {}).get(name) for record in (*now, *before))
            if a is None or b is None or len(a.sums) != len(b.sums):
                size = math.inf
            else:  # Buffers and `state` follow the weights, the quiet ones too.
                slack = 0.0 if kind in ("weight", "optimizer") else 4 * noise + 100 * drift * a.rms
                size = _size(a, b, _change(a, was_a), _change(b, was_b), slack)
            sizes.append(Difference(now[0].step, kind, name, size))
    return sizes


def _change(now: Sketch, before: Sketch | None) -> np.ndarray:
    return np.subtract(now.sums, before.sums if before and len(before.sums) == len(now.sums) else 0.0)


def _size(a: Sketch, b: Sketch, change_a: np.ndarray, change_b: np.ndarray, slack: float) -> float:
    """By the median, since a few elements may be quiet, or lie at the kink of a ReLU."""
    if not a.epsilon:
        return 0.0 if a.sums == b.sums else math.inf
    moved = np.maximum(abs(change_a), abs(change_b))
    if not moved.any():
        return 0.0
    allowed = (8 * a.epsilon * a.rms + slack) * math.sqrt(a.stretch)
    excess = np.maximum(abs(change_a - change_b) - allowed, 0)[moved > 0]
    return float(np.median(excess) / np.sqrt(np.mean(moved[moved > 0] ** 2)))


def _drift(a: StepRecord, b: StepRecord, quiet: set[str]) -> tuple[float, float]:
    """How far apart the weights are: the quiet ones for each element, and the others as a share of their size."""
    noise = drift = 0.0
    for name, ours in a.sketches.get("weight", {}).items():
        if (theirs := b.sketches["weight"].get(name)) and len(theirs.sums) == len(ours.sums):
            gaps = abs(np.subtract(ours.sums, theirs.sums)) / math.sqrt(ours.stretch)
            if name in quiet:
                noise = max(noise, float(gaps.max()))
            elif ours.rms:
                drift = max(drift, float(np.median(gaps)) / ours.rms)
    return noise, drift
