"""What the backend asks of a local-update strategy, and what it tells it of the steps since the last exchange."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from torch import Tensor, optim

from paceline.protocol.spec import Mode

LAGS = "lags"
"""In a shared state's `strategy`, it says that the center lacks part of some steps whose batches count as used."""


@dataclass
class Period:
    """One parameter's local steps since the last exchange."""

    workers: int
    steps: int = 0
    gradient_sum: Tensor | None = None


@dataclass
class LocalSteps:
    """All local steps since the last exchange."""

    counts: dict[int, int] = field(default_factory=dict)
    """By optimizer."""
    periods: dict[int, Period] = field(default_factory=dict)
    """By parameter."""
    written: dict[int, Tensor] = field(default_factory=dict)
    """By parameter: the sum of the changes that passes have made to it."""

    def clear(self) -> None:
        """A new period begins."""
        self.counts, self.periods, self.written = {}, {}, {}


class CenterRule(Protocol):
    """`paceline.strategies.local_updates.LocalUpdates` says what each member means."""

    name: ClassVar[str]
    keeps_local_weights: ClassVar[bool]
    sums_gradients: ClassVar[bool]

    @property
    def compression(self) -> str | None: ...
    def mode(self, workers: int, servers: int = 0) -> Mode: ...
    def message(self, local: Tensor, center: Tensor, period: Period) -> Tensor: ...
    def center_optimizer(self, own: optim.Optimizer, groups: list[dict[str, Any]]) -> optim.Optimizer: ...
    def local_gradient(self, gradient: Tensor, local: Tensor, center: Tensor) -> Tensor: ...
