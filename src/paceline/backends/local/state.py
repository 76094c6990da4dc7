"""The two sets of weights under local updates: the worker's own, and the center, which is the shared model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor, optim

from paceline.backends.allreduce import AllReduceBackend
from paceline.backends.base import Backend, Context, ModelState
from paceline.backends.local.rule import CenterRule, LocalSteps
from paceline.backends.servers.backend import ServerBackend
from paceline.tensors import tree
from paceline.tensors.own_state import options_of
from paceline.tensors.replica import Replica, SharedState


class CenterState(ModelState):
    """`replica` is the user's model, `shared` this worker's copy of the center, and `inner` trains the center."""

    def __init__(self, context: Context, rule: CenterRule) -> None:
        super().__init__(context)
        self._rule = rule
        self._mode = rule.mode(context.cluster.num_workers, context.cluster.num_servers)
        self._inventory = self.replica.inventory.twin()
        twins = [rule.center_optimizer(own, self._groups_of(own)) for own in self.replica.optimizers]
        self.shared = Replica(self._inventory, twins)
        of_center = replace(context, replica=self.shared)
        self.inner: Backend = (
            ServerBackend(of_center, rule.compression, pulls_after=not rule.keeps_local_weights)
            if self._mode.servers
            else AllReduceBackend(of_center, rule.compression)
        )
        self.steps = LocalSteps()
        self.lags = False
        """Some worker has steps that count, and that the center lacks in part. All workers learn so together."""
        self._local_counts = False
        """The local weights hold the job's work, and none that was turned away."""
        self._taken_at = (0, 0)
        self._set_aside: SharedState | None = None

    def editable(self) -> AbstractContextManager[bool]:
        return nullcontext(False)

    def initialize(self, state: SharedState | None) -> None:
        self.load(state or SharedState(self.replica.export(False, copy=False).weights, []))
        self.inner.state.initialize(None)

    def pull(self) -> None:
        """Those who meet for each exchange are at the center between periods; the others stay where they are."""
        if not self._local_counts or (self._mode.is_lockstep and self._taken_at != self._now):
            self.inner.state.pull()
            self.take_center()

    def load(self, state: SharedState) -> None:
        self.inner.close()  # What it knows of the center, and its residuals, are of another history.
        self.follow_groups()
        outer = state.strategy.get(self._rule.name) or [{} for _ in self.replica.optimizers]
        self.replica.load(SharedState(state.weights, tree.detach(state.optimizers)))
        self.inner.state.load(SharedState(state.weights, tree.detach(outer)))
        self.take_center()

    def snapshot(self, with_optimizers: bool) -> Callable[[], SharedState]:
        state = self._with_own_optimizers(self.inner.state.snapshot(with_optimizers)(), with_optimizers, copy=True)
        return lambda: state

    def snapshot_for_checkpoint(self, step: int, is_final: bool) -> Callable[[], SharedState]:
        center = self.inner.state.snapshot_for_checkpoint(step, is_final)()
        state = self._with_own_optimizers(center, with_optimizers=True, copy=True)
        return lambda: state

    def export(self, with_optimizers: bool, copy: bool = True) -> SharedState:
        return self._with_own_optimizers(self.shared.export(with_optimizers, copy), with_optimizers, copy)

    def changed_late_tensors(self) -> dict[str, Tensor]:
        """This worker's late buffers that differ from the center's, by name."""
        ours, common = self.replica.inventory.late_tensors(), self.shared.inventory.late_tensors()
        return {name: tensor for name, tensor in ours.items() if not tree.same(tensor, common.get(name))}

    def begin_inference(self, snapshot: SharedState | None) -> None:
        if snapshot is not None or self.steps.counts or self.lags:
            self._set_aside = self._set_aside or self.replica.export(with_optimizers=False)
            self.replica.load(SharedState((snapshot or self.shared.export(False, copy=False)).weights, []))

    def end_inference(self) -> None:
        if self._set_aside is not None:
            self.replica.load(self._set_aside)
        self._set_aside = None

    def locations(self) -> dict[str, list[str]]:
        return self.inner.state.locations()

    def set_local_counts(self, counts: bool) -> None:
        """Local weights that do not count are replaced by the center at the next pull."""
        self._local_counts = counts

    def take_center(self) -> None:
        """The worker goes on from the center."""
        self.replica.load(self.shared.export(False, copy=False))
        self.steps.clear()
        self._set_aside = None
        self._local_counts, self._taken_at = True, self._now

    def follow_groups(self) -> None:
        """The script may have added groups; and where the center runs its optimizer, changed their rates."""
        for own, twin in zip(self.replica.optimizers, self.shared.optimizers, strict=True):
            for number, group in enumerate(self._groups_of(own)):
                group = group if self._rule.sums_gradients else {"params": group["params"]}
                if number < len(twin.param_groups):
                    twin.param_groups[number].update(group)
                else:
                    twin.add_param_group(group)
        self.shared.rates()

    @property
    def _now(self) -> tuple[int, int]:
        return self.context.job.view.history, self.context.job.view.step

    def _groups_of(self, own: optim.Optimizer) -> list[dict[str, Any]]:
        index_of, twins = self.replica.inventory.index_of, self._inventory.parameters
        return [
            options_of(group) | {"params": [twins[index_of[id(p)]] for p in group["params"]]}
            for group in own.param_groups
        ]

    def _with_own_optimizers(self, center: SharedState, with_optimizers: bool, copy: bool) -> SharedState:
        """The center's weights with this worker's own optimizers, so that it resumes under any strategy."""
        if not with_optimizers:
            return SharedState(center.weights, [])
        own = self.replica.export(with_optimizers=True, copy=False).optimizers
        own = tree.detach(own) if copy else own
        has_state = any(state for states in center.optimizers for state in states.values())
        return SharedState(center.weights, own, {self._rule.name: center.optimizers} if has_state else {})
