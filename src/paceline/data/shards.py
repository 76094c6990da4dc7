"""Data in many files, each of which is leased to one worker and read once, on a thread."""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from paceline.data import batch
from paceline.data.bags import Bag, unpacked
from paceline.data.base import FileSource, Slice
from paceline.data.blocks import by_example
from paceline.data.culprits import mark
from paceline.data.examples import Examples
from paceline.data.files import hash_of_bytes, without_folder
from paceline.data.nesting import leaves, map_leaves, rows
from paceline.data.randomness import PrivateRandom, derive_seed
from paceline.errors import DataError, UsageError
from paceline.protocol.journal import Marks
from paceline.protocol.ledger import Span
from paceline.settings import Settings

_EXAMPLES_IN_A_BLOCK = 64
_PREFETCHED_BLOCKS = 8


class _Block(NamedTuple):
    """Examples in a list or as a batch, their number, and the plain bags that are packed in the batch."""

    data: Any
    size: int
    bags: tuple[Bag, ...] = ()


class Shards:
    """Data in many files, each of which one worker reads.

    `read(file)` yields a file's examples, or with `batched` batches of any size, the same each time.
    `collate` makes a batch of a list of examples; with `batched`, it is applied to each finished batch.
    Training takes the files in another order each epoch, and shuffles `shuffle_buffer` examples at a time.
    """

    def __init__(
        self,
        files: Iterable[Any],
        read: Callable[[Any], Iterable[Any]],
        *,
        batched: bool = False,
        collate: Callable[[Any], Any] | None = None,
        shuffle_buffer: int = 0,
    ) -> None:
        if isinstance(files, str | bytes | os.PathLike):
            raise UsageError(f"files is the one name {files!r}. Pass a list, such as sorted(glob.glob(pattern)).")
        # Neither a set nor a folder's listing has the same order on every worker.
        self.files = list(files) if isinstance(files, list | tuple | range) else sorted(files, key=str)
        if not self.files:
            raise UsageError("Shards was given no files. Check the path or the pattern that they came from.")
        if not callable(read) or not (collate is None or callable(collate)):
            raise UsageError("read and collate must be functions. Pass them without calling them.")
        if type(shuffle_buffer) is not int or shuffle_buffer < 0:
            raise UsageError(f"shuffle_buffer is {shuffle_buffer!r}. Use a number of examples, or 0.")
        self.read = read
        self.batched = batched
        self.collate = collate
        self.shuffle_buffer = shuffle_buffer


def file_order(seed: int, epoch: int, files: int) -> Any:
    """The numbers of the files, in the order in which a shuffled epoch takes them."""
    return np.random.default_rng(derive_seed("files", seed, epoch)).permutation(files)


def rows_to_take(left: int, size: int, training: bool) -> int:
    """Of a file that has so many `left`. A last batch of one would crash batch normalization, so it gets another."""
    return min(left, size - (training and size > 2 and left == size + 1))


