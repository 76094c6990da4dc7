"""Takes local steps, and at the end of a period offers the rule's messages as the center's gradients."""

import math
import warnings
from dataclasses import replace

import torch
from msgspec import structs
from torch import Tensor

from paceline.backends.base import Backend, Context
from paceline.backends.local.rule import CenterRule, Period
from paceline.backends.local.state import CenterState
from paceline.errors import PacelineWarning
from paceline.protocol.coordinator.commits import clipping_scale
from paceline.protocol.step import Decision, Ready, Reduce, Vote
from paceline.tensors import rules, tree
from paceline.tensors.merging import difference


class LocalUpdateBackend(Backend):
    """To the coordinator a whole period is one update."""

    state: CenterState

    def __init__(self, context: Context, rule: CenterRule) -> None:
        super().__init__(context, CenterState(context, rule))
        self._rule = rule
        self._inner = self.state.inner
        self._center = self.state.shared
        self.traffic = self._inner.traffic
        self._messages: dict[int, Tensor] | None = None
        """By parameter, while a period is on offer."""
        self._ever_stepped: set[int] = set()
        self._warned = False

    @torch.no_grad()
    def step_locally(self, numbers: tuple[int, ...], clip_norm: float | None) -> float:
        """Applies the replica's gradients to it alone, unless their norm, which it gives, is not finite."""
        self.replica.rates()
        gradients, steps = self.replica.gradients(numbers), self.state.steps
        norm = math.sqrt(rules.squared_norm(gradients.values()))
        if not math.isfinite(norm):
            return norm
        scale = clipping_scale(norm, clip_norm)
        for index, gradient in gradients.items():
            gradient = gradient if scale == 1 else gradient.mul_(scale)
            period = steps.periods.setdefault(index, Period(self.context.cluster.num_workers))
            if self._rule.sums_gradients:
                period.gradient_sum = _added(period.gradient_sum, gradient)
            gradients[index] = self._rule.local_gradient(gradient, *self._local_and_center(index))
        steps.counts.update({number: steps.counts.get(number, 0) + 1 for number in numbers})
        self._write_locally()
        self.replica.apply(numbers, gradients, 1.0)
        self.replica.buffers.remember()
        return norm

    def stage(self, ready: Ready) -> Ready:
        if self._messages is None:
            self._messages = {}
            self.state.set_local_counts(False)
            if self._rule.keeps_local_weights:
                self._inner.state.pull()
            self._messages = self._make_messages()
        return self._inner.stage(structs.replace(ready, rates=self._center.rates()))

    def sit_out(self) -> None:
        self._inner.sit_out()

    def reduce(self, order: Reduce) -> Vote:
        return self._inner.reduce(order)

    def apply(self, decision: Decision) -> Decision:
        decision, messages = self._inner.apply(decision), self._messages
        if messages is None:  # It sat out, and takes the center at its next pull.
            return decision
        self._end_period(applied=not decision.reason)
        if not decision.reason and self._rule.keeps_local_weights:
            for index, message in messages.items():
                self.replica.inventory.parameters[index].data.add_(message)
            self.state.set_local_counts(True)
        else:
            self.state.take_center()
        return decision

    def abort(self) -> None:
        self._inner.abort()
        if self._messages is not None:
            self._end_period(applied=False)

    def close(self) -> None:
        self._inner.close()

    def _write_locally(self) -> None:
        inventory, writes, written = self.replica.inventory, self.replica.writes, self.state.steps.written
        indices = [inventory.names[name] for name in writes.pending if name in inventory.names]
        before = [inventory.parameters[index].clone() for index in indices]
        self.replica.apply_writes(writes.pending)
        writes.settle()
        for index, old in zip(indices, before, strict=True):
            written[index] = _added(written.get(index), inventory.parameters[index] - old)

    def _offer_writes(self, messages: dict[int, Tensor]) -> None:
        """Gives the center what passes have written, unless a message made from the local weights has that already."""
        inventory, steps, offered = self.replica.inventory, self.state.steps, {}
        for index, change in steps.written.items():
            local, center = self._local_and_center(index)
            if index not in messages:
                offered[inventory.entries[index].name] = torch.where(change != 0, local, center)
            elif self._rule.sums_gradients:
                offered[inventory.entries[index].name] = center + change
        common = self._center.inventory.late_tensors()
        offered |= {name: t for name, t in inventory.late_tensors().items() if not tree.same(t, common.get(name))}
        names = self._center.inventory.names
        self._center.writes.pending = {
            name: [write]
            for name, value in offered.items()
            if (write := difference(self._center.inventory.tensor(names[name]) if name in names else None, value, 1.0))
        }

    def _local_and_center(self, index: int) -> tuple[Tensor, Tensor]:
        return self.replica.inventory.parameters[index], self._center.inventory.parameters[index]

    def _end_period(self, applied: bool) -> None:
        self._messages = None
        self._center.clear_gradients()
        self._center.writes.pending = {}
        self.state.steps.clear()
        if not applied:
            self._center.buffers.restore()

    @torch.no_grad()
    def _make_messages(self) -> dict[int, Tensor]:
        """Leaves them as the center's gradients. A parameter that had no gradient has no message, and stays."""
        self.state.follow_groups()
        messages, steps = {}, self.state.steps
        for number, count in sorted(steps.counts.items()):
            for index in steps.periods.keys() & self.replica.scope([number]):
                local, center = self._local_and_center(index)
                message = self._rule.message(local, center, replace(steps.periods[index], steps=count))
                center.grad = messages[index] = message
        self._ever_stepped |= steps.periods.keys() | steps.written.keys()
        self._offer_writes(messages)
        if not self._warned:
            self._warn_of_edits()
        for index in self._center.inventory.buffers:
            self._center.inventory.tensor(index).copy_(self.replica.inventory.tensor(index))
        return messages

    def _warn_of_edits(self) -> None:
        inventory = self.replica.inventory
        trained = set(self.replica.scope(range(len(self.replica.optimizers))))
        for index in range(len(inventory.parameters)):
            local, center = self._local_and_center(index)
            never_moved = index not in self._ever_stepped and not (index in trained and local.requires_grad)
            if never_moved and not torch.equal(local, center):
                self._warned = True
                warnings.warn(
                    f"The script changes {inventory.entries[index].name}, which has no gradient, so the change "
                    "never reaches the center. Keep such a copy outside the model, and pass it in `state`.",
                    PacelineWarning,
                    stacklevel=2,
                )
                return


def _added(total: Tensor | None, gradient: Tensor) -> Tensor:
    if total is None:
        return gradient.clone()
    return gradient + total if total.is_sparse else total.add_(gradient)
