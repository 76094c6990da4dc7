"""Sums one worker's gradients and changed buffers with those of its group."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import xxhash
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from paceline.collective.buckets import BucketSum
from paceline.collective.flats import bytes_for
from paceline.collective.group import Collective, CollectiveFailed
from paceline.collective.operations import cost_of_sum
from paceline.collective.ring import Ring, RingSum
from paceline.protocol.step import Reduce
from paceline.tensors import merging, rules, tree
from paceline.tensors.compression import Compressor, Traffic, pack, size_of, unpack
from paceline.tensors.inventory import Inventory

DENSE, GATHERED = 1, 2
"""How a tensor is summed, as flags in `Reduce.present`."""
Tensors = dict[int, Tensor]


@dataclass
class Total:
    """The result of one all-reduce, which the backend keeps until the coordinator's decision."""

    squares: float
    own: Tensors
    """The gradients that need no dense sum: the sparse ones, or all of a worker that is alone."""
    dense: BucketSum | RingSum | None = None
    buffers: dict[int, list[rules.BufferTerm]] = field(default_factory=dict)
    writes: merging.Writes = field(default_factory=dict)

    def gradients(self, offered: Tensors, scale: float) -> Tensors:
        """The summed gradients times `scale`. They may reuse the memory of the worker's `offered` ones."""
        own = self.own if scale == 1 else {index: gradient.mul_(scale) for index, gradient in self.own.items()}
        return own | self.dense.take(offered, scale) if self.dense else own


