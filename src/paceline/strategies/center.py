"""The one mechanism behind local updates: a second replica, the center, which an ordinary engine trains."""

import math
import warnings
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, optim

from paceline.errors import PacelineWarning
from paceline.protocol import messages as m
from paceline.protocol.commits import clipping_scale
from paceline.strategies.allreduce import Replicas
from paceline.strategies.base import Context, Engine, Exchanging, Unavailable
from paceline.strategies.parameter_server import OnServers
from paceline.tensors import optimizers, rules, tree
from paceline.tensors.replica import Replica, SharedState


@dataclass
class Period:
    """One parameter's local steps since the last exchange."""

    workers: int
    steps: int = 0
    gradient_sum: Tensor | None = None


@dataclass(frozen=True)
class LocalUpdates(Exchanging):
    keeps_local_weights: ClassVar[bool] = False
    """The worker moves by the opposite of what it moves the center by. Otherwise it takes the center over."""
    sums_gradients: ClassVar[bool] = False

    @abstractmethod
    def message(self, local: Tensor, center: Tensor, period: Period) -> Tensor:
        """What the center's optimizer takes as this worker's gradient."""

    def center_optimizer(self, own: optim.Optimizer, groups: list[dict[str, Any]]) -> optim.Optimizer:
        return optim.SGD([{"params": group["params"]} for group in groups], lr=1.0)

    def local_gradient(self, gradient: Tensor, local: Tensor, center: Tensor) -> Tensor:
        return gradient

    def engine(self, context: Context) -> Engine:
        return Centered(context, self)


