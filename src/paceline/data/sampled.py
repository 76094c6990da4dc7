"""The source for a map-style dataset in the order of the user's own `sampler` or `batch_sampler`."""

import operator
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from paceline.data.base import Exhausted, Slice, Source
from paceline.data.examples import Examples
from paceline.data.grouped import Grouped
from paceline.data.loading import Keys, SliceLoader
from paceline.data.samplers import SeededSampler
from paceline.data.slicing import Carried, bounds, filled_parts, rows_of
from paceline.errors import DataError, MismatchError, UsageError
from paceline.protocol.journal import Marks
from paceline.protocol.ledger import Span
from paceline.protocol.step import WHOLE_ORDER, BatchSample

_PROBED_EXAMPLES = 8
_KEPT_EPOCHS = 2


@dataclass(frozen=True)
class _EpochOrder:
    """What the sampler gave in one epoch."""

    keys: Any
    """An array of indices, or a list of other keys."""
    edges: Any
    """Where each batch of a batch sampler begins in `keys`, and where the last ends."""
    length: int
    """In positions."""
    digest: int

    def between(self, start: int, stop: int) -> Keys:
        keys = self.keys[start:stop]
        return tuple(keys if isinstance(keys, list) else keys.tolist())


class SampledSource(Source):
    """Every worker draws the whole order, and loads only its slices. Each epoch may have a length of its own.

    With a `batch_size`, `sampler` yields keys, and a position is an example. Without, a position is one of its batches.
    """

    def __init__(
        self, slices: SliceLoader, sampler: Any, batch_size: int | None, drop_last: bool, seed: int, training: bool
    ) -> None:
        self._slices = slices
        self._by_batches = batch_size is None
        self._group = sampler.k if isinstance(sampler, Grouped) else None
        self._drop_last = training and (drop_last or (isinstance(sampler, Grouped) and sampler.drop_last))
        self._sampler = SeededSampler(sampler.batch_sampler if self._group else sampler, slices.dataset, seed, training)
        self._training = training
        self._orders: dict[int, _EpochOrder] = {}
        self._loaded = 0
        self._fingerprint = ""
        self._first: tuple[Keys, int] | None = None
        self.batch_size = batch_size or 1
        self.lookahead = slices.depth
        self.length = None if training or self._by_batches else self._order(0).length

    @property
    def extent(self) -> str:
        dataset = self._slices.dataset
        examples = f"{len(dataset)} examples" if isinstance(dataset, Sized) else "examples"
        if not self._by_batches:
            return f"a sampler's order of {examples}"
        return f"{f'groups of {self._group} of ' if self._group else ''}a sampler's batches of {examples}"

    def length_of(self, epoch: int) -> int | None:
        return self._orders[epoch].length if epoch in self._orders else None

    def fingerprint(self, epoch: int) -> str:
        if not self._fingerprint:
            keys, order = self._beginning()
            self._fingerprint = f"{order}:{self._slices.steady_hash(keys) or ''}"
        return self._fingerprint

    def marks(self) -> Marks:
        self._first = None
        keys = self._beginning()[0]
        return {f"first {len(keys)} sampled": self._slices.mark([keys])}

    def samples(self, with_skipped: bool) -> list[BatchSample]:
        return [BatchSample(self._loaded, WHOLE_ORDER, self._order(self._loaded).digest)]

    def bookmark(self) -> bytes:
        return str(self._order(self._loaded).digest).encode()

    def take_bookmark(self, span: Span, bookmark: bytes) -> None:
        if bookmark != str(self._order(span.epoch).digest).encode():
            raise MismatchError(
                f"The DataLoader's {self._sampler.name} gives another order for epoch {span.epoch} than the one that "
                "the job has begun, so some examples would be seen twice and others never. Let the order follow from "
                "`set_epoch` and from generators that are global or the sampler's attributes, which Paceline seeds. "
                "If it cannot, name each launch's order: batches(data, version=...)."
            )

    def filled_parts(self, span: Span, parts: int) -> int:
        edges = self._edges(self._existing(span), span)
        if not self._group:
            return filled_parts(edges[-1] - edges[0], parts)
        return min(parts, edges[-1] - edges[0] if parts > self._group else len(edges) - 1)

    def load(
        self, span: Span, part: int, parts: int, upcoming: Sequence[Span] = (), carried: Carried | None = None
    ) -> Slice | None:
        filled, self._loaded = self.filled_parts(span, parts), span.epoch
        select = partial(self._select, parts=parts, carried=carried)
        return self._slices.load(select, span, part, filled, upcoming, carried)

    def examples(self, span: Span, numbers: Sequence[int], parts: int, carried: Carried | None = None) -> Examples:
        return Examples(span.epoch, tuple(key for part in numbers for key in self._select(span, part, parts, carried)))

    def close(self) -> None:
        self._slices.close()

    def _select(self, span: Span, part: int, parts: int, carried: Carried | None) -> Keys:
        order = self._orders.get(span.epoch)  # To prefetch must not announce an epoch early.
        if order is None or span.start >= order.length:
            return ()
        edges = self._edges(order, span)
        if not self._group:
            start, stop = rows_of(edges[-1] - edges[0], part, parts, carried)
            return order.between(edges[0] + start, edges[0] + stop)
        last = carried.numbers[-1] if carried and carried.is_joined else part
        if parts > self._group:  # The examples are cut anew, so that further workers have some.
            edges = list(range(edges[0], edges[-1] + 1))
        count = len(edges) - 1
        start, stop = bounds(count, part, parts, least=1)[0], bounds(count, last, parts, least=1)[1]
        return order.between(edges[start], edges[stop])

    def _edges(self, order: _EpochOrder, span: Span) -> list[int]:
        """Of the span in the order's keys, and of a group's batches in between."""
        if not self._by_batches:
            return [span.start, min(span.stop, order.length)]
        group = self._group or 1
        edges: list[int] = order.edges[span.start * group : span.stop * group + 1].tolist()
        return edges

    def _existing(self, span: Span) -> _EpochOrder:
        order = self._order(span.epoch)
        if span.start >= order.length:
            raise Exhausted(order.length)
        return order

    def _beginning(self) -> tuple[Keys, int]:
        """Some keys that can be collated together, and the digest of epoch 0. The user's sampler hears nothing."""
        if self._first is None:
            order = self._draw(0) if self._training else self._order(0)
            first = self._edges(order, Span(0, 0, self.batch_size))[1]
            self._first = order.between(0, min(first, _PROBED_EXAMPLES)), order.digest
        return self._first

    def _order(self, epoch: int) -> _EpochOrder:
        if epoch not in self._orders:
            if len(self._orders) == _KEPT_EPOCHS:
                del self._orders[next(iter(self._orders))]
            if self._training:
                self._sampler.announce(epoch)
            self._orders[epoch] = self._draw(epoch)
        return self._orders[epoch]

    def _draw(self, epoch: int) -> _EpochOrder:
        drawn, edges = self._sampler.draw(epoch), np.zeros(0, np.int64)
        count, step = len(drawn), self.batch_size
        if self._by_batches:
            batches = [keys for batch in drawn if (keys := self._keys_of(batch))]
            edges = np.fromiter(accumulate(map(len, batches), initial=0), np.int64)
            drawn, count, step = list(chain.from_iterable(batches)), len(batches), self._group or 1
        count -= count % step if self._drop_last else 0
        if not count:
            raise DataError(
                f"The DataLoader's {self._sampler.name} gave no batch in epoch {epoch}. It must give at least one each "
                "time it is iterated: check that it is not empty, that it starts afresh, and `drop_last`."
            )
        keys, hasher = self._compact(drawn), xxhash.xxh32(edges.tobytes())
        hasher.update(repr(keys).encode() if isinstance(keys, list) else keys.tobytes())
        return _EpochOrder(keys, edges, -(-count // step) if self._by_batches else count, hasher.intdigest())

    def _keys_of(self, batch: Any) -> list[Any]:
        if isinstance(batch, Tensor | np.ndarray) and batch.ndim:
            return list(batch.tolist())
        try:
            return list(batch)
        except TypeError:
            raise UsageError(
                f"The DataLoader's batch_sampler, a {self._sampler.name}, gave {batch!r} where a list of indices was "
                "due. Pass it as `sampler`, with a batch_size."
            ) from None

    def _compact(self, keys: list[Any]) -> Any:
        try:
            return np.fromiter(map(operator.index, keys), np.int64, len(keys))
        except TypeError:
            pass
        try:
            hash(tuple(keys))
            is_plain = " at 0x" not in repr(keys[0])
        except TypeError:
            is_plain = False
        if not is_plain:
            raise UsageError(
                f"The DataLoader's {self._sampler.name} gives keys such as {keys[0]!r}, which workers cannot compare. "
                "Use numbers, texts or tuples of them; and pass a sampler of whole batches as `batch_sampler`."
            )
        return keys
