"""At the end of a period, offers the rule's messages as the center's gradients."""

from dataclasses import replace

import torch
from msgspec import structs
from torch import Tensor

from paceline.backends.base import Context
from paceline.backends.local.rule import CenterRule
from paceline.backends.local.state import CenterState
from paceline.backends.local.stepping import LocalSteppingBackend
from paceline.protocol.step import Decision, Ready, Reduce, Vote
from paceline.tensors.merging import difference


class LocalUpdateBackend(LocalSteppingBackend):
    """Exchanges the whole model through an ordinary backend, while the worker waits."""

    def __init__(self, context: Context, rule: CenterRule) -> None:
        super().__init__(context, rule, CenterState(context, rule))
        self._inner = self.state.inner
        self.traffic = self._inner.traffic
        self._messages: dict[int, Tensor] | None = None
        """By parameter, while a period is on offer."""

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

    def _offer_writes(self, messages: dict[int, Tensor]) -> None:
        """Gives the center what passes have written, unless a message made from the local weights has that already."""
        inventory, steps, offered = self.replica.inventory, self.state.steps, {}
        for index, change in steps.written.items():
            local, center = self._local_and_center(index)
            if index not in messages:
                offered[inventory.entries[index].name] = torch.where(change != 0, local, center)
            elif self._rule.sums_gradients:
                offered[inventory.entries[index].name] = center + change
        offered |= self.state.changed_late_tensors()
        names = self._center.inventory.names
        self._center.writes.pending = {
            name: [write]
            for name, value in offered.items()
            if (write := difference(self._center.inventory.tensor(names[name]) if name in names else None, value, 1.0))
        }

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
        self._offer_writes(messages)
        self._note_period()
        for index in self._center.inventory.buffers:
            self._center.inventory.tensor(index).copy_(self.replica.inventory.tensor(index))
        return messages
