"""What a script gets back from a step."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Step:
    """What `step` and `update` return, and what `last_step` holds."""

    loss: float
    """Over the whole batch when the strategy is synchronous."""
    outputs: Any
    """This worker's, detached. None from `update`."""
    global_step: int
    grad_norm: float | None
    """Before clipping."""
    applied: bool
    reason: Literal["retry", "stale", "nonfinite", "skipped", "accumulating"] | None = None
    weight: float = 1.0
    """What `loss` is a mean over; 0 if every label was masked."""
    tally: list[float] = field(default_factory=list, repr=False)
