"""Takes a worker's gradient to the sum of all: early while the job is steady, and otherwise when it is ordered."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from msgspec import structs
from torch import Tensor

from paceline.backends.base import Context
from paceline.collective.early_sum import EarlySum, Term
from paceline.collective.group import CollectiveFailed
from paceline.collective.reducer import BUFFER, DENSE, GATHERED, Reducer, Tensors, Total
from paceline.errors import MismatchError
from paceline.protocol.exceptions import Unavailable
from paceline.protocol.peers import Mismatch, PeerMessage
from paceline.protocol.step import Group, Ready, Reduce, Vote
from paceline.tensors import rules
from paceline.tensors.compression import Compressor, Traffic
from paceline.tensors.readings import Readout

_log = logging.getLogger("paceline")
_NO_OVERLAP = nullcontext()


class Summation:
    """`AllReduceBackend`'s. A step is `begin`, `offer`, perhaps `reduce`, and `end`."""

    def __init__(self, context: Context, compressor: Compressor | None, traffic: Traffic) -> None:
        self._context = context
        self._replica = context.replica
        self._compressor = compressor
        self._traffic = traffic
        self._is_alone = context.cluster.coordinator is None
        self._reducer: Reducer | None = None
        self._early: EarlySum | None = None
        self._group: Group | None = None
        self._orders: dict[tuple[int, ...], Reduce] = {}
        """For each set of optimizers, the latest whose sum this group has made. An early sum repeats it."""
        self._has_writes: dict[tuple[int, ...], bool] = {}
        """Whether that order has workers exchange their writes."""
        self._broken: Group | None = None
        """The latest group that this worker has closed."""
        self._version = self._replica.inventory.version
        self._digest = b""
        """Of the parameters, once the script has changed them."""
        self._may_overlap = True
        self._cause = ""
        """Why the latest ordered sum failed, if it did."""
        # Of the update that is being decided:
        self._term: Term | None = None
        self._gradients: Tensors = {}
        self._own_squares: Callable[[], float] = float
        self._flags = bytearray()
        self._buffers: list[Tensor] = []
        self._other_buffers: Readout | None = None
        self._replaced: set[int] = set()
        """The parameters whose own gradients are gone. Without `total`, nothing can stand in for them."""
        self._summed_in = 0
        self.total: Total | None = None

    def overlap(self, term: Term) -> AbstractContextManager[None]:
        """Around the last backward pass."""
        if self._early and self._early.is_under_way:  # That step was given up.
            self.close()
        self._replaced = set()
        return self._early.overlapping(term) if self._is_steady(term) and self._early else _NO_OVERLAP

    def begin(self, term: Term) -> None:
        """Takes the replica's gradients, and sums them if no order is needed. It reads nothing from the device."""
        replica, early = self._replica, self._early
        self._term, self._summed_in, self._other_buffers, self.total = term, 0, None, None
        self._gradients = replica.gradients(term.optimizers) if term.weight else {}
        if self._is_alone:
            self.total = self._own_total()
            self._own_squares = self.total.squares
            return
        is_steady = self._is_steady(term)
        if term.is_measured:
            own = list(self._gradients.values())
            self._own_squares = rules.ask_squared_norm(own, replica.readings, is_rough=True)
        self._flags = bytearray(len(replica.inventory.entries) + len(replica.inventory.tables))
        for index, gradient in self._gradients.items():
            self._flags[index] = GATHERED if gradient.is_sparse else DENSE
        self._buffers = replica.buffers.values()
        if early and early is self._early and (is_steady or early.is_under_way):
            with self._failing_quietly():
                self._sum_early(early, term)
        elif is_steady and self._group and self._group.size == 1:
            self.total, self._summed_in = self._own_total(), self._group.number

    def offer(self, ready: Ready) -> Ready:
        """Fills in what the others must know of the gradient. Raises Unavailable if a failed sum has used it up."""
        if self._term is None:
            self.begin(Term(ready.optimizers, ready.weight))
        writes = self._replica.writes.pending
        if self.total and self._reducer and self._has_writes[ready.optimizers]:
            with self._failing_quietly():
                self.total.writes = self._reducer.gather_writes(writes, self._is_wanted)
        elif self.total:
            self.total.writes = {} if self._reducer else writes
        if self._replaced and not self.total:
            raise Unavailable
        ready.own_norm = math.sqrt(self._own_squares() + (self._early.removed_squares() if self._early else 0.0))
        if self.total:
            ready.squares, ready.alone, ready.summed_in = self.total.squares(), self._is_alone, self._summed_in
        if not self._is_alone:
            for index in self._changed_buffers(ready.optimizers) if ready.weight else ():
                self._flags[index] = BUFFER
            has_late_parts = self._early is not None and self._early.has_late_parts
            self._may_overlap &= not has_late_parts
            ready.present = bytes([*self._flags, bool(writes) + 2 * has_late_parts]) + self._digest
            ready.holds_sum, ready.broken_group = bool(self._replaced), self._broken.number if self._broken else 0
        return ready

    def offer_again(self, ready: Ready) -> Ready:
        """After a round that was given up."""
        if self._replaced:
            raise Unavailable
        return structs.replace(ready, summed_in=0, broken_group=self._broken.number if self._broken else 0)

    def combine(self, own: PeerMessage) -> PeerMessage | None:
        """As `Backend.combine`."""
        if self._early:
            with self._failing_quietly(keeps_total=True):
                return self._early.combine(own)
            return None
        return own if self._is_alone or (self._group and self._group.size == 1) else Mismatch()

    def reduce(self, order: Reduce) -> Vote:
        """Carries out the coordinator's order."""
        self._follow_parameters()
        replica, job = self._replica, self._context.job
        count = len(replica.inventory.entries) + len(replica.inventory.tables)
        if len(order.present) <= count or order.present[count + 1 :] != self._digest:
            raise MismatchError(
                "The script has changed the model's parameters on some workers and not on others. Make the same change "
                "on all, between `batches` calls."
            )
        self._has_writes[order.optimizers] = bool(order.present[count] & 1)
        order = structs.replace(order, present=order.present[:count])
        self._take_back_early_sum()
        try:
            self._sum_as_ordered(order, lambda: job.wait_status().round == order.round)
            self._cause = ""
        except CollectiveFailed as failure:
            self._cause, self.total = failure.reported("An all-reduce", is_repeated=bool(self._cause)), None
            self.close()
        except BaseException:
            self.close()
            raise
        return Vote(order.round, self.total.squares() if self.total else None, cause=self._cause)

    def end(self) -> None:
        """The step is over, however it has ended."""
        if self._early and self._early.is_under_way:
            self.close()
        elif self._early:
            self._early.end_step()
        self._term = self.total = None
        self._gradients, self._buffers, self._replaced, self._own_squares = {}, [], set(), float

    def close(self) -> None:
        """Leaves the group for good."""
        self._stop_summing_early()
        self._group, self._orders = None, {}
        if self._reducer:
            self._broken = self._reducer.collective.group
            self._reducer.close()
        self._reducer = None

    def _is_steady(self, term: Term) -> bool:
        self._follow_parameters()
        return term.optimizers in self._orders and self._context.job.view.sums_early

    def _is_wanted(self) -> bool:
        status = self._context.job.wait_status(in_group=True)
        return self._group is not None and (status.early_group == self._group.number or not status.is_known)

    @contextmanager
    def _failing_quietly(self, keeps_total: bool = False) -> Iterator[None]:
        """The coordinator hears of it with the gradient, and orders what follows."""
        try:
            yield
        except CollectiveFailed as failure:
            _log.debug("An early sum or a vote failed: %s", failure)
            self.total = self.total if keeps_total else None
            self.close()
        except BaseException:
            self.close()
            raise

    def _sum_early(self, early: EarlySum, term: Term) -> None:
        reducer = self._reducer
        assert reducer is not None
        layout = reducer.layout(self._orders[term.optimizers])
        for index in early.taken:
            self._flags[index] = DENSE
        if (order := early.order(term)) is None:
            return
        if layout.buffers:
            self._other_buffers = layout.buffers.others_changed(self._buffers, self._replica.readings)
        self._replaced = layout.dense.replaceable if term.may_be_replaced else set()
        self.total = reducer.sum(order, self._gradients, self._buffers, term.may_be_replaced, self._is_wanted)
        self._summed_in = order.group.number
        early.end_sum()

    def _changed_buffers(self, optimizers: tuple[int, ...]) -> list[int]:
        """It does no harm to name one that has not changed, so those of the latest order need no look."""
        last = self._orders.get(optimizers) if self._summed_in and self._replica.inventory.buffers else None
        usual = last.present if last else b""
        known = [index for index, flags in enumerate(usual) if flags & BUFFER]
        is_usual = self._summed_in and (self._other_buffers is None or not any(self._other_buffers.get()))
        return known if is_usual else [*known, *self._replica.buffers.changed()]

    def _take_back_early_sum(self) -> None:
        """Its terms are gone, but the weighted mean of a mean is the same mean."""
        total, self.total = self.total, None
        sums = total.gradients if total else {}
        for index in self._replaced & sums.keys():
            late = self._gradients.get(index)
            self._gradients[index] = sums[index] if late is None else sums[index] + late
        self._replaced = set()

    def _sum_as_ordered(self, order: Reduce, is_wanted: Callable[[], bool]) -> None:
        self._stop_summing_early()
        if order.group.size == 1:
            if order.group != self._group:
                self.close()
            self.total = self._own_total()
        else:
            reducer = self._join(order.group, is_wanted)
            replaces = self._term is not None and self._term.may_be_replaced
            self._replaced = reducer.layout(order).dense.replaceable if replaces else set()
            buffers = self._buffers if self._term else self._replica.buffers.values()
            self.total = reducer.sum(order, self._gradients, buffers, replaces, is_wanted)
            if self._has_writes[order.optimizers]:
                self.total.writes = reducer.gather_writes(self._replica.writes.pending, is_wanted)
        self._group, self._orders[order.optimizers] = order.group, order
        if self._reducer and order.group.may_sum_early:
            self._early = EarlySum(self._reducer, self._replica, self._orders, self._may_overlap, self._is_wanted)

    def _own_total(self) -> Total:
        squares = rules.ask_squared_norm(list(self._gradients.values()), self._replica.readings)
        return Total(self._gradients, squares, writes=self._replica.writes.pending)

    def _follow_parameters(self) -> None:
        inventory = self._replica.inventory
        if inventory.version != self._version:
            self._version = inventory.version
            self._digest = bytes.fromhex(inventory.digest) * (inventory.digest != inventory.first_digest)
            if self._early and self._early.is_under_way:
                self.close()
            self._stop_summing_early()
            self._orders = {}
            if self._reducer:
                self._reducer.forget_parameters()

    def _stop_summing_early(self) -> None:
        if self._early:
            if self._early.is_under_way:
                self._replaced = self._replaced or self._early.removed
            self._early.close()
        self._early = None

    def _join(self, group: Group, is_wanted: Callable[[], bool]) -> Reducer:
        if self._reducer and self._reducer.collective.group == group:
            return self._reducer
        if group == self._broken:
            raise CollectiveFailed("This worker has had to leave the group.")
        self.close()
        self._broken = None
        self._reducer = Reducer(self._context.collective_for(group), self._replica, self._compressor, self._traffic)
        self._reducer.connect(group.may_sum_early, is_wanted)
        return self._reducer
