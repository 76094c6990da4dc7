"""Every worker holds the whole model and runs the optimizer on the sum of all gradients."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from msgspec import structs

from paceline.collective.group import Collective, CollectiveFailed
from paceline.collective.reducer import DENSE, GATHERED, Reducer, Tensors, Total
from paceline.protocol import messages as m
from paceline.strategies.base import Context, Engine, Exchanging
from paceline.tensors import rules
from paceline.tensors.compression import Compressor
from paceline.tensors.replica import SharedState, decode_rates

_log = logging.getLogger("paceline")


@dataclass(frozen=True)
class AllReduce(Exchanging):
    """Synchronous training without servers: in shared memory on one host's CPUs, else on Gloo or NCCL.

    Each update equals that of one process on the whole batch, and replicas stay bit-identical.
    """

    name = "allreduce"

    def mode(self, workers: int, servers: int = 0) -> m.Mode:
        return m.Mode(servers=False)

    def engine(self, context: Context) -> Engine:
        return Replicas(context, self.compression)


class Replicas(Engine):
    def __init__(self, context: Context, compression: str | None) -> None:
        super().__init__(context)
        self._compressor = Compressor(compression) if compression else None
        self._reducer: Reducer | None = None
        self._last: m.Reduce | None = None
        """The coordinator's latest order, which a sum ahead of the next one repeats."""
        self._cause = ""
        """Why the latest ordered sum failed, if it did."""

    def overlapping(self, optimizers: tuple[int, ...], weight: float) -> AbstractContextManager[None]:
        if self._reducer and (guess := self._guess(optimizers, weight)):
            return self._reducer.overlapping(guess, self._is_wanted_ahead(guess))
        return nullcontext()

    def exchange(self, ready: m.Ready) -> m.Decision:
        gradients = self.replica.gradients(ready.optimizers) if ready.weight else {}
        buffers, total = {}, None
        if self.context.cluster.coordinator is None:
            total = Total(rules.squared_norm(gradients.values()), gradients)
            ready.alone, ready.squares = True, total.squares
        else:
            buffers = self.replica.buffers.changed() if ready.weight else {}
            flags = bytearray(len(self.replica.inventory.entries) + len(self.replica.inventory.tables))
            for index, tensor in (gradients | buffers).items():
                flags[index] = GATHERED if tensor.is_sparse or index in buffers else DENSE
            ready.present = bytes(flags)
            total = self._sum_ahead(ready, gradients, buffers)
        while True:
            answer = self.link.call(ready)
            if isinstance(answer, m.Reduce):
                total, ready.guess, ready.squares = None, 0.0, 0.0
                answer = self._take_part(answer, gradients, buffers)
            elif total:
                self._apply(answer, ready.optimizers, total, gradients, sat_out=False)
            if isinstance(answer, m.Decision):
                return answer

    def sit_out(self, reduce: m.Reduce) -> None:
        self.replica.clear_gradients()
        self._take_part(reduce, {}, {})

    def refresh(self) -> None:
        pass

    def found(self, state: SharedState | None) -> None:
        if state is not None:
            self.replica.load(state)

    def snapshot(self, with_optimizers: bool) -> SharedState:
        return self.replica.export(with_optimizers)

    def homes(self) -> dict[str, list[str]]:
        inventory = self.replica.inventory
        home = "every worker" if self.context.cluster.coordinator else "worker 0"
        return {table.name: [f"{home} (cpu)"] for table in inventory.tables} | {
            e.name: [f"{home} ({p.device.type})"] for e, p in zip(inventory.entries, inventory.parameters, strict=False)
        }

    def close(self) -> None:
        if self._reducer:
            self._reducer.close()
        self._reducer = self._last = None

    def _guess(self, optimizers: tuple[int, ...], weight: float) -> m.Reduce | None:
        """The order that the coordinator will give if this step is like the last."""
        view, last = self.link.view, self._last
        if not view.guess or last is None or last.optimizers != optimizers or self._compressor:
            return None
        return structs.replace(last, share=weight / view.guess, weight=view.guess)

    def _is_wanted_ahead(self, guess: m.Reduce) -> Callable[[], bool]:
        return lambda: self.link.outlook().ahead == guess.group.number

    def _sum_ahead(self, ready: m.Ready, gradients: Tensors, buffers: Tensors) -> Total | None:
        reducer, guess = self._reducer, self._guess(ready.optimizers, ready.weight)
        if reducer is None or not (guess or reducer.has_begun):
            return None
        began = time.monotonic()
        try:
            if guess is None:
                raise CollectiveFailed("A sum was begun for a step that was given up.")
            total = reducer.sum(guess, gradients, buffers, self._is_wanted_ahead(guess))
        except CollectiveFailed as failure:
            _log.debug("A sum ahead of its order failed: %s", failure)
            self.close()
            ready.guess, self.link.waited = m.FAILED, time.monotonic() - began
            return None
        ready.guess, ready.group, ready.squares = guess.weight, guess.group.number, total.squares
        ready.sent, ready.unpacked = self.traffic
        return total

    def _take_part(self, reduce: m.Reduce, gradients: Tensors, buffers: Tensors) -> m.Answer:
        """Sums, votes, and applies the sum only if every rank has it."""
        total = None
        try:
            if reduce.group.size == 1:
                total = Total(rules.squared_norm(gradients.values()), gradients)
            else:
                reducer = self._join(reduce.group)
                total = reducer.sum(reduce, gradients, buffers, lambda: self.link.outlook().round == reduce.round)
                self._last = reduce
            self._cause = ""
        except CollectiveFailed as failure:
            # A death explains one failure.
            _log.log(logging.WARNING if self._cause else logging.DEBUG, "An all-reduce failed: %s", failure)
            self._cause = str(failure)[:2000]
            self.close()
        answer = self.link.call(m.Vote(reduce.round, total.squares if total else None, *self.traffic, self._cause))
        if self._compressor:
            self._compressor.settle(isinstance(answer, m.Decision) and answer.reason is None)
        if total:
            self._apply(answer, reduce.optimizers, total, gradients, sat_out=not reduce.share)
        return answer

    def _apply(self, answer: m.Answer, optimizers: tuple[int, ...], total: Total, own: Tensors, sat_out: bool) -> None:
        if isinstance(answer, m.Decision) and answer.reason is None:
            if answer.rates is not None:
                self.replica.set_groups(decode_rates(answer.rates), add_missing=sat_out)
            self.replica.apply(optimizers, total.gradients(own, answer.scale))
            if total.buffers:
                self.replica.merge_buffers(total.buffers)
            self.replica.buffers.remember()

    def _join(self, group: m.Group) -> Reducer:
        if self._reducer is None or self._reducer.collective.group != group:
            self.close()
            context, settings = self.context, self.context.settings
            collective = Collective(
                self.link, context.session, group, context.cluster.host, context.device, settings.lease
            )
            self._reducer = Reducer(
                collective, self.replica.inventory, self._compressor, self._traffic, group.may_share
            )
        return self._reducer
