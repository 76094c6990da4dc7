"""Sums one worker's gradients and changed buffers with those of its group."""

from collections.abc import Callable
from dataclasses import dataclass, field

import xxhash
from torch import Tensor

from paceline.collective.buckets import BucketSum
from paceline.collective.buffer_sum import BufferSum, MergedBuffers
from paceline.collective.combining import Combiner, MemoryCombiner, NetworkCombiner
from paceline.collective.group import Collective
from paceline.collective.operations import cost_of_sum
from paceline.collective.ring import Ring
from paceline.collective.ring_sum import RingSum
from paceline.protocol.step import Reduce
from paceline.tensors import merging, rules, tree
from paceline.tensors.compression import Compressor, Traffic, pack, size_of, unpack
from paceline.tensors.replica import Replica

DENSE, GATHERED, BUFFER = 1, 2, 4
"""How a tensor is summed, as flags in `Reduce.present`."""
Tensors = dict[int, Tensor]


@dataclass
class Total:
    """The result of one all-reduce, which the backend keeps until the step is decided."""

    gradients: Tensors
    squares: Callable[[], float]
    """This worker's part of the gradients' squared norm. It may wait for the device."""
    buffers: MergedBuffers | None = None
    writes: merging.Writes = field(default_factory=dict)


@dataclass
class SumLayout:
    """How the tensors that some flags name are summed."""

    present: bytes
    dense: BucketSum | RingSum
    buffers: BufferSum | None
    dense_bytes: int
    """What a worker sends of them, without compression."""


