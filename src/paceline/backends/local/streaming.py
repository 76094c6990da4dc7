"""Exchanges one fragment of the model in each round, while training goes on (Douillard et al., 2025).

A round's Reduce finishes the sum that the round before began. Its Decision applies that, and begins the next.
A round that *drains* sums the whole model instead, so that the center has every step of every worker.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from paceline.backends.base import Context
from paceline.backends.local.background import BackgroundSum
from paceline.backends.local.fragments import Contribution, FragmentSum, FragmentSummer, cut
from paceline.backends.local.rule import CenterRule, Period
from paceline.backends.local.stepping import LocalSteppingBackend
from paceline.backends.local.streaming_state import StreamingState
from paceline.collective.group import Collective, CollectiveFailed
from paceline.protocol.step import Decision, Group, Ready, Reduce, Vote
from paceline.tensors import rules
from paceline.tensors.compression import Compressor
from paceline.tensors.groups import decode_rates

_DRAINS, _BEGUN = 1, 2
"""Flags in the first byte of `present`: the round drains; the last round began an exchange."""
_TRAINED, _UNDER_WAY = 1, 2
"""Flags in each parameter's byte: it has had a gradient; it is in that exchange."""


class StreamingBackend(LocalSteppingBackend):
    """A contribution is kept until its sum is applied. So if the group changes, the survivors sum theirs again."""

    state: StreamingState

    def __init__(self, context: Context, rule: CenterRule, fragments: int, local_share: float | None) -> None:
        super().__init__(context, rule, StreamingState(context, rule, self._drop_exchange))
        self._fragments = fragments
        self._local_share = local_share
        self._compressor = Compressor(rule.compression, self._center.residuals) if rule.compression else None
        self._stream = torch.cuda.Stream(context.device) if context.device.type == "cuda" else None
        self._trained: set[int] = set()
        """The parameters that have had a gradient on any worker, as far as this one knows."""
        self._group: Group | None = None
        self._collective: Collective | None = None
        self._closed_group: Group | None = None
        self._cause = ""
        # Of the exchange that the last round began:
        self._begun: Contribution | None = None
        self._background: BackgroundSum | None = None
        # Of the round that is being decided:
        self._has_stepped = False
        self._summed: tuple[Contribution | None, FragmentSum, bytes] | None = None

    def stage(self, ready: Ready) -> Ready:
        self.state.follow_groups()
        self._has_stepped = bool(self.state.steps.counts)
        self._note_period()
        view = self.context.job.view
        is_last = view.stop_at is not None and view.step + 1 >= view.stop_at  # No later round would be let in.
        under_way = self._begun.weights if self._begun else {}
        indices = range(len(self.replica.inventory.parameters))
        present = bytes([_DRAINS * (self.must_drain or is_last) | _BEGUN * (self._begun is not None)])
        present += bytes(_TRAINED * (index in self._trained) | _UNDER_WAY * (index in under_way) for index in indices)
        return self._with_traffic(ready, rates=self._center.rates(), present=present)

    def sit_out(self) -> None:
        self.state.end_inference()
        self.state.follow_groups()

    def reduce(self, order: Reduce) -> Vote:
        job, self._summed, squares = self.context.job, None, None
        try:
            own, total = self._sum(order, lambda: job.wait_status().round == order.round)
            self._summed, self._cause = (own, total, order.present), ""
            squares = rules.squared_norm(total.messages.values()) / order.group.size
        except CollectiveFailed as failure:
            self._cause = failure.reported("The sum of a fragment", is_repeated=bool(self._cause))
            self.close()
        return Vote(order.round, squares, self.traffic.sent, self.traffic.uncompressed, self._cause)

    def apply(self, decision: Decision) -> Decision:
        summed, state, has_stepped = self._summed, self.state, self._has_stepped
        self._summed, self._has_stepped, self.must_drain = None, False, False
        if decision.reason:
            state.take_center()
            state.lags = False  # A drain would be turned away too, or bring back what is not finite.
            return decision
        assert summed is not None
        own, total, present = summed
        self._begun = None
        if decision.rates is not None:
            self._center.set_groups(decode_rates(decision.rates), add_missing=True)
        self._keep_residuals(total, halves=self._local_share is None and not present[0] & _DRAINS)
        if present[0] & _DRAINS:
            state.update_center(total)
            state.take_whole()
            return decision
        if own is not None:
            state.apply_fragment(own, total, self._local_share)
        state.keep_local(has_stepped)
        self._begin(_flagged(present, _TRAINED))
        return decision

    def abort(self) -> None:
        if self._has_stepped:  # Their batches come again.
            self.state.set_local_counts(False)
        self._summed, self._has_stepped, self.must_drain = None, False, False

    def close(self) -> None:
        if self._background:
            self._background.cancel()
        if self._collective:
            self._collective.close()
            self._closed_group = self._group
        self._background = self._collective = self._group = None

    def _after_local_step(self, stepped: set[int]) -> None:
        self._trained |= stepped
        self.state.count_step(stepped | self.state.steps.written.keys())

    def _keep_residuals(self, total: FragmentSum, halves: bool) -> None:
        """Where a worker `halves` its distance from the mean, half of the mean's error stays in its weights."""
        residuals = self._center.residuals
        for index, new in total.residuals.items():
            residuals.propose(self._name(index), residuals.added_to(self._name(index), new) / 2 if halves else new)
        residuals.settle(applied=True)

    def _begin(self, trained: list[int]) -> None:
        """All workers have the same `trained` and step, and so begin the same fragment. Buffers go with the first."""
        parameters = self._center.inventory.parameters
        number = (self.context.job.view.step - 1) % self._fragments
        indices = cut({index: parameters[index].nbytes for index in trained}, self._fragments)[number]
        self._begun = self.state.contribution(indices, self._trained, with_others=number == 0, copy=True)
        self._background = BackgroundSum(self._summer(), self._begun, self._stream)

    def _sum(self, order: Reduce, is_wanted: Callable[[], bool]) -> tuple[Contribution | None, FragmentSum]:
        """What this round applies: the whole model, the fragment that is under way, or after a drain nothing."""
        present, total = order.present, None
        self._trained.update(_flagged(present, _TRAINED))
        if order.group != self._group:
            self._join(order.group)
        if self._background:  # Even for a drain, since every rank must go through the same operations.
            total = self._counted(self._background.result(is_wanted))
            self._background = None
        if present[0] & _DRAINS:
            whole = range(len(self.replica.inventory.parameters))
            own, total = self.state.contribution(whole, self._trained, with_others=True, copy=False), None
        elif present[0] & _BEGUN:
            own = self._begun or self.state.empty_contribution(_flagged(present, _UNDER_WAY))
        else:
            return None, FragmentSum()
        return own, total or self._counted(self._summer().sum(own, is_wanted))

    def _join(self, group: Group) -> None:
        if group == self._closed_group:  # A failed vote brings a new one.
            raise CollectiveFailed("This worker has left the group, since its weights were replaced.")
        self.close()
        self._group = group
        if group.size > 1:
            self._collective = self.context.collective_for(group)

    def _drop_exchange(self) -> None:
        if self._background:
            self.close()
        self._begun = None

    def _summer(self) -> FragmentSummer:
        return FragmentSummer(self._collective, self._compressor, self._message, self._name)

    def _message(self, index: int, weights: Tensor, steps: int) -> Tensor:
        period = Period(self.context.cluster.num_workers, steps)
        return self._rule.message(weights, self._center.inventory.parameters[index], period)

    def _name(self, index: int) -> str:
        return self._center.inventory.entries[index].name

    def _counted(self, total: FragmentSum) -> FragmentSum:
        self.traffic.add(total.sent, total.uncompressed if self._compressor else None)
        return total


def _flagged(present: bytes, flag: int) -> list[int]:
    return [index for index, flags in enumerate(present[1:]) if flags & flag]
