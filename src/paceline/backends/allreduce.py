"""Every worker holds the whole model and runs the optimizer on the sum of all gradients."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext

from msgspec import structs

from paceline.backends.base import Backend, Context, ModelState
from paceline.collective.group import Collective, CollectiveFailed
from paceline.collective.reducer import DENSE, GATHERED, Reducer, Tensors, Total
from paceline.data.randomness import derive_seed
from paceline.errors import JobError, MismatchError
from paceline.protocol.step import FAILED, Decision, Group, Ready, Reduce, Summed, Vote
from paceline.tensors import rules, tree
from paceline.tensors.compression import Compressor
from paceline.tensors.groups import decode_rates
from paceline.tensors.modes import own_generator

_log = logging.getLogger("paceline")


class AllReduceBackend(Backend):
    """Sums into scratch memory, so that the worker's own gradients stay whole if the sum has to be made again."""

    hides_gradient = ""

    def __init__(self, context: Context, compression: str | None = None) -> None:
        super().__init__(context, ModelState(context))
        self._compressor = Compressor(compression, self.replica.residuals) if compression else None
        self._reducer: Reducer | None = None
        self._last_order: Reduce | None = None
        """A speculative all-reduce repeats it."""
        self._version = self.replica.inventory.version
        self._digest = b""
        """Of the parameters, once the script has changed them."""
        self._has_writes = False
        """`_last_order` has workers exchange their writes."""
        self._cause = ""
        """Why the latest ordered sum failed, if it did."""
        # Of the update that is being decided:
        self._offered: Ready | None = None
        self._gradients: Tensors = {}
        self._buffers: Tensors = {}
        self._total: Total | None = None
        self._optimizers: tuple[int, ...] = ()
        self._sat_out = False
        self._shown: ExitStack | None = None
        """While the script has the sum. Noise that it adds is then the same on every worker."""

    def overlap(self, optimizers: tuple[int, ...], weight: float) -> AbstractContextManager[None]:
        self._follow_parameters()
        if self._reducer and (order := self._expected_order(optimizers, weight)):
            return self._reducer.overlapping(order, self._may_succeed(order))
        return nullcontext()

    def stage(self, ready: Ready) -> Ready:
        if self._offered and self._offered.gradient == ready.gradient:
            return self._offered
        self._follow_parameters()
        self._gradients = self.replica.gradients(ready.optimizers) if ready.weight else {}
        self._optimizers = ready.optimizers
        self._sat_out = False
        self._total = None
        if self.context.cluster.coordinator is None:
            self._total = self._own_total()
            return structs.replace(ready, alone=True, squares=self._total.squares)
        self._buffers = self.replica.buffers.changed() if ready.weight else {}
        flags = bytearray(len(self.replica.inventory.entries) + len(self.replica.inventory.tables))
        for index, tensor in (self._gradients | self._buffers).items():
            flags[index] = GATHERED if tensor.is_sparse or index in self._buffers else DENSE
        flags.append(bool(self.replica.writes.pending))
        self._offered = self._with_traffic(ready, present=bytes(flags) + self._digest)
        return self._speculate(self._offered)

    def sit_out(self) -> None:
        self.replica.check_model()
        self._follow_parameters()
        self.replica.clear_gradients()

    def reduce(self, order: Reduce) -> Vote:
        count = len(self.replica.inventory.entries) + len(self.replica.inventory.tables)
        if len(order.present) <= count or order.present[count + 1 :] != self._digest:
            raise MismatchError(
                "The script has changed the model's parameters on some workers and not on others. Make the same change "
                "on all, between `batches` calls."
            )
        self._has_writes = bool(order.present[count])
        order = structs.replace(order, present=order.present[:count])
        self._total = None
        self._optimizers = order.optimizers
        self._sat_out = not order.share
        if self._compressor:
            self._compressor.settle(applied=False)  # Of an earlier try.
        try:
            if order.group.size == 1:
                self._total = self._own_total()
            else:
                job = self.context.job
                self._total = self._sum(self._join(order.group), order, lambda: job.wait_status().round == order.round)
                self._last_order = order
            self._cause = ""
        except CollectiveFailed as failure:
            # A death explains one failure.
            _log.log(logging.WARNING if self._cause else logging.DEBUG, "An all-reduce failed: %s", failure)
            self._cause = str(failure)[:2000]
            self.close()
        squares = self._total.squares if self._total else None
        return Vote(order.round, squares, self.traffic.sent, self.traffic.uncompressed, self._cause)

    def show(self, summed: Summed) -> None:
        assert self._total is not None
        self.replica.set_gradients(self._total.gradients(self._gradients, summed.scale))
        self._shown = ExitStack()
        self._shown.enter_context(self._same_draws("script"))

    def pass_on(self, round_: int) -> None:
        self.context.job.put("state", self._key(round_), tree.dumps(self.replica.gradients(self._optimizers)))

    def apply(self, decision: Decision) -> Decision:
        if decision.reason is None and (total := self._total):
            if self._compressor:
                self._compressor.settle(applied=True)
            if decision.rates is not None:
                self.replica.set_groups(decode_rates(decision.rates), add_missing=self._sat_out)
            if total.writes:
                self.replica.apply_writes(total.writes)
            self.replica.writes.settle()
            if self._shown:
                gradients = self.replica.gradients(self._optimizers)
            else:
                gradients = total.gradients(self._gradients, decision.scale)
                gradients = self._fetch_edited(decision.edited) if decision.edited else gradients
            with self._same_draws("optimizer") if self.replica.has_other_optimizers else nullcontext():
                self.replica.apply(self._optimizers, self.transform(gradients))
            if self._sat_out:  # They would look like gradients of the script's own.
                self.replica.clear_gradients()
            if total.buffers:
                self.replica.merge_buffers(total.buffers)
            self.replica.buffers.remember()
        self.abort()
        return decision

    def transform(self, gradients: Tensors) -> Tensors:
        """For a subclass to change what the optimizer gets: the whole batch's gradients, after any clipping."""
        return gradients

    def abort(self) -> None:
        if self._shown:
            self._shown.close()
        self._offered = self._total = self._shown = None
        self._gradients, self._buffers = {}, {}
        if self._compressor:
            self._compressor.settle(applied=False)

    def close(self) -> None:
        if self._reducer:
            self._reducer.close()
        self._reducer = self._last_order = None

    def _fetch_edited(self, round_: int) -> Tensors:
        if (data := self.context.job.get("state", self._key(round_))) is None:
            raise JobError("This worker was out of reach for so long that it has missed an update. Start it again.")
        parameters = self.replica.inventory.parameters
        return {index: gradient.to(parameters[index].device) for index, gradient in tree.loads(data).items()}

    def _key(self, round_: int) -> str:
        return f"{self.context.session}/gradient {round_}"

    def _own_total(self) -> Total:
        return Total(rules.squared_norm(self._gradients.values()), self._gradients, writes=self.replica.writes.pending)

    def _sum(self, reducer: Reducer, order: Reduce, is_wanted: Callable[[], bool]) -> Total:
        total = reducer.sum(order, self._gradients, self._buffers, is_wanted)
        if self._has_writes:
            total.writes = reducer.gather_writes(self.replica.writes.pending, is_wanted)
        return total

    def _same_draws(self, label: str) -> AbstractContextManager[None]:
        """An optimizer that adds noise must add the same on every worker."""
        view = self.context.job.view
        if self.context.cluster.coordinator is None and not view.slices:
            return nullcontext()
        return own_generator(self.context.device, derive_seed(label, view.torch_seed or 0, view.step))

    def _follow_parameters(self) -> None:
        inventory = self.replica.inventory
        if inventory.version != self._version:
            self._version, self._last_order = inventory.version, None
            self._digest = bytes.fromhex(inventory.digest) * (inventory.digest != inventory.first_digest)
            if self._reducer:
                self._reducer.forget_parameters()

    def _expected_order(self, optimizers: tuple[int, ...], weight: float) -> Reduce | None:
        """The order that the coordinator will give if this step is like the last."""
        total, last = self.context.job.view.assumed_weight, self._last_order
        if not total or last is None or last.optimizers != optimizers or self._compressor:
            return None
        return structs.replace(last, share=weight / total, weight=total)

    def _may_succeed(self, order: Reduce) -> Callable[[], bool]:
        return lambda: self.context.job.wait_status().speculative_group == order.group.number

    def _speculate(self, ready: Ready) -> Ready:
        """Sums before it is told to, which saves a round trip. The coordinator checks that all assumed the same."""
        reducer, order = self._reducer, self._expected_order(ready.optimizers, ready.weight)
        if reducer is None or not (order or reducer.has_begun):
            return ready
        try:
            if order is None:
                raise CollectiveFailed("A sum was begun for a step that was given up.")
            total = self._total = self._sum(reducer, order, self._may_succeed(order))
        except CollectiveFailed as failure:
            _log.debug("A speculative all-reduce failed: %s", failure)
            self.close()
            return structs.replace(ready, assumed_weight=FAILED)
        return self._with_traffic(ready, assumed_weight=order.weight, group=order.group.number, squares=total.squares)

    def _join(self, group: Group) -> Reducer:
        if self._reducer is None or self._reducer.collective.group != group:
            self.close()
            context = self.context
            collective = Collective(
                context.job, context.session, group, context.cluster.host, context.device, context.settings.lease
            )
            self._reducer = Reducer(collective, self.replica.inventory, self._compressor, self.traffic, group.may_share)
        return self._reducer
