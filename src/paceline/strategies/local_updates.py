"""Strategies under which each worker takes many steps on its own weights x between exchanges with a center c.

Each is a rule: what a worker sends, which the center's optimizer takes as a gradient.
"""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, optim

from paceline.backends.base import Backend, Context
from paceline.backends.local.backend import LocalUpdateBackend
from paceline.backends.local.rule import Period
from paceline.backends.local.streaming import StreamingBackend
from paceline.errors import UsageError
from paceline.protocol.spec import Mode
from paceline.strategies.base import Exchanging
from paceline.tensors import optimizers


@dataclass(frozen=True)
class LocalUpdates(Exchanging):
    """A subclass gives its `mode`, with the `period`, and its `message`."""

    keeps_local_weights: ClassVar[bool] = False
    """The worker moves by the opposite of what it moves the center by. Otherwise it takes the center over."""
    sums_gradients: ClassVar[bool] = False
    """A Period has the sum of its gradients, and the center's optimizer follows the script's rates."""

    @abstractmethod
    def message(self, local: Tensor, center: Tensor, period: Period) -> Tensor:
        """What the center's optimizer takes as this worker's gradient."""

    def center_optimizer(self, own: optim.Optimizer, groups: list[dict[str, Any]]) -> optim.Optimizer:
        """The counterpart of the script's optimizer `own`, on `groups` of the center's parameters."""
        return optim.SGD([{"params": group["params"]} for group in groups], lr=1.0)

    def local_gradient(self, gradient: Tensor, local: Tensor, center: Tensor) -> Tensor:
        """What a local step applies in place of `gradient`."""
        return gradient

    def backend(self, context: Context) -> Backend:
        return LocalUpdateBackend(context, self)


@dataclass(frozen=True)
class ModelAverage(LocalUpdates):
    """Every `interval_steps`, all workers meet and go on from the mean of their weights (Stich, 2019).

    c = mean(x), and each x = c. A worker that took fewer steps counts for that much less.
    """

    name = "average"
    interval_steps: int = 100
    fragments: int | None = field(default=None, kw_only=True)
    """Cuts the model into so many, which are exchanged in turn while training goes on (Douillard et al., 2025).

    One is sent every `interval_steps / fragments` steps, and applied as many steps later.
    """
    local_share: float | None = field(default=None, kw_only=True)
    """When a fragment is applied, x = local_share * x + (1 - local_share) * c, as in that paper.

    With None, x = c + (x - s) + (s - mean(s)) / 2, where s is what the worker sent. So it keeps its steps since.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fragments is None and self.local_share is not None:
            raise UsageError(f"local_share of the strategy {self.name} needs fragments. Give both, or neither.")
        if self.interval_steps % (self.fragments or 1):
            raise UsageError(
                f"interval_steps of the strategy {self.name} is {self.interval_steps}, which its {self.fragments} "
                "fragments cannot share evenly. Make it a multiple of fragments."
            )

    def mode(self, workers: int, servers: int = 0) -> Mode:
        if servers and self.fragments:
            raise UsageError(
                f"fragments of the strategy {self.name} travel between workers, and this job has parameter servers. "
                "Leave out `--servers`, or fragments."
            )
        return Mode(servers=servers > 0, period=self.interval_steps // (self.fragments or 1))

    def backend(self, context: Context) -> Backend:
        if self.fragments is None:
            return super().backend(context)
        return StreamingBackend(context, self, self.fragments, self.local_share)

    def message(self, local: Tensor, center: Tensor, period: Period) -> Tensor:
        return center - local


@dataclass(frozen=True)
class DiLoCo(ModelAverage):
    """As ModelAverage, but the center follows the mean change with Nesterov momentum (Douillard et al., 2023).

    c = SGD(c, mean(c - x)), and each x = c.
    """

    name = "diloco"
    outer_lr: float = 0.7
    outer_momentum: float = 0.9

    def center_optimizer(self, own: optim.Optimizer, groups: list[dict[str, Any]]) -> optim.Optimizer:
        plain = [{"params": group["params"]} for group in groups]
        return optim.SGD(plain, self.outer_lr, self.outer_momentum, nesterov=self.outer_momentum > 0)


@dataclass(frozen=True)
class ElasticAverage(LocalUpdates):
    """Every `communication_period` steps, a worker and the center move toward each other (Zhang et al., 2015).

    d = moving_rate * (x - c); the worker subtracts d and the center adds it. Nobody waits.
    The rate defaults to 0.9 / (period * workers). `rho` adds rho * (x - c) to every local gradient.
    """

    name = "elastic"
    keeps_local_weights = True
    communication_period: int = 10
    moving_rate: float | None = None
    rho: float = 0.0

    def mode(self, workers: int, servers: int = 0) -> Mode:
        return Mode(servers=True, quorum=1, period=self.communication_period)

    def local_gradient(self, gradient: Tensor, local: Tensor, center: Tensor) -> Tensor:
        return (local - center).mul_(self.rho).add_(gradient) if self.rho else gradient

    def message(self, local: Tensor, center: Tensor, period: Period) -> Tensor:
        return (center - local).mul_(self.moving_rate or 0.9 / (self.communication_period * period.workers))


@dataclass(frozen=True)
class AccumulatedGradients(LocalUpdates):
    """Every `communication_period` steps, the center takes one on their mean gradient (Hermans et al., 2017).

    c = optimizer(c, mean(g)), with the script's optimizer and a state of its own; then x = c. Nobody waits.
    """

    name = "agn"
    sums_gradients = True
    communication_period: int = 10

    def mode(self, workers: int, servers: int = 0) -> Mode:
        return Mode(servers=True, quorum=1, period=self.communication_period)

    def center_optimizer(self, own: optim.Optimizer, groups: list[dict[str, Any]]) -> optim.Optimizer:
        optimizers.check_runs_on_servers(own, servers=1)  # Their number is checked with the center's.
        return optimizers.build(type(own), optimizers.recipe_of(own), groups)

    def message(self, local: Tensor, center: Tensor, period: Period) -> Tensor:
        assert period.gradient_sum is not None
        return period.gradient_sum / period.steps
