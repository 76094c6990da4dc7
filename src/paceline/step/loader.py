"""The `batches` and `epochs` loops: they ask the worker protocol what is next, and load it."""

import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from paceline.data import batch
from paceline.data.base import FileSource, Slice
from paceline.data.slicing import bounds, filled_parts
from paceline.data.sources import Exhausted, Source
from paceline.errors import PacelineWarning, UsageError
from paceline.protocol.ledger import Span
from paceline.protocol.spec import DataSpec
from paceline.protocol.step import Assignment
from paceline.protocol.worker.protocol import WorkerProtocol
from paceline.step.gradient import AssignedBatch, BatchPart
from paceline.step.transaction import Transaction
from paceline.tracing import phases
from paceline.worker.driver import run

_NOTHING = Slice(None, 0, 0)


@dataclass(frozen=True)
class Position:
    """How far a `batches` call has come: `done` of an epoch's `length` examples, ready batches or files."""

    epoch: int
    done: int
    length: int | None


class Loader:
    """`between_steps` runs after each batch. `in_script` goes around the script's own code that reads data."""

    def __init__(
        self, protocol: WorkerProtocol, transaction: Transaction, seed: int, to_device: Callable[[Any], Any],
        between_steps: Callable[[], None], in_script: Callable[[], AbstractContextManager[None]],
    ) -> None:  # fmt: skip
        self._protocol = protocol
        self._loops = protocol.loops
        self._transaction = transaction
        self._seed = seed
        self._to_device = to_device
        self._between_steps = between_steps
        self._in_script = in_script
        self._span: Span | None = None
        self._source: Source | None = None
        self._skipped: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._has_skipped = False
        self._in_epochs = False

    @property
    def position(self) -> Position | None:
        """None outside a loop, and before its first batch."""
        span, source = self._span, self._source
        return Position(span.epoch, span.stop, source.length) if span and source is not None else None

    def batches(self, source: Source, epochs: int | None, resume: bool) -> Generator[Any, None, None]:
        """This worker's part of each batch. It ends an earlier loop that is still open."""
        self.leave()
        if self._loops.was_cut:
            source.close()
            return
        self._transaction.flush()
        self._between_steps()
        by_files = isinstance(source, FileSource)
        size = "ready batches" if source.length is None else f"{source.length} {'files' if by_files else 'examples'}"
        signature = f"{size} with seed {self._seed}"
        if resume and source.length is not None:  # Other data of the same length is not what was begun.
            signature += f" ({source.fingerprint(0)})"
        run(self._loops.enter_batches(signature, resume))
        self._source = source
        try:
            fingerprint = (
                source.fingerprint(0) if self._transaction.executor.backend.context.cluster.coordinator else ""
            )
            data = DataSpec(
                signature, fingerprint, source.length, source.batch_size, epochs, source.lookahead, by_files
            )
            report: dict[str, Any] = {}
            while assignment := run(self._loops.next_batch(data, **report)):
                report = yield from self._assigned(source, assignment)
                if self._source is not source:
                    raise UsageError(
                        "This `batches` loop was ended by a later one, or by closing the Session. Read one at a "
                        "time: pair the data in one Dataset, and use `evaluate` for validation."
                    )
                self._between_steps()
            self._source = self._span = None
        finally:
            if self._source is source:
                self.leave()
            source.close()

    def leave(self) -> None:
        """Ends the open call, which the script has broken out of. It may run as a generator's finalizer."""
        if self._source is not None:
            self._transaction.drop_batch()
            self._source.close()
            self._loops.break_out(self._transaction.has_unsent_steps)
            self._source = self._span = None

    def refuse_skipped(self, inputs: Any, targets: Any) -> None:
        """Raises if the script steps on a batch that the loop has left behind."""
        if self._has_skipped and any(id(tensor) in self._skipped for tensor in batch.tensors((inputs, targets))):
            raise UsageError(
                "This batch counts as skipped, since the next was asked for before a step was taken on it. "
                "Do not read ahead of `batches`, or collect it in a list: it prefetches by itself."
            )

    def epochs(self, count: int) -> Generator[int, None, None]:
        """The numbers below `count` of the epochs whose body has not finished."""
        if self._in_epochs:
            raise UsageError("`epochs` loops cannot be nested. Use `range` for the outer one.")
        number, loop = run(self._loops.enter_epochs())
        if loop.finished:
            self.leave()
            self._loops.skip_finished_epochs(number, loop)
        self._in_epochs = True
        try:
            for epoch in range(loop.finished, count):
                if self._protocol.view.stop:
                    run(self._loops.stop_epochs(number))
                    return
                yield epoch
                self.leave()
                self._transaction.send_leftovers()
                if self._loops.was_cut:
                    return
                run(self._loops.finish_epoch(number, epoch))
        finally:
            self._in_epochs = False

    def _assigned(self, source: Source, assignment: Assignment) -> Any:
        """Yields this worker's slice of each batch of the assignment. Gives what the coordinator must hear."""
        batches = (
            self._in_file(source, assignment) if isinstance(source, FileSource) else self._in_spans(source, assignment)
        )
        used: int | None = 0
        try:
            for span, assigned in batches:
                if assigned.loaded.size:
                    yield from self._parts(source, assignment, span, assigned)
                    if self._source is not source:
                        return {}
                used = assigned.used_after
                if assigned.is_last:
                    break
                self._between_steps()
                if self._protocol.view.stop:
                    break
        except Exhausted as end:
            self._transaction.end_assignment(used)
            return {"exhausted": ([assignment.span, *assignment.more][used or 0].epoch, end.count)}
        return {} if self._transaction.end_assignment(used) else {"passed": assignment.number, "used": used}

    def _in_spans(self, source: Source, assignment: Assignment) -> Iterator[tuple[Span, AssignedBatch]]:
        spans = [assignment.span, *assignment.more]
        for number, span in enumerate(spans, 1):
            self._transaction.begin_batch(assignment, span.epoch, span.start, assignment.part)
            phases.enter("data")
            upcoming = assignment.upcoming or spans[number : number + source.lookahead]
            with self._in_script():  # The script's own generator may call the session.
                loaded = source.load(span, assignment.part, assignment.parts, upcoming, assignment.portion)
            is_last = number == len(spans)
            yield span, AssignedBatch(loaded or _NOTHING, is_last, number - 1, None if is_last else number)

    def _in_file(self, source: FileSource, assignment: Assignment) -> Iterator[tuple[Span, AssignedBatch]]:
        span, steps, used = assignment.span, self._protocol.mode.period or 1, 0
        for number in range(1, steps + 1):
            self._transaction.begin_batch(assignment, span.epoch, span.start, assignment.offset + used)
            phases.enter("data")
            with self._in_script():
                loaded, ended = source.read(span, assignment.offset + used, assignment.size)
            before, used = used, used + (loaded.size if loaded else 0)
            yield span, AssignedBatch(loaded or _NOTHING, ended or number == steps, before, None if ended else used)

    def _parts(self, source: Source, assignment: Assignment, span: Span, assigned: AssignedBatch) -> Iterator[Any]:
        """The slice: whole, or in parts if gradients accumulate."""
        transaction, loaded = self._transaction, assigned.loaded
        self._span = span
        whole = self._to_device(loaded.batch)
        count = filled_parts(loaded.size, transaction.accumulate)
        phases.enter("compute")
        for number in range(count):
            start, stop = (0, loaded.size) if count == 1 else bounds(loaded.size, number, count)
            some = whole if count == 1 else batch.cut(whole, start, stop, loaded.size)
            part = BatchPart(assignment.number, stop - start, count, number == count - 1, assigned)
            transaction.set_part(part)
            if self._has_skipped:  # Ready batches that are kept in a list come again.
                for tensor in batch.tensors(some):
                    self._skipped.pop(id(tensor), None)
            transaction.executor.replica.expect(some)
            yield some
            if self._source is not source:
                return
            if not part.stepped:
                self._note_skipped(some)
        transaction.end_batch()
        transaction.set_part(None)

    def _note_skipped(self, skipped: Any) -> None:
        self._skipped.update({id(tensor): tensor for tensor in batch.tensors(skipped)})
        if not self._has_skipped:
            self._has_skipped = True
            warnings.warn(
                "The next batch was asked for without a step on this one, so it counts as skipped: its examples are "
                "used up without an update. If that was not meant, do not read ahead of `batches`.",
                PacelineWarning,
                stacklevel=6,
            )
