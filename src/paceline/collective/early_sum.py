"""Makes a step's sum without an order from the coordinator, and over a network already during the backward pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from msgspec import structs
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from paceline.collective.buckets import BucketSum
from paceline.collective.group import CollectiveFailed
from paceline.collective.reducer import Reducer
from paceline.protocol.peers import Arrival, Mismatch, PeerMessage
from paceline.protocol.step import Reduce
from paceline.tensors import rules
from paceline.tensors.replica import Replica


class Term(NamedTuple):
    """A worker's gradient, as its sum needs to know it."""

    optimizers: tuple[int, ...]
    weight: float
    may_be_replaced: bool = False
    """Its batch would come again, so it need not outlive a sum that fails."""
    scale: float = 1.0
    """What makes the parameters' `grad` a mean over `weight`."""
    is_measured: bool = False
    """Its own norm is wanted, beside the sum's."""


class EarlySum:
    """Repeats a group's latest ordered all-reduce for the same optimizers. A `Summation` makes one after each order.

    Workers first announce that they have come. So no gradient is touched, and no operation begun, while one of them
    may yet do something else, and each knows its exact share.
    """

    def __init__(
        self, reducer: Reducer, replica: Replica, orders: Mapping[tuple[int, ...], Reduce], may_overlap: bool,
        is_wanted: Callable[[], bool],
    ) -> None:  # fmt: skip
        reducer.collective.wait_for_slow_ranks(True)
        self._reducer = reducer
        self._inventory = replica.inventory
        self._readings = replica.readings
        self._orders = orders
        self._is_wanted = is_wanted
        self._hooks: dict[int, RemovableHandle] = {}
        self._may_overlap = may_overlap
        self._dense: BucketSum | None = None
        """During a backward pass that it overlaps."""
        # Of the step in progress:
        self._term: Term | None = None
        """Once it is announced."""
        self._met: Reduce | Mismatch | None = None
        self._made: list[int] = []
        """Gradients that the backward pass has made, and that wait for the others to come."""
        self.taken: set[int] = set()
        """Those that are in the sum already."""
        self.removed: set[int] = set()
        """Those of them that have left their parameters."""
        self._removed_squares: list[tuple[Callable[[], float], float]] = []
        """Of each of those, with the scale that makes it a mean."""
        self.has_late_parts = False
        """One of them has grown since, as a shared weight's does under reentrant checkpointing."""
        self._failure: CollectiveFailed | None = None

    @property
    def is_under_way(self) -> bool:
        """The others count on this worker to finish a sum."""
        return self._term is not None and not isinstance(self._met, Mismatch)

    @contextmanager
    def overlapping(self, term: Term) -> Iterator[None]:
        """Around the last backward pass: each bucket is sent as soon as its gradients are there."""
        try:
            self._announce(term)
        except CollectiveFailed as failure:
            self._failure = failure
        dense = self._reducer.layout(self._orders[term.optimizers]).dense
        if self._may_overlap and isinstance(dense, BucketSum) and dense.can_overlap:
            for index in dense.members - self._hooks.keys():
                if (parameter := self._inventory.parameters[index]).requires_grad:
                    self._hooks[index] = parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index))
            self._dense = dense
        try:
            yield
        finally:
            self._dense = None

    def order(self, term: Term) -> Reduce | None:
        """Waits for all to come. Gives the order that the coordinator would; None if they have not come for this."""
        if self._failure:
            raise self._failure
        self._announce(term)
        met = self._await_others()
        return met if isinstance(met, Reduce) else None

    def combine(self, own: PeerMessage) -> PeerMessage:
        """After one mismatch in a step, the workers no longer know how many messages the others will send."""
        if self._failure:
            raise self._failure
        if isinstance(self._await_others() if self._term else self._met, Mismatch):
            return Mismatch()
        self._reducer.combiner.post(own)
        total = self._reducer.combiner.result(self._is_wanted)
        self._met = total if isinstance(total, Mismatch) else self._met
        return total

    def removed_squares(self) -> float:
        """The squared norm of this worker's own gradients that are `removed`. It may wait for the device."""
        return sum(squares() * scale**2 for squares, scale in self._removed_squares)

    def end_sum(self) -> None:
        """It is complete on this worker."""
        self._term = self._met = None

    def end_step(self) -> None:
        """Unless one `is_under_way`."""
        self._term = self._met = None
        self._made, self.taken, self.removed, self.has_late_parts = [], set(), set(), False
        self._removed_squares = []

    def close(self) -> None:
        """Removes the gradient hooks."""
        self._reducer.collective.wait_for_slow_ranks(False)
        for hook in self._hooks.values():
            hook.remove()

    def _announce(self, term: Term) -> None:
        if self._term is None and self._met is None:
            self._term = term
            self._reducer.combiner.post(Arrival(term.optimizers, term.weight, self._reducer.collective.rank))

    def _await_others(self) -> Reduce | Mismatch:
        if self._met is None:
            assert self._term is not None
            total, rank = self._reducer.combiner.result(self._is_wanted), self._reducer.collective.rank
            self._met = Mismatch()
            if isinstance(total, Arrival) and total.weight:
                last, share = self._orders[total.optimizers], self._term.weight / total.weight
                self._met = structs.replace(last, share=share, weight=total.weight, is_first=total.first == rank)
        return self._met

    def _on_gradient(self, index: int, _: Tensor) -> None:
        if (dense := self._dense) is None or index not in dense.members or self._failure or self._term is None:
            return
        if index in self.taken:
            self.has_late_parts = True
            return
        self._made.append(index)
        try:
            if (self._met or self._reducer.combiner.is_done) and isinstance(order := self._await_others(), Reduce):
                made, self._made = self._made, []
                for each in dict.fromkeys(made):
                    self._add(dense, each, order.share, self._term)
        except CollectiveFailed as failure:
            self._failure = failure

    def _add(self, dense: BucketSum, index: int, share: float, term: Term) -> None:
        parameter = self._inventory.parameters[index]
        if (gradient := parameter.grad) is not None and not gradient.is_sparse:
            self.taken.add(index)
            if term.may_be_replaced and index in dense.replaceable:
                parameter.grad = None
                self.removed.add(index)
                if term.is_measured:
                    squares = rules.ask_squared_norm([gradient], self._readings, is_rough=True)
                    self._removed_squares.append((squares, term.scale))
            dense.add(index, gradient, share * term.scale, self._is_wanted)