class ShardSource(FileSource):
    """The source for `Shards`. It has one file open, and makes batches of the blocks that a thread reads from it."""

    def __init__(
        self, shards: Shards, batch_size: int, training: bool, shuffled: bool, seed: int, float_dtype: torch.dtype
    ) -> None:
        self.length = len(shards.files)
        self.batch_size = batch_size
        self._shards = shards
        self._shuffled = shuffled
        self._seed = seed
        self._float_dtype = float_dtype
        self._training = training
        self._empty: set[str] = set()
        self._order = (-1, np.arange(self.length))
        self._reader: _FileReader | None = None
        self._blocks: deque[_Block] = deque()
        self._start = 0
        """The offset of the first of `_blocks`. They are kept until the job is past them."""

    def fingerprint(self, epoch: int) -> str:
        """A hash of the files' base names, since hosts may have them in different folders."""
        named = [os.path.basename(f) if isinstance(f, str | os.PathLike) else f for f in self._shards.files]
        return batch.digest([named, self._shuffled and self._shards.shuffle_buffer])

    def marks(self) -> Marks:
        files = self._shards.files
        marks = {"names": batch.digest([map_leaves(without_folder, file) for file in files])}
        if (hashed := hash_of_bytes(files)) is not None:
            return marks | {"bytes": hashed}
        # A file that cannot be read says so when its turn comes, which for a finished call is never.
        with suppress(DataError), PrivateRandom(self._seed).active():
            marks["examples"] = batch.digest([self._beginning(file) for file in [files[0], *files[1:][-1:]]])
        return marks

    def read(self, file: Span, offset: int, size: int) -> tuple[Slice | None, bool]:
        if self._reader is None or self._reader.span != file or offset < self._start:
            self.close()
            self._reader = _FileReader(file, self._file_at(file), self._read_blocks(file))
        held = self._start + sum(block.size for block in self._blocks)
        while True:
            while self._blocks and self._start + self._blocks[0].size <= offset:
                self._start += self._blocks.popleft().size
            if held > offset + size + 1 or (block := self._reader.take()) is None:
                break
            self._blocks.append(block)
            held += block.size
        if offset and held <= offset:
            raise DataError(
                f"{self._reader.file} has {held} examples now, and had more than {offset} before. "
                "`read` must give the same examples each time: restore the file, or use a new directory."
            )
        if not held:
            self._note_empty(self._reader.file)
        count = rows_to_take(held - offset, size, self._training)
        is_cut = self._shards.batched and not self._shards.collate
        among = self._among(offset + count) if self._shuffled and self._shards.shuffle_buffer else None
        loaded = Slice(self._batch(offset - self._start, count), count, 1, False, is_cut, among) if count else None
        return loaded, held <= offset + count

    def records(self, file: Span, rows: range | None, count: int | None = None) -> Examples:
        return Examples(file.epoch, file=str(self._file_at(file)), rows=rows, count=count)

    def close(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader, self._blocks, self._start = None, deque(), 0

    def _among(self, stop: int) -> range:
        """The records of the blocks that the examples up to `stop` are in. Each block is shuffled within itself."""
        ends = accumulate((block.size for block in self._blocks), initial=self._start)
        return range(self._start, next((end for end in ends if end >= stop), stop))

    def _beginning(self, file: Any) -> Any:
        def first() -> Generator[_Block, None, None]:
            items = islice(self._shards.read(file), 1 if self._shards.batched else _EXAMPLES_IN_A_BLOCK)
            yield _Block([batch.digest(map_leaves(without_folder, item)) for item in items], 0)

        with closing(_FileReader(Span(0, 0, 0), file, first())) as reader:
            block = reader.take()
        return block and block[:2]

    def _note_empty(self, file: Any) -> None:
        self._empty.add(repr(file))
        if self._training and self._empty.issuperset(map(repr, self._shards.files)):
            raise DataError(
                f"Every file is empty, such as {file}. Check the files, and that `read` yields their examples."
            )

    def _file_at(self, span: Span) -> Any:
        if self._shuffled and self._order[0] != span.epoch:
            self._order = (span.epoch, file_order(self._seed, span.epoch, len(self._shards.files)))
        return self._shards.files[self._order[1][span.start]]

    def _batch(self, first: int, count: int) -> Any:
        parts = []
        for data, size, _ in self._blocks:
            start, stop, first = max(first, 0), min(first + count, size), first - size
            if start < stop:
                parts.append(batch.cut(data, start, stop, size) if self._shards.batched else data[start:stop])
        if self._shards.batched:
            # The loop may edit its batch in place, and the batch may be assigned again.
            made = unpacked(batch.copied(self._joined(parts, count)), self._blocks[0].bags)
            return batch.to_tensors(self._shards.collate(made) if self._shards.collate else made, self._float_dtype)
        examples = [example for part in parts for example in part]
        if self._shards.collate:
            return batch.to_tensors(self._shards.collate(examples), self._float_dtype)
        try:
            return map_leaves(self._narrowed, default_collate(examples))
        except RuntimeError as error:
            raise DataError(
                f"The examples of Shards cannot be stacked ({error}). If their sizes differ, give it a `collate`; or "
                "read batches with batched=True, which may have jagged features."
            ) from error

    def _narrowed(self, leaf: Any) -> Any:
        """Collating makes Python's and NumPy's floats float64, and keeps int32 labels, as arrays would not."""
        if isinstance(leaf, Tensor) and leaf.dtype in (torch.float64, torch.int32):
            return leaf.to(self._float_dtype if leaf.is_floating_point() else torch.int64)
        return leaf

    def _joined(self, parts: list[Any], count: int) -> Any:
        joined = batch.join(parts)
        if len(list(leaves(joined))) != len(list(leaves(parts[0]))) or not any(
            rows(x) == count for x in leaves(joined)
        ):
            raise DataError(
                "The batches of one file cannot be joined, as they differ in more than their number of rows. "
                "Pad them to one shape, or yield single examples and pass `collate`."
            )
        return joined

    def _read_blocks(self, span: Span) -> Generator[_Block, None, None]:
        shards, file = self._shards, self._file_at(span)
        buffer = shards.shuffle_buffer if self._shuffled else 0
        generator = np.random.default_rng(derive_seed("examples", self._seed, span.epoch, span.start))

        def blocks() -> Generator[_Block, None, None]:
            if isinstance(given := shards.read(file), tuple | Mapping | None):
                raise DataError(
                    f"`read` returned a {type(given).__name__}. It must yield examples, or with batched=True batches."
                )
            items = iter(given) if shards.batched else _counted(given)
            if shards.batched:
                yield from self._gathered(items, buffer)
            while not shards.batched and (examples := list(islice(items, buffer or _EXAMPLES_IN_A_BLOCK))):
                yield _Block(examples, len(examples))

        def shuffled() -> Generator[_Block, None, None]:
            for data, count, bags in blocks():
                order = generator.permutation(count)
                data = batch.reordered(data, order) if shards.batched else [data[row] for row in order]
                yield _Block(data, count, bags)

        return shuffled() if buffer else blocks()

    def _gathered(self, batches: Iterator[Any], least: int) -> Iterator[_Block]:
        parts, count = [], 0
        for data, size, bags in by_example(batches, self._float_dtype):
            parts.append(data)
            count += size
            if count >= least:
                yield _Block(self._joined(parts, count), count, bags)
                parts, count = [], 0
        if count:
            yield _Block(self._joined(parts, count), count, bags)


def _counted(records: Iterable[Any]) -> Iterator[Any]:
    count = 0
    try:
        for record in records:
            yield record
            count += 1
    except Exception as error:
        mark(error, "record", count, is_singled_out=count > 0)
        raise


class _FileReader:
    """A thread that reads one file's blocks into a bounded queue, for a `ShardSource`."""

    def __init__(self, span: Span, file: Any, blocks: Generator[_Block, None, None]) -> None:
        self.span = span
        self.file = file
        self._queue: queue.Queue[_Block | Exception | None] = queue.Queue(_PREFETCHED_BLOCKS)
        self._closed = threading.Event()
        self._ended = False
        # A daemon, since a read that hangs cannot be interrupted.
        self._thread = threading.Thread(target=self._fill, args=(blocks,), name="paceline-read-file", daemon=True)
        self._thread.start()

    def take(self) -> _Block | None:
        if self._ended:
            return None
        patience = Settings.read().patience if self._queue.empty() else None
        try:
            item = self._queue.get(timeout=patience)
        except queue.Empty:
            raise DataError(
                f"Reading {self.file} has given nothing for {patience:g} s. Check that its store can be reached, "
                "or raise PACELINE_PATIENCE."
            ) from None
        if isinstance(item, DataError):
            raise DataError(f"In {self.file}: {item}") from item
        if isinstance(item, Exception):
            raise DataError(f"Cannot read {self.file}: {item!r}. Mend the file, or take it off the list.") from item
        self._ended = item is None
        return item

    def close(self) -> None:
        self._closed.set()
        with suppress(queue.Empty):
            self._queue.get_nowait()  # Makes room, in case the thread waits for some.
        self._thread.join(timeout=1)

    def _fill(self, blocks: Generator[_Block, None, None]) -> None:
        last: Exception | None = None
        try:
            with closing(blocks):
                for block in blocks:
                    self._queue.put(block)
                    if self._closed.is_set():
                        return
        except Exception as error:
            last = error
        if not self._closed.is_set():
            self._queue.put(last)
