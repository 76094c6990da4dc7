"""What the workers of a group tell each other within a step, with no coordinator between them.

Each brings one message, and all get the same merger of them. No worker gets it before all have brought theirs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import field

from paceline.protocol.journal import tallied
from paceline.protocol.step import Message

Reduction = Literal["sum", "min", "max"]
_COMPARED_DRAWS = 16


class Arrival(Message):
    """A worker has come to the sum of a gradient, and will see it through."""

    optimizers: tuple[int, ...]
    weight: float
    first: int
    """The lowest rank that has any weight."""


class Numbers(Message):
    """A term of a small sum within a pass, as for SyncBatchNorm."""

    key: str
    op: Reduction
    values: list[float]


class Ballot(Message):
    """A worker holds the complete sum, and says whether the step may be decided under the plan."""

    agrees: bool
    terms: int = 0
    """A hash of what must be the same on all."""
    weight: float = 0.0
    loss: float = 0.0
    """A mean over `weight`."""
    examples: int = 0
    squares: float = 0.0
    """Its part of the sum's squared norm."""
    tally: list[float] = field(default_factory=list)
    scores: list[bytes] = field(default_factory=list)
    draws: list[int] = field(default_factory=list)
    weight_sample: dict[int, int] = field(default_factory=dict)


class Choice(Message):
    """What a script that steps by itself has done with the sum. The fields are as in StepChoice and Ballot."""

    agrees: bool
    terms: int = 0
    steps: bool = False
    squares: float = 0.0
    scale: float = 1.0


class Mismatch(Message):
    """The merger of messages that are about different things. The step goes through the coordinator."""


PeerMessage = Arrival | Numbers | Ballot | Choice | Mismatch


def _unless_nan(choose: Callable[[Sequence[float]], float]) -> Callable[[Sequence[float]], float]:
    return lambda column: math.nan if any(map(math.isnan, column)) else choose(column)


REDUCTIONS: dict[str, Callable[[Sequence[float]], float]] = {
    "sum": sum,
    "min": _unless_nan(min),
    "max": _unless_nan(max),
}


def is_same_norm(a: float, b: float) -> bool:
    """Of squared norms, from hosts that may round differently when they clip."""
    return math.isclose(a, b, rel_tol=1e-5) or (math.isnan(a) and math.isnan(b))


def merged_samples(samples: Sequence[dict[int, int]]) -> dict[int, int] | None:
    """Of workers' weights. None if two differ."""
    union = {key: value for sample in samples for key, value in sample.items()}
    return union if all(sample.items() <= union.items() for sample in samples) else None


def merged(a: PeerMessage, b: PeerMessage) -> PeerMessage:
    """`a` stands for lower ranks than `b`."""
    if type(a) is Ballot and type(b) is Ballot:
        return _merged_ballots(a, b)
    if type(a) is Arrival and type(b) is Arrival and a.optimizers == b.optimizers:
        return Arrival(a.optimizers, a.weight + b.weight, a.first if a.weight else b.first)
    if type(a) is Choice and type(b) is Choice:
        is_alike = (a.terms, a.steps, a.scale) == (b.terms, b.steps, b.scale) and is_same_norm(a.squares, b.squares)
        return Choice(a.agrees and b.agrees and is_alike, a.terms, a.steps, a.squares, a.scale)
    if type(a) is Numbers and type(b) is Numbers and (a.key, a.op, len(a.values)) == (b.key, b.op, len(b.values)):
        return Numbers(a.key, a.op, list(map(REDUCTIONS[a.op], zip(a.values, b.values, strict=True))))
    return Mismatch()


def _merged_ballots(a: Ballot, b: Ballot) -> Ballot:
    sample = merged_samples([a.weight_sample, b.weight_sample])
    if not (a.agrees and b.agrees and a.terms == b.terms) or sample is None:
        return Ballot(agrees=False)
    weight = a.weight + b.weight
    loss = sum(each.loss * (each.weight / weight) for each in (a, b) if each.weight)
    draws = (a.draws + b.draws)[:_COMPARED_DRAWS]
    tally, scores = tallied(a.tally, b.tally), a.scores + b.scores
    examples, squares = a.examples + b.examples, a.squares + b.squares
    return Ballot(True, a.terms, weight, float(loss), examples, squares, tally, scores, draws, sample)