class Reducer:
    """The buffers and gradient hooks for one group's all-reduces. `AllReduceBackend` makes one for each membership.

    After CollectiveFailed it can only be closed.
    """

    def __init__(
        self,
        collective: Collective,
        inventory: Inventory,
        compressor: Compressor | None,
        traffic: Traffic,
        may_share: bool,
    ) -> None:
        self.collective = collective
        self._inventory = inventory
        self._compressor = compressor
        self._traffic = traffic
        self._may_share = may_share and not compressor
        self._ring: Ring | None = None
        self._sums: dict[tuple[int, ...], tuple[bytes, BucketSum | RingSum]] = {}
        """The latest layout for each set of optimizers."""
        self._hooks: dict[int, RemovableHandle] = {}
        self._overlap: Callable[[int, Tensor | None], None] | None = None
        self._begun: BucketSum | None = None
        self._is_invalid = False
        self._may_overlap = True
        self._counted = 0
        """How much of `collective.sent` has been accounted for."""

    @property
    def has_begun(self) -> bool:
        """Whether a backward pass has started a sum that `sum` has not finished."""
        return self._begun is not None or self._is_invalid

    @contextmanager
    def overlapping(self, reduce: Reduce, is_wanted: Callable[[], bool]) -> Iterator[None]:
        """Around a backward pass: each bucket is sent as soon as its gradients are there."""
        present, dense = self._sums.get(reduce.optimizers, (None, None))
        self._is_invalid |= self._begun is not None
        is_usable = present == reduce.present and self._may_overlap and not self._is_invalid
        if is_usable and isinstance(dense, BucketSum) and dense.can_overlap:
            for index in dense.views.keys() - self._hooks.keys():
                if (parameter := self._inventory.parameters[index]).requires_grad:
                    self._hooks[index] = parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index))
            self._overlap = partial(self._add, dense, reduce.share, is_wanted)
        try:
            yield
        finally:
            self._overlap = None

    def sum(self, reduce: Reduce, gradients: Tensors, buffers: Tensors, is_wanted: Callable[[], bool]) -> Total:
        """Finishes or makes the weighted sum: dense gradients are all-reduced, sparse ones and buffers gathered."""
        begun = self._begun
        self._begun = None
        collective = self.collective
        if self._is_invalid or (begun and any(gradients.get(index) is not g for index, g in begun.added.items())):
            raise CollectiveFailed("Other gradients have been sent already.")
        dense = self._dense(reduce, is_wanted)
        total = Total(dense.finish(gradients, reduce.share, is_wanted), {}, dense)
        views = dense.views.values() if self._ring or self._compressor else ()
        uncompressed = sum(cost_of_sum(view, collective.size) for view in views)
        in_memory = uncompressed if self._ring else 0
        if GATHERED in reduce.present:
            own = {
                index: tensor for index, tensor in (gradients | buffers).items() if reduce.present[index] == GATHERED
            }
            uncompressed += sum(map(size_of, own.values())) * (collective.size - 1)
            self._gather(total, own, reduce.share, is_wanted)
        self._traffic.add(collective.sent - self._counted + in_memory, uncompressed if self._compressor else None)
        self._counted = collective.sent
        return total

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
        """Removes the gradient hooks and the layouts, since the inventory has been numbered anew."""
        for hook in self._hooks.values():
            hook.remove()
        self._hooks, self._sums = {}, {}

    def close(self) -> None:
        """Removes the gradient hooks and closes the group."""
        self.forget_parameters()
        if self._ring:
            self._ring.close()
        self.collective.close()

    def _on_gradient(self, index: int, parameter: Tensor) -> None:
        if self._overlap:
            self._overlap(index, parameter.grad)

    def _add(
        self, dense: BucketSum, share: float, is_wanted: Callable[[], bool], index: int, gradient: Tensor | None
    ) -> None:
        if index in dense.added:  # Reentrant checkpointing adds to a shared weight's gradient several times.
            self._is_invalid = True
            self._may_overlap = False
        if self._is_invalid or index not in dense.views or gradient is None or gradient.is_sparse:
            return
        self._begun = dense
        try:
            dense.add(index, gradient, share, is_wanted)
        except CollectiveFailed:
            self._is_invalid = True

    def _dense(self, reduce: Reduce, is_wanted: Callable[[], bool]) -> BucketSum | RingSum:
        key = reduce.optimizers
        parameters = self._inventory.parameters
        if key in self._sums and self._sums[key][0] == reduce.present:
            return self._sums[key][1]
        indices = [index for index, flags in enumerate(reduce.present) if flags & DENSE]
        if key in self._sums and sorted(self._sums[key][1].views) == indices:
            dense = self._sums[key][1]
        else:
            self._sums.pop(key, None)  # First, so that two never exist at once.
            if self._compressor:
                self._compressor.forget()
            ring = self._ring_for(bytes_for(parameters, indices), is_wanted)
            dense = (
                RingSum(ring, parameters, indices)
                if ring
                else BucketSum(self.collective, parameters, indices, self._compressor, key)
            )
        self._sums[key] = (reduce.present, dense)
        return dense

    def _ring_for(self, size: int, is_wanted: Callable[[], bool]) -> Ring | None:
        if self._may_share and (self._ring is None or len(self._ring.memory) < size):
            if self._ring:
                self._ring.close()
            self._ring = None
            self._sums = {}
            sent = self.collective.sent
            self._ring = Ring.connect(self.collective, size, is_wanted)
            self._may_share = self._ring is not None
            self._counted += self.collective.sent - sent  # Setting the ring up is not gradient traffic.
        return self._ring

    def _gather(self, total: Total, own: Tensors, share: float, is_wanted: Callable[[], bool]) -> None:
        parameters = self._inventory.parameters
        compressor = self._compressor
        packed = {
            index: compressor.pack(index, tensor, index >= len(parameters)) if compressor else pack(tensor, "")
            for index, tensor in own.items()
        }
        workers = [tree.loads(data) for data in self.collective.gather(tree.dumps((share, packed)), is_wanted)]
        for index in dict.fromkeys(index for _, theirs in workers for index in theirs):
            entry = self._inventory.entries[index]
            terms = [
                (unpack(theirs[index], entry.torch_dtype, entry.shape) if index in theirs else None, their_share)
                for their_share, theirs in workers
                if their_share or index in theirs
            ]
            if index < len(parameters):
                gradients = [(gradient, their_share) for gradient, their_share in terms if gradient is not None]
                total.own[index] = rules.combine_gradients(gradients).to(parameters[index].device)
            else:
                total.buffers[index] = terms
        total.squares += rules.squared_norm(total.own.values())