class Centered(Engine):
    def __init__(self, context: Context, rule: LocalUpdates) -> None:
        super().__init__(context)
        self._rule, self._mode = rule, rule.mode(context.cluster.num_workers, context.cluster.num_servers)
        self._inventory = self.replica.inventory.twin()
        twins = [rule.center_optimizer(own, self._groups_of(own)) for own in self.replica.optimizers]
        self.shared = Replica(self._inventory, twins)
        inner = replace(context, replica=self.shared)
        self._inner = (
            OnServers(inner, rule.compression, pulls_after=not rule.keeps_local_weights)
            if self._mode.servers
            else Replicas(inner, rule.compression)
        )
        self._periods: dict[int, Period] = {}
        self._ever_stepped: set[int] = set()
        self._steps = [0] * len(twins)
        self._is_astray = True
        """The local weights hold work that does not count, or none of the job's."""
        self._seen, self._warned = (0, 0), False
        self._hidden: SharedState | None = None

    @property
    def traffic(self) -> tuple[int, int]:
        return self._inner.traffic

    @torch.no_grad()
    def step_locally(self, numbers: tuple[int, ...], clip_norm: float | None) -> float:
        """Applies the replica's gradients to it alone, unless their norm, which it gives, is not finite."""
        self.replica.rates()
        gradients = self.replica.gradients(numbers)
        norm = math.sqrt(rules.squared_norm(gradients.values()))
        if not math.isfinite(norm):
            return norm
        scale = clipping_scale(norm, clip_norm)
        for index, gradient in gradients.items():
            local, center = self.replica.inventory.parameters[index], self._inventory.parameters[index]
            gradient = gradient if scale == 1 else gradient.mul_(scale)
            period = self._periods.setdefault(index, Period(self.context.cluster.num_workers))
            if self._rule.sums_gradients:
                period.gradient_sum = _added(period.gradient_sum, gradient)
            gradients[index] = self._rule.local_gradient(gradient, local, center)
        self._steps = [steps + (number in numbers) for number, steps in enumerate(self._steps)]
        self.replica.apply(numbers, gradients, 1.0)
        self.replica.buffers.remember()
        return norm

    def exchange(self, ready: m.Ready) -> m.Decision:
        self._is_astray = True
        try:
            if self._rule.keeps_local_weights:
                self._inner.refresh()
            messages = self._messages()
            ready.rates = self.shared.rates()
            decision = self._inner.exchange(ready)
        except Unavailable:
            return m.Decision("retry")
        finally:
            self.shared.clear_gradients()
            self._periods, self._steps = {}, [0] * len(self._steps)
        if decision.reason:
            self.shared.buffers.restore()
        if not decision.reason and self._rule.keeps_local_weights:
            for index, message in messages.items():
                self.replica.inventory.parameters[index].data.add_(message)
            self._is_astray = False
        elif decision.reason != "retry":
            self._take_center()
        return decision

    def sit_out(self, reduce: m.Reduce) -> None:
        self._inner.sit_out(reduce)

    def refresh(self) -> None:
        """Those who meet for each exchange are at the center between periods; the others stay where they are."""
        if self._is_astray or (self._mode.quorum is None and self._seen != self._now):
            self._inner.refresh()
            self._take_center()

    def found(self, state: SharedState | None) -> None:
        self.overwrite(state or SharedState(self.replica.export(False, copy=False).weights, []))
        self._inner.found(None)

    def snapshot(self, with_optimizers: bool) -> SharedState:
        return self._whole(self._inner.snapshot(with_optimizers), with_optimizers)

    def export(self, with_optimizers: bool, copy: bool = True) -> SharedState:
        return self._whole(self.shared.export(with_optimizers, copy), with_optimizers)

    def overwrite(self, state: SharedState) -> None:
        self._inner.close()  # What it knows of the center, and its residuals, are of another history.
        self._follow_groups()
        outer = state.strategy.get(self._rule.name) or [{} for _ in self._steps]
        self.replica.load(SharedState(state.weights, tree.detach(state.optimizers)))
        self._inner.overwrite(SharedState(state.weights, tree.detach(outer)))
        self._take_center()

    def show(self, snapshot: SharedState | None) -> None:
        if snapshot is not None or any(self._steps):
            self._hidden = self._hidden or self.replica.export(with_optimizers=False)
            self.replica.load(SharedState((snapshot or self.shared.export(False, copy=False)).weights, []))

    def hide(self) -> None:
        if self._hidden is not None:
            self.replica.load(self._hidden)
        self._hidden = None

    def homes(self) -> dict[str, list[str]]:
        return self._inner.homes()

    def close(self) -> None:
        self._inner.close()

    @property
    def _now(self) -> tuple[int, int]:
        return self.link.view.history, self.link.view.step

    def _take_center(self) -> None:
        self.replica.load(self.shared.export(False, copy=False))
        self._periods, self._steps, self._hidden = {}, [0] * len(self._steps), None
        self._is_astray, self._seen = False, self._now

    @torch.no_grad()
    def _messages(self) -> dict[int, Tensor]:
        """Leaves them as the center's gradients. A parameter that had no gradient has no message, and stays."""
        self._follow_groups()
        messages = {}
        for number, steps in enumerate(self._steps):
            for index in self._periods.keys() & self.replica.scope([number]):
                local, center = self.replica.inventory.parameters[index], self._inventory.parameters[index]
                message = self._rule.message(local, center, replace(self._periods[index], steps=steps))
                center.grad = messages[index] = message
        self._ever_stepped |= self._periods.keys()
        if not self._warned:
            self._warn_of_edits()
        for index in self._inventory.buffers:
            self._inventory.tensor(index).copy_(self.replica.inventory.tensor(index))
        return messages

    def _warn_of_edits(self) -> None:
        trained = set(self.replica.scope(range(len(self._steps))))
        for index, (local, center) in enumerate(
            zip(self.replica.inventory.parameters, self._inventory.parameters, strict=True)
        ):
            never_moved = index not in self._ever_stepped and not (index in trained and local.requires_grad)
            if never_moved and not torch.equal(local, center):
                self._warned = True
                warnings.warn(
                    f"The script changes {self._inventory.entries[index].name}, which has no gradient, so the change "
                    "never reaches the center. Keep such a copy outside the model, and pass it in `state`.",
                    PacelineWarning,
                    stacklevel=2,
                )
                return

    def _groups_of(self, own: optim.Optimizer) -> list[dict[str, Any]]:
        index_of, twins = self.replica.inventory.index_of, self._inventory.parameters
        return [
            optimizers.options_of(group) | {"params": [twins[index_of[id(p)]] for p in group["params"]]}
            for group in own.param_groups
        ]

    def _follow_groups(self) -> None:
        """The script may have added groups; and where the center runs its optimizer, changed their rates."""
        for own, twin in zip(self.replica.optimizers, self.shared.optimizers, strict=True):
            for number, group in enumerate(self._groups_of(own)):
                group = group if self._rule.sums_gradients else {"params": group["params"]}
                if number < len(twin.param_groups):
                    twin.param_groups[number].update(group)
                else:
                    twin.add_param_group(group)
        self.shared.rates()

    def _whole(self, center: SharedState, with_optimizers: bool) -> SharedState:
        """The center's weights with this worker's own optimizers, so that it resumes under any strategy."""
        if not with_optimizers:
            return SharedState(center.weights, [])
        own = tree.detach(self.replica.export(with_optimizers=True, copy=False).optimizers)
        has_state = any(state for states in center.optimizers for state in states.values())
        return SharedState(center.weights, own, {self._rule.name: center.optimizers} if has_state else {})


def _added(total: Tensor | None, gradient: Tensor) -> Tensor:
    if total is None:
        return gradient.clone()
    return gradient + total if total.is_sparse else total.add_(gradient)
