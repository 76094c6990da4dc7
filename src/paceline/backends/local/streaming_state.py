"""The center and a worker's own weights when they meet one fragment at a time, and so differ between exchanges."""

import warnings
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field, replace
from math import inf

import torch
from torch import Tensor

from paceline.backends.base import Context
from paceline.backends.local.fragments import Contribution, FragmentSum
from paceline.backends.local.rule import LAGS, CenterRule
from paceline.backends.local.state import CenterState
from paceline.errors import PacelineWarning
from paceline.tensors import merging
from paceline.tensors.replica import SharedState


@dataclass
class _StepCounts:
    """This worker's local steps since it last took the whole center."""

    steps: int = 0
    sent_at: dict[int, int] = field(default_factory=dict)
    """By parameter: `steps` when its latest exchange began."""
    moved_at: dict[int, int] = field(default_factory=dict)
    """By parameter: `steps` when it last had a gradient, or was written."""
    buffers_sent_at: int = 0
    committed: bool = False
    """The batches of some of these steps count as used."""


class StreamingState(CenterState):
    """Makes this worker's contributions, and moves both sets of weights by their sums.

    `on_reset` is called before the worker's own weights are replaced, which an exchange that has begun cannot survive.
    """

    def __init__(self, context: Context, rule: CenterRule, on_reset: Callable[[], None]) -> None:
        super().__init__(context, rule)
        self._on_reset = on_reset
        self._counts = _StepCounts()

    def load(self, state: SharedState) -> None:
        self._on_reset()
        self.shared.residuals.forget()
        super().load(state)
        self.lags = bool(state.strategy.get(LAGS))

    def initialize(self, state: SharedState | None) -> None:
        super().initialize(state)
        self.lags = False  # The workers that had those steps are gone.

    def take_center(self) -> None:
        if self._counts.committed:
            warnings.warn(
                "This worker goes on from the center, as it was out of reach, or the job has stopped or gone back. "
                "The fragments that it had not exchanged yet lack its local steps of up to one interval and a period.",
                PacelineWarning,
                stacklevel=2,
            )
        self._on_reset()
        self._counts = _StepCounts()
        super().take_center()

    def count_step(self, moved: Iterable[int]) -> None:
        """After a local step that has changed these parameters."""
        self._counts.steps += 1
        self._counts.moved_at |= dict.fromkeys(moved, self._counts.steps)

    def keep_local(self, has_stepped: bool) -> None:
        """A period has ended, and the worker goes on from its own weights."""
        self._counts.committed |= has_stepped
        self.steps.clear()
        self.lags = self._local_counts = True
        self._taken_at = self._now

    def contribution(
        self, indices: Iterable[int], trained: Container[int], with_others: bool, copy: bool
    ) -> Contribution:
        """Of the parameters at `indices`; `with_others`, also of the buffers and of writes to those not `trained`."""
        counts, parameters = self._counts, self.replica.inventory.parameters
        own = Contribution(self._now[1], {}, {}, set())
        for index in indices:
            own.weights[index] = parameters[index].detach().clone() if copy else parameters[index].detach()
            own.steps[index] = counts.steps - counts.sent_at.get(index, 0)
            if index in trained and counts.moved_at.get(index, 0) > counts.sent_at.get(index, 0):
                own.moved.add(index)
        if with_others and counts.steps > counts.buffers_sent_at:
            own.buffer_steps = counts.steps - counts.buffers_sent_at
            self._add_others(own, [index for index in counts.moved_at if index not in trained])
        return own

    def empty_contribution(self, indices: list[int]) -> Contribution:
        """For an exchange that began before this worker took the center."""
        weights = {index: self.shared.inventory.parameters[index].detach().clone() for index in indices}
        return Contribution(self._now[1], weights, dict.fromkeys(indices, 0), set())

    @torch.no_grad()
    def update_center(self, total: FragmentSum) -> None:
        """The center's optimizer takes the mean message as a gradient. Buffers and writes are merged as they are."""
        center = self.shared
        if total.writes:
            center.apply_writes(total.writes)
            center.writes.settle()
        if total.messages:
            center.apply(range(len(center.optimizers)), total.messages)
            center.clear_gradients()
        if total.buffers:
            center.merge_buffers(total.buffers)
        center.buffers.remember()

    @torch.no_grad()
    def apply_fragment(self, own: Contribution, total: FragmentSum, local_share: float | None) -> None:
        """Updates the center, and moves the worker's own tensors toward it, but for late buffers. It uses `own` up."""
        local, center = self.replica.inventory, self.shared.inventory
        written = {
            local.names[name]: name for name in total.writes if local.names.get(name, inf) < len(local.parameters)
        }
        as_sent = {index: center.tensor(index).detach().clone() for index in written}
        # A worker's steps since have undone part of its distance from the mean. Taking all of it away would overshoot.
        for index, message in total.messages.items() if local_share is None else ():
            own.weights[index].lerp_(center.parameters[index] - message, 0.5 * bool(own.steps[index]))
        self.update_center(total)
        for index in total.messages:
            if local_share is None:
                local.parameters[index].data.add_(center.parameters[index] - own.weights[index])
            else:
                local.parameters[index].data.lerp_(center.parameters[index], 1 - local_share)
        for index, name in written.items():  # An element that has been written since is sent next time.
            if name in own.writes:
                merging.merge_into(as_sent[index], own.writes[name])
            ours = local.tensor(index).data
            ours.copy_(ours.where(ours != as_sent[index], center.tensor(index)))
        for index in total.buffers:  # A mean of two values cannot leave their range, as a variance must not.
            if (ours := local.tensor(index).data).is_floating_point():
                ours.copy_(ours.where(ours == center.tensor(index), ours / 2 + center.tensor(index) / 2))
        self.replica.buffers.remember()
        self.replica.writes.settle()
        for index, steps in own.steps.items():
            self._counts.sent_at[index] = self._counts.sent_at.get(index, 0) + steps
        self._counts.buffers_sent_at += own.buffer_steps

    def take_whole(self) -> None:
        """The center has every worker's steps."""
        self._counts, self.lags = _StepCounts(), False
        self.take_center()

    def _add_others(self, own: Contribution, written: list[int]) -> None:
        local, center = self.replica.inventory, self.shared.inventory
        for index in local.buffers:
            if not torch.equal(ours := local.tensor(index), common := center.tensor(index)):
                own.buffers[index] = merging.on_host(ours - common if local.entries[index].kind == "counter" else ours)
        changed: dict[str, tuple[Tensor | None, Tensor]] = {
            name: (None, value) for name, value in self.changed_late_tensors().items()
        }
        changed |= {local.entries[i].name: (center.parameters[i], local.parameters[i].detach()) for i in written}
        writes = {name: merging.difference(*pair, own.buffer_steps) for name, pair in changed.items()}
        own.writes = {name: [write] for name, write in writes.items() if write}

    def _with_own_optimizers(self, center: SharedState, with_optimizers: bool, copy: bool) -> SharedState:
        state = super()._with_own_optimizers(center, with_optimizers, copy)
        return replace(state, strategy=state.strategy | {LAGS: True}) if self.lags and with_optimizers else state
