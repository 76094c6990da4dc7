"""Every worker holds the whole model and runs the optimizer on the sum of all gradients."""

from contextlib import AbstractContextManager, ExitStack, nullcontext

from msgspec import structs

from paceline import fault_points
from paceline.backends.base import Backend, Context, ModelState
from paceline.backends.summation import Summation
from paceline.collective.early_sum import Term
from paceline.collective.reducer import Tensors
from paceline.data.randomness import derive_seed
from paceline.errors import JobError
from paceline.protocol.peers import PeerMessage
from paceline.protocol.step import Decision, Ready, Reduce, Summed, Vote
from paceline.tensors import rules, tree
from paceline.tensors.compression import Compressor
from paceline.tensors.groups import decode_rates
from paceline.tensors.modes import own_generator


class AllReduceBackend(Backend):
    """A `Summation` makes the sum, and this applies it."""

    hides_gradient = ""

    def __init__(self, context: Context, compression: str | None = None) -> None:
        super().__init__(context, ModelState(context))
        self._compressor = Compressor(compression, self.replica.residuals) if compression else None
        self._summation = Summation(context, self._compressor, self.traffic)
        # Of the update that is being decided:
        self._offered: Ready | None = None
        self._optimizers: tuple[int, ...] = ()
        self._sat_out = False
        self._shown: ExitStack | None = None
        """While the script has the sum. Noise that it adds is then the same on every worker."""

    def overlap(self, term: Term) -> AbstractContextManager[None]:
        return self._summation.overlap(term)

    def prepare(self, term: Term) -> None:
        self._summation.begin(term)

    def stage(self, ready: Ready) -> Ready:
        if self._offered is None or self._offered.gradient != ready.gradient:
            self._optimizers, self._sat_out = ready.optimizers, False
            self._offered = ready = self._summation.offer(ready)
        else:
            ready = self._summation.offer_again(self._offered)
        ready.sent, ready.unpacked = self.traffic.sent, self.traffic.uncompressed
        return ready

    def combine(self, own: PeerMessage) -> PeerMessage | None:
        with fault_points.around(own):
            return self._summation.combine(own)

    def sit_out(self) -> None:
        self.replica.check_model()
        self.replica.clear_gradients()
        self._summation.end()

    def reduce(self, order: Reduce) -> Vote:
        self._optimizers, self._sat_out = order.optimizers, not order.share
        if self._compressor:
            self._compressor.settle(applied=False)  # Of an earlier try.
        vote = self._summation.reduce(order)
        return structs.replace(vote, sent=self.traffic.sent, unpacked=self.traffic.uncompressed)

    def show(self, summed: Summed) -> None:
        assert self._summation.total is not None
        self.replica.set_gradients(rules.scaled(self._summation.total.gradients, summed.scale))
        self._shown = ExitStack()
        self._shown.enter_context(self._same_draws("script"))

    def pass_on(self, round_: int) -> None:
        self.context.job.put("state", self._key(round_), tree.dumps(self.replica.gradients(self._optimizers)))

    def apply(self, decision: Decision) -> Decision:
        replica = self.replica
        if decision.reason is None and (total := self._summation.total):
            if self._compressor:
                self._compressor.settle(applied=True)
            if decision.rates is not None:
                replica.set_groups(decode_rates(decision.rates), add_missing=self._sat_out)
            if total.writes:
                replica.apply_writes(total.writes)
            replica.writes.settle()
            if self._shown:
                gradients = replica.gradients(self._optimizers)
            elif decision.edited:
                gradients = self._fetch_edited(decision.edited)
            else:
                gradients = rules.scaled(total.gradients, decision.scale)
            with self._same_draws("optimizer") if replica.has_other_optimizers else nullcontext():
                replica.apply(self._optimizers, self.transform(gradients))
            if self._sat_out:  # They would look like gradients of the script's own.
                replica.clear_gradients()
            if total.buffers:
                replica.buffers.set(total.buffers.values)
                for index, differs in total.buffers.unequal:
                    if any(differs.get()):
                        replica.buffers.warn_of_unequal_slices(index)
            replica.buffers.remember()
        self.abort()
        return decision

    def transform(self, gradients: Tensors) -> Tensors:
        """For a subclass to change what the optimizer gets: the whole batch's gradients, after any clipping."""
        return gradients

    def abort(self) -> None:
        if self._shown:
            self._shown.close()
        self._offered = self._shown = None
        self._summation.end()
        if self._compressor:
            self._compressor.settle(applied=False)

    def close(self) -> None:
        self._summation.close()

    def _fetch_edited(self, round_: int) -> Tensors:
        if (data := self.context.job.get("state", self._key(round_))) is None:
            raise JobError("This worker was out of reach for so long that it has missed an update. Start it again.")
        parameters = self.replica.inventory.parameters
        return {index: gradient.to(parameters[index].device) for index, gradient in tree.loads(data).items()}

    def _key(self, round_: int) -> str:
        return f"{self.context.session}/gradient {round_}"

    def _same_draws(self, label: str) -> AbstractContextManager[None]:
        """An optimizer that adds noise must add the same on every worker."""
        view = self.context.job.view
        if self.context.cluster.coordinator is None and not view.slices:
            return nullcontext()
        return own_generator(self.context.device, derive_seed(label, view.torch_seed or 0, view.step))
