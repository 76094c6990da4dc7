"""The source for a streaming dataset that has shards. As with `Shards`, each is leased to one worker."""

import warnings
from collections import deque
from collections.abc import Callable
from itertools import chain, islice
from typing import Any

import torch

from paceline.data.base import FileSource, Slice
from paceline.data.batch import copied, digest, sampled_digest, to_tensors
from paceline.data.examples import Examples
from paceline.data.files import without_folder
from paceline.data.nesting import map_leaves
from paceline.data.pipelines import StreamShards
from paceline.data.randomness import PrivateRandom, derive_seed
from paceline.data.reading import END, Reading
from paceline.data.shards import file_order, rows_to_take
from paceline.data.streams import Stream
from paceline.errors import DataError, PacelineWarning
from paceline.protocol.journal import Marks
from paceline.protocol.ledger import Span

EXAMPLES_IN_A_BLOCK = 16
"""Bookmarks count in blocks, so this is part of the checkpoint format."""
_SAMPLED_TOKENS = 32


class StreamShardSource(FileSource):
    """For training. It has one shard open, which `blocks_of` makes a stream of lists of examples."""

    def __init__(
        self, sharding: StreamShards, blocks_of: Callable[[Any], Stream], collate: Callable[[list[Any]], Any],
        batch_size: int, seed: int, float_dtype: torch.dtype, processes: int,
    ) -> None:  # fmt: skip
        self.length: int = sharding.count
        self.batch_size = batch_size
        self._sharding = sharding
        self._blocks_of = blocks_of
        self._collate = collate
        self._seed = seed
        self._float_dtype = float_dtype
        self._span: Span | None = None
        self._reading: Reading | None = None
        self._blocks: deque[list[Any]] = deque()
        self._start = 0
        """The offset of the first of `_blocks`. They are kept until the job is past them."""
        self._given: tuple[Span, bytes] | None = None
        self._empty: set[int] = set()
        if processes > 1:
            warnings.warn(
                f"Each worker reads one shard of the stream at a time, in one loader process and not {processes}. If "
                "that is too slow, use more workers; or pass slices=N, and every worker reads it all in its processes.",
                PacelineWarning,
                stacklevel=2,
            )

    @property
    def extent(self) -> str:
        return f"{self.length} shards of a stream"

    def fingerprint(self, epoch: int) -> str:
        return self._sharding.names or self.marks()["first example"]

    def marks(self) -> Marks:
        self.close()
        reading = self._open(0, epoch=0, is_bookmarked=False)
        try:
            with reading.random.active():
                block = reading.next()
        finally:
            reading.close(undo=True)
        first = None if block is END else map_leaves(without_folder, block[0])
        return {"names": self._sharding.names, "first example": digest(first)}

    def bookmark(self) -> bytes:
        return self._reading.bookmark(self._start // EXAMPLES_IN_A_BLOCK) if self._reading else b""

    def take_bookmark(self, span: Span, bookmark: bytes) -> None:
        self._given = (span, bookmark)

    def read(self, file: Span, offset: int, size: int) -> tuple[Slice | None, bool]:
        if self._reading is None or self._span != file or offset < self._start:
            self._begin(file, offset)
        try:
            assert self._reading is not None
            with self._reading.random.active():
                held = self._fill(self._reading, offset, offset + size + 1)
        except BaseException:
            self.close()  # a generator that has raised would look like the end of the shard
            raise
        if offset and held <= offset:
            raise DataError(
                f"Shard {self._number(file)} of the stream has {held} examples now, and had more than {offset} before. "
                "It must give the same examples each time: restore it, or use a new directory."
            )
        if not held:
            self._note_empty(file)
            return None, True
        count, first = rows_to_take(held - offset, size, training=True), offset - self._start
        # The loop may edit its batch in place, and the batch may be assigned again.
        examples = [copied(example) for example in islice(chain(*self._blocks), first, first + count)]
        with PrivateRandom(derive_seed("collate", self._seed, file.epoch, file.start, offset)).active():
            batch = to_tensors(self._collate(examples), self._float_dtype)
        return Slice(batch, count, 1), held <= offset + count

    def records(self, file: Span, rows: range | None, count: int | None = None) -> Examples:
        return Examples(file.epoch, file=f"the stream's shard {self._number(file)}", rows=rows, count=count)

    def close(self) -> None:
        reading, self._reading = self._reading, None
        self._blocks, self._start = deque(), 0
        if reading:
            reading.close(undo=True)

    def _open(self, number: int, epoch: int, is_bookmarked: bool) -> Reading:
        seed = derive_seed("shard", self._seed, epoch, number)
        with PrivateRandom(seed).active():
            stream = self._blocks_of(self._sharding.shard(number, epoch))
        return Reading(stream, epoch, seed, is_bookmarked, _digest_of_block)

    def _begin(self, file: Span, offset: int) -> None:
        self.close()
        self._span, self._reading = file, self._open(self._number(file), file.epoch, is_bookmarked=True)
        if self._given and self._given[0] == file:
            self._reading.jump(self._given[1], offset // EXAMPLES_IN_A_BLOCK)
        self._start = self._reading.position * EXAMPLES_IN_A_BLOCK

    def _fill(self, reading: Reading, offset: int, last: int) -> int:
        """Holds the examples from `offset` to `last`, as far as there are any. Gives the offset after those held."""
        blocks = self._blocks
        held = self._start + sum(map(len, blocks))
        while True:
            while blocks and self._start + len(blocks[0]) <= offset:
                self._start += len(blocks.popleft())
            if held > last or reading.has_ended:
                return held
            if (block := reading.next()) is not END:
                blocks.append(block)
                held += len(block)

    def _number(self, file: Span) -> int:
        if not self._sharding.is_shuffled:
            return file.start
        return int(file_order(self._seed, file.epoch, self.length)[file.start])

    def _note_empty(self, file: Span) -> None:
        self._empty.add(self._number(file))
        if len(self._empty) == self.length:
            raise DataError("Every shard of the stream is empty. Check its files and its filters.")


def _digest_of_block(block: list[Any]) -> int:
    def sample(leaf: Any) -> Any:
        return leaf[:: len(leaf) // _SAMPLED_TOKENS + 1] if isinstance(leaf, list) else leaf

    return sampled_digest([map_leaves(sample, example) for example in (block[0], block[-1])])
