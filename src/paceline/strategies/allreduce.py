"""Every worker holds the whole model and runs the optimizer on the sum of all gradients."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.collective.buckets import Bucket, make_buckets
from paceline.collective.compressed import compressed_sum
from paceline.collective.group import Collective, CollectiveFailed
from paceline.protocol import messages as m
from paceline.strategies.base import Context, Engine, Exchanging
from paceline.tensors import rules, tree
from paceline.tensors.compression import Compressor, pack, size_of, unpack
from paceline.tensors.replica import SharedState, decode_rates

_log = logging.getLogger("paceline")
_DENSE, _GATHERED = 1, 2


@dataclass(frozen=True)
class AllReduce(Exchanging):
    """Synchronous training without servers, on Gloo, or on NCCL where each worker has its own GPU.

    Each update equals that of one process on the whole batch, and replicas stay bit-identical.
    """

    name = "allreduce"

    def mode(self, workers: int, servers: int = 0) -> m.Mode:
        return m.Mode(servers=False)

    def engine(self, context: Context) -> Engine:
        return Replicas(context, self.compression)


@dataclass
class _Sum:
    gradients: dict[int, Tensor]
    buffers: dict[int, list[rules.Term]]


class Replicas(Engine):
    def __init__(self, context: Context, compression: str | None) -> None:
        super().__init__(context)
        self._compressor = Compressor(compression) if compression else None
        self._collective: Collective | None = None
        self._buckets: dict[tuple[int, ...], tuple[list[int], list[Bucket]]] = {}
        """The latest layout for each set of optimizers."""

    def exchange(self, ready: m.Ready) -> m.Decision:
        gradients = self.replica.gradients(ready.optimizers) if ready.weight else {}
        buffers = {}
        if self.context.cluster.coordinator is None:
            ready.alone, ready.squares = True, rules.squared_norm(gradients.values())
        else:
            buffers = self.replica.buffers.changed() if ready.weight else {}
            flags = bytearray(len(self.replica.inventory.entries) + len(self.replica.inventory.tables))
            for index, tensor in (gradients | buffers).items():
                flags[index] = _GATHERED if tensor.is_sparse or index in buffers else _DENSE
            ready.present = bytes(flags)
        while True:
            answer = self.link.call(ready)
            if isinstance(answer, m.Reduce):
                answer = self._take_part(answer, gradients, buffers)
            elif ready.alone:
                self._apply(answer, ready.optimizers, _Sum(gradients, {}), sat_out=False)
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
        if self._collective:
            self._collective.close()
        self._collective, self._buckets = None, {}

    def _take_part(self, reduce: m.Reduce, gradients: dict[int, Tensor], buffers: dict[int, Tensor]) -> m.Answer:
        """Sums, votes, and applies the sum only if every rank has it."""
        total = None
        try:
            total = self._sum(reduce, gradients, buffers) if reduce.group.size > 1 else _Sum(gradients, {})
        except CollectiveFailed as failure:
            _log.debug("An all-reduce failed: %s", failure)
            self.close()
        squares = rules.squared_norm(total.gradients.values()) if total else None
        answer = self.link.call(m.Vote(reduce.round, squares, *self.traffic))
        if self._compressor:
            self._compressor.settle(isinstance(answer, m.Decision) and answer.reason is None)
        if total:
            self._apply(answer, reduce.optimizers, total, sat_out=not reduce.share)
        return answer

    def _apply(self, answer: m.Answer, optimizers: tuple[int, ...], total: _Sum, sat_out: bool) -> None:
        if isinstance(answer, m.Decision) and answer.reason is None:
            if answer.rates is not None:
                self.replica.set_groups(decode_rates(answer.rates), add_missing=sat_out)
            self.replica.apply(optimizers, total.gradients, answer.scale)
            if total.buffers:
                self.replica.merge_buffers(total.buffers)
            self.replica.buffers.remember()

    def _sum(self, reduce: m.Reduce, gradients: dict[int, Tensor], buffers: dict[int, Tensor]) -> _Sum:
        def is_wanted() -> bool:
            return self.link.outlook().round == reduce.round

        collective, parameters = self._join(reduce.group), self.replica.inventory.parameters
        before, uncompressed, total = collective.sent, 0, _Sum({}, {})
        for number, bucket in enumerate(self._buckets_for(reduce)):
            for index, view in bucket.views.items():
                if (gradient := gradients.get(index)) is None:
                    view.zero_()
                else:
                    torch.mul(gradient.to_dense(), reduce.share, out=view)
            total.gradients |= bucket.views
            uncompressed += collective.cost_of_sum(bucket.flat)
            if self._compressor:
                compressed_sum(
                    collective, self._compressor, (reduce.optimizers, number), bucket.flat.view(-1), is_wanted
                )
            else:
                collective.start_sum(bucket.flat, is_wanted)
        collective.finish(is_wanted)

        if _GATHERED in reduce.present:
            own = {
                index: tensor for index, tensor in (gradients | buffers).items() if reduce.present[index] == _GATHERED
            }
            terms: dict[int, list[rules.Term]] = {}
            uncompressed += sum(map(size_of, own.values())) * (collective.size - 1)
            packed = {
                index: self._compressor.pack(index, tensor, index in buffers) if self._compressor else pack(tensor, "")
                for index, tensor in own.items()
            }
            for share, theirs in map(tree.loads, collective.gather(tree.dumps((reduce.share, packed)), is_wanted)):
                for index, data in theirs.items():
                    entry = self.replica.inventory.entries[index]
                    terms.setdefault(index, []).append((unpack(data, entry.torch_dtype, entry.shape), share))
            for index, some in terms.items():
                if index < len(parameters):
                    total.gradients[index] = rules.combine_gradients(some).to(parameters[index].device)
                else:
                    total.buffers[index] = some
        self._traffic.add(collective.sent - before, uncompressed if self._compressor else None)
        return total

    def _join(self, group: m.Group) -> Collective:
        if self._collective is None or self._collective.group != group:
            if self._collective:
                self._collective.close()
            context = self.context
            self._collective = Collective(
                self.link,
                context.session,
                group,
                context.cluster.host,
                context.device,
                context.settings.lease,
            )
        return self._collective

    def _buckets_for(self, reduce: m.Reduce) -> list[Bucket]:
        dense = [index for index, flags in enumerate(reduce.present) if flags & _DENSE]
        if reduce.optimizers not in self._buckets or self._buckets[reduce.optimizers][0] != dense:
            self._buckets.pop(reduce.optimizers, None)  # First, so that two never exist at once.
            if self._compressor:
                self._compressor.forget()
            self._buckets[reduce.optimizers] = (dense, make_buckets(self.replica.inventory.parameters, dense))
        return self._buckets[reduce.optimizers][1]