class Reducer:
    """One group's all-reduces. `Summation` makes one for each membership.

    After any error it can only be closed.
    """

    def __init__(
        self, collective: Collective, replica: Replica, compressor: Compressor | None, traffic: Traffic
    ) -> None:
        self.collective = collective
        self._replica = replica
        self._compressor = compressor
        self._traffic = traffic
        self._ring: Ring | None = None
        self._combiner: Combiner | None = None
        self._layouts: dict[tuple[int, ...], SumLayout] = {}
        """The latest for each set of optimizers."""
        self._counted = 0
        """How much of `collective.sent` has been accounted for."""

    @property
    def combiner(self) -> Combiner:
        """For the small messages of early sums and votes."""
        assert self._combiner is not None
        return self._combiner

    def connect(self, with_combiner: bool, is_wanted: Callable[[], bool]) -> None:
        """While all workers are known to be here, since a connection is not waited for long."""
        collective = self.collective
        if collective.group.may_share and not self._compressor:
            self._ring = Ring.connect(collective, is_wanted)
            self._counted = collective.sent  # That is no gradient traffic.
        if with_combiner:
            ring = self._ring
            self._combiner = MemoryCombiner(ring, collective) if ring else NetworkCombiner(collective, is_wanted)

    def layout(self, order: Reduce) -> SumLayout:
        """It is kept while the flags stay the same."""
        known = self._layouts.get(order.optimizers)
        if known and known.present == order.present:
            return known
        parameters, size = self._replica.inventory.parameters, self.collective.size
        indices = [index for index, flags in enumerate(order.present) if flags & DENSE]
        dense = known.dense if known and known.dense.indices == indices else None
        if dense is None:
            del known
            self._layouts.pop(order.optimizers, None)  # First, so that two never exist at once.
            if self._compressor:
                self._compressor.forget()
            dense = (
                RingSum(self._ring, parameters, indices)
                if self._ring
                else BucketSum(self.collective, parameters, indices, self._compressor, order.optimizers)
            )
        changed = [index for index, flags in enumerate(order.present) if flags & BUFFER]
        buffers = (
            BufferSum(self.collective, self._replica.buffers, changed) if self._replica.inventory.buffers else None
        )
        dense_bytes = sum(cost_of_sum(parameters[index], size) for index in indices)
        layout = self._layouts[order.optimizers] = SumLayout(order.present, dense, buffers, dense_bytes)
        return layout

    def sum(
        self, order: Reduce, gradients: Tensors, buffers: list[Tensor], replaces: bool, is_wanted: Callable[[], bool]
    ) -> Total:
        """Finishes or makes the weighted sum: dense gradients and buffers are all-reduced, and sparse ones gathered.

        If it `replaces` them, the gradients that are `replaceable` leave `gradients` and their parameters.
        """
        collective, readings, layout = self.collective, self._replica.readings, self.layout(order)
        sparse = {index: g for index, g in gradients.items() if order.present[index] == GATHERED}
        flats: list[Tensor] = []
        if isinstance(layout.dense, RingSum):
            own = {
                index: self._take(gradients, index, replaces) for index in layout.dense.indices if index in gradients
            }
            sums, known = layout.dense.sum(own, order.share, replaces, is_wanted)
        else:
            for index in reversed(layout.dense.indices):
                if index not in layout.dense.sums:
                    leaves = replaces and index in layout.dense.replaceable
                    layout.dense.add(index, self._take(gradients, index, leaves) if index in gradients else None,
                                     order.share, is_wanted)  # fmt: skip
            (sums, flats), known = layout.dense.finish(), 0.0
        has_buffers = layout.buffers is not None and BUFFER in order.present
        if layout.buffers and has_buffers:
            layout.buffers.start(buffers, order, is_wanted)
        collective.order(is_wanted)
        merged = layout.buffers.finish(readings) if layout.buffers and has_buffers else None
        gathered = self._gather(sparse, order.share, is_wanted) if GATHERED in order.present else {}
        rank, size = collective.rank, collective.size
        measured = [flat[len(flat) * rank // size : len(flat) * (rank + 1) // size] for flat in flats]
        measured += [] if rank else gathered.values()
        squares = rules.ask_squared_norm(measured, readings) if measured else float
        collective.finish(is_wanted)
        uncompressed = layout.dense_bytes + sum(map(size_of, sparse.values())) * (collective.size - 1)
        in_memory = layout.dense_bytes if self._ring else 0
        self._traffic.add(collective.sent - self._counted + in_memory, uncompressed if self._compressor else None)
        self._counted = collective.sent
        return Total(sums | gathered, lambda: known + squares(), merged)

    def gather_writes(self, own: merging.Writes, is_wanted: Callable[[], bool]) -> merging.Writes:
        """All workers' writes. Those that follow from the weights alone are the same on all, and need not travel."""
        plain = {name: [tuple(write) for write in writes] for name, writes in own.items()}
        values = tree.dumps({name: [write[:2] for write in writes] for name, writes in plain.items()})
        is_whole = all(len(writes) == 1 for writes in plain.values())  # Of several, the weights matter.
        digests = self.collective.gather(xxhash.xxh3_128_digest(values) * is_whole, is_wanted)
        if all(digest and digest == digests[0] for digest in digests):
            return own
        return merging.joined(map(tree.loads, self.collective.gather(tree.dumps(plain), is_wanted)))

    def forget_parameters(self) -> None:
        """Removes the layouts, since the inventory has been numbered anew."""
        self._layouts = {}

    def close(self) -> None:
        """Closes the group."""
        self.forget_parameters()
        if self._combiner:
            self._combiner.close()
        if self._ring:
            self._ring.close()
        self.collective.close()

    def _take(self, gradients: Tensors, index: int, leaves: bool) -> Tensor:
        if leaves:
            self._replica.inventory.parameters[index].grad = None
        return gradients.pop(index) if leaves else gradients[index]

    def _gather(self, own: Tensors, share: float, is_wanted: Callable[[], bool]) -> Tensors:
        inventory, compressor = self._replica.inventory, self._compressor
        packed = {index: compressor.pack(index, g) if compressor else pack(g, "") for index, g in own.items()}
        workers = [tree.loads(data) for data in self.collective.gather(tree.dumps((share, packed)), is_wanted)]
        sums = {}
        for index in dict.fromkeys(index for _, theirs in workers for index in theirs):
            entry = inventory.entries[index]
            terms = [
                (unpack(theirs[index], entry.torch_dtype, entry.shape), their_share)
                for their_share, theirs in workers
                if index in theirs
            ]
            sums[index] = rules.combine_gradients(terms).to(inventory.parameters[index].device)
        return sums
