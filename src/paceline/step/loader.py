"""The `batches` loop: it asks the worker protocol what is next, and loads it."""

import logging
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from torch import Tensor

from paceline.data import batch
from paceline.data.base import FileSource, Slice
from paceline.data.examples import Examples
from paceline.data.layout import Cutter
from paceline.data.slicing import Carried, bounds, carried_numbers, filled_parts
from paceline.data.sources import Exhausted, Source
from paceline.errors import PacelineWarning, UsageError
from paceline.protocol.ledger import Span
from paceline.protocol.spec import DataSpec
from paceline.protocol.step import Assignment, BatchSample
from paceline.protocol.worker.protocol import WorkerProtocol
from paceline.step.failures import Failures, Turn
from paceline.step.gradient import AssignedBatch, BatchPart
from paceline.step.idleness import Idleness
from paceline.step.recognition import Recognition
from paceline.step.transaction import NO_FIXED_SLICES, Transaction
from paceline.tracing import phases
from paceline.worker.driver import run

_log = logging.getLogger("paceline")
_UNWATCHED = nullcontext()
_T = TypeVar("_T")
_Loop = Generator[Any, None, None]
_Batches = Generator[Any, None, AssignedBatch]
_UPDATE_LEFT_OUT = (
    'A batch came again for its remaining updates, and the script made none after the first returned "stale". So '
    "that batch lacks them. Call every update on each turn of the loop, whether or not the one before was applied."
)


@dataclass(frozen=True)
class Position:
    """How far a `batches` call has come: `done` of an epoch's `length` examples, ready batches or files."""

    epoch: int
    done: int
    length: int | None


class Loader:
    """`between_steps` runs after each batch. `in_script` goes around the script's own code that reads data.

    `on_slice` sees each slice before the script does, and whether it is from a file of Shards.
    """

    def __init__(
        self, protocol: WorkerProtocol, transaction: Transaction, seed: int, to_device: Callable[[Any], Any],
        between_steps: Callable[[], None], in_script: Callable[[], AbstractContextManager[None]],
        on_slice: Callable[[Any, bool], None] | None,
    ) -> None:  # fmt: skip
        self._on_slice = on_slice
        self._protocol = protocol
        self._loops = protocol.loops
        self._transaction = transaction
        self.recognition = Recognition(protocol, seed, in_script)
        self._to_device = to_device
        self._between_steps = between_steps
        self._in_script = in_script
        self.ends_together = False
        """As in DataSpec."""
        self._span: Span | None = None
        self._source: Source | None = None
        self._batch: AssignedBatch | None = None
        self._skipped: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._has_skipped = False
        self._has_skipped_update = False
        """The latest batch came back between two of its updates."""
        self._slices = 0
        """Of the latest assignment."""
        self._cutter = Cutter("each slice comes whole, in spite of `accumulate`, and needs more memory")
        cluster = transaction.executor.backend.context.cluster
        self._idleness = Idleness(protocol, cluster, transaction.exchange.warn_once)
        self._has_peers = cluster.coordinator is not None
        plan = transaction.executor.backend.context.plan
        mixes_slices = plan is not None and plan.layout.grid.stages * plan.layout.grid.parts > 1
        self.failures = Failures(protocol, mixes_slices)
        self._turn: Turn | None = None
        """Of the slice that the script has."""

    @property
    def position(self) -> Position | None:
        """None outside a loop, and before its first batch."""
        span, source = self._span, self._source
        if span is None or source is None:
            return None
        length = source.length_of(span.epoch)
        return Position(span.epoch, min(span.stop, length or span.stop), length)

    def examples(self, whole: bool = False) -> Examples | None:
        """As `AssignedBatch.examples`, for the batch in progress. None outside a loop, and before its first batch."""
        return self._batch.examples(whole) if self._batch else None

    def batches(self, source: Source, epochs: int | None, resume: bool, version: str | None) -> _Loop:
        """This worker's part of each batch. It ends an earlier loop that is still open."""
        self.leave()
        if self._loops.was_cut or self._loops.was_overruled:
            source.close()
            return
        self._transaction.flush()
        self._between_steps()
        self.failures.begin_call()
        try:
            source = self.recognition.settled(source, resume)
            known = self._loading(None, self.recognition.recognize, source, resume, version)
            self.recognition.announce(known)
        except BaseException:
            source.close()
            raise
        by_files = isinstance(source, FileSource)
        last_call = self._protocol.membership.point.call
        self._loops.enter_batches(known.calls_before)
        self._source = source
        self._transaction.joining.begin_call()
        if self._protocol.view.slices and (by_files or not self._protocol.mode.slices_batches):
            self._transaction.exchange.warn_once(NO_FIXED_SLICES.format("Shards" if by_files else "this strategy"))
        try:
            self._idleness.begin_call(source, epochs)
            fingerprint = self._loading(None, source.fingerprint, 0) if self._has_peers else ""
            data = DataSpec(
                known.signature, fingerprint, source.length, source.batch_size, epochs, source.lookahead, by_files,
                known.marks, None if known.calls_before == last_call else last_call, self.ends_together, source.advice,
            )  # fmt: skip
            is_empty = True
            report: dict[str, Any] = {}
            while assignment := run(self._loops.next_batch(data, **report)):
                is_empty = False
                report = yield from self._assigned(source, assignment)
                if self._source is not source:
                    raise UsageError(
                        "This `batches` loop was ended by a later one, or by closing the Session. Read one at a "
                        "time: pair the data in one Dataset, and use `evaluate` for validation."
                    )
                self._between_steps()
            self._end_call()
            self._transaction.send_leftovers()
            self._idleness.end_call()
            if is_empty and not self.ends_together:  # A framework's adapter says so in its own terms.
                self.recognition.explain_nothing(known)
        finally:
            if self._source is source:
                self.leave()
            source.close()

    def leave(self, by_error: bool = False) -> None:
        """Ends the open call, which the script has broken out of. It may run as a generator's finalizer."""
        if self._source is not None:
            # After its update, a framework that holds the loop may be doing anything, such as validation.
            if by_error and self._turn and self._batch and not self._batch.updates:
                self.failures.on_unfinished(self._turn, has_left=False)
            self._transaction.drop_batch()
            self._source.close()
            self._loops.break_out(self._transaction.has_unsent_steps)
            self._end_call()

    def refuse_skipped(self, inputs: Any, targets: Any) -> None:
        """Raises if the script steps on a batch that the loop has left behind."""
        if self._has_skipped and any(id(tensor) in self._skipped for tensor in batch.tensors((inputs, targets))):
            raise UsageError(
                "This batch counts as skipped, since the next was asked for before a step was taken on it. "
                "Do not read ahead of `batches`, or collect it in a list: it prefetches by itself."
            )

    def _end_call(self) -> None:
        self._source = self._span = self._batch = self._turn = None
        self._transaction.seeding.between_calls(self._protocol.membership.point.call)

    def _assigned(self, source: Source, assignment: Assignment) -> Any:
        """Yields this worker's slices of each batch of the assignment. Gives what the coordinator must hear."""
        self._announce(assignment)
        self.failures.begin_assignment(assignment)
        read = self._from_file if isinstance(source, FileSource) else self._from_spans
        used: int | None = 0
        if assignment.bookmark:
            with self._in_script():
                source.take_bookmark(assignment.span, assignment.bookmark)
        try:
            for number in count(1):
                self._transaction.begin_batch(assignment)
                assigned = yield from read(source, assignment, number, used or 0)  # type: ignore[arg-type]
                if self._source is not source:
                    return {}
                self.failures.end_batch()
                used = assigned.used_after
                if assigned.is_last:
                    break
                self._between_steps()
                if self._protocol.view.stop:
                    break
        except Exhausted as end:
            self._transaction.end_assignment(used)
            return {"exhausted": ([assignment.span, *assignment.more][used or 0].epoch, end.count)}
        if not self._transaction.end_assignment(used):
            if assignment.done and self._span == assignment.span and self._has_skipped_update:
                self._transaction.exchange.warn_once(_UPDATE_LEFT_OUT)
            return {"passed": assignment.number, "used": used}
        self._has_skipped_update = assigned.is_unfinished
        return {"unfinished": assignment.number} if assigned.is_unfinished else {}

    def _from_spans(self, source: Source, assignment: Assignment, number: int, used: int) -> _Batches:
        """The `number`-th batch, slice by slice. If it turns out that they must be joined, they come again as one."""
        transaction, joining = self._transaction, self._transaction.joining
        spans = [assignment.span, *assignment.more]
        span, is_last = spans[used], number == len(spans)
        upcoming = assignment.upcoming or spans[number : number + source.lookahead]
        numbers, has_work = self._own_slices(source, assignment), False
        while True:
            is_joined = len(numbers) > 1 and (joining.is_required or assignment.done > 0)
            if is_joined:
                joining.announce(len(numbers))
            turns = numbers[:1] if is_joined else numbers
            carried = Carried(numbers, is_joined, assignment.portion, self._protocol.view.torch_seed)
            naming = partial(_examples_of_slices, source, span, turns, assignment.parts, carried)
            assigned = self._batch = AssignedBatch(
                assignment, span, is_last, used, None if is_last else number, naming,
                self._protocol.mode.slices_batches, len(turns), is_joined,
            )  # fmt: skip
            for part in turns:
                transaction.begin_slice(assignment.parts, span.epoch, span.start, part)
                phases.enter("data")
                turn = self._turn_of(source, span, part, assignment.parts, carried)
                with self._in_script():  # The script's own generator may call the session.
                    loaded = self._loading(turn, source.load, span, part, assignment.parts, upcoming, carried)
                if loaded:
                    has_work = True
                    self._report_reading(source, assigned)
                    yield from self._parts(source, assigned, loaded, turn, is_last=part == turns[-1])
                if assigned.returned or self._source is not source:
                    break
            comes_again = assigned.is_redone or (assigned.returned and len(turns) > 1 and not assigned.updates)
            if not comes_again or self._source is not source:
                if assignment.carries:
                    self._idleness.note_batch(has_work, is_first=span.start == 0)
                return assigned

    def _own_slices(self, source: Source, assignment: Assignment) -> range:
        span, parts = assignment.span, assignment.parts
        if not assignment.in_turns:
            return range(assignment.part, assignment.part + assignment.carries)
        with self._in_script():
            filled = self._loading(self._turn_of(source, span, 0, 1, None), source.filled_parts, span, parts)
        return carried_numbers(assignment.part, assignment.carries, parts, filled)

    def _from_file(self, source: FileSource, assignment: Assignment, number: int, used: int) -> _Batches:
        """The `number`-th batch, after `used` examples."""
        span, steps = assignment.span, self._protocol.mode.period or 1
        self._transaction.begin_slice(1, span.epoch, span.start, assignment.offset + used)
        phases.enter("data")
        offset = assignment.offset + used
        turn = Turn(span, offset, self._protocol.membership.step, lambda _: source.records(span, None))
        with self._in_script():
            loaded, ended = self._loading(turn, source.read, span, offset, assignment.size)
        size, among = (loaded.size, loaded.among) if loaded else (0, None)
        after = None if ended else used + size
        naming = turn.examples = partial(_records_of_file, source, span, offset, size, among)
        assigned = self._batch = AssignedBatch(assignment, span, ended or number == steps, used, after, naming)
        self._idleness.note_batch(has_work=True, is_first=False)
        if loaded:
            self._report_reading(source, assigned)
            yield from self._parts(source, assigned, loaded, turn, is_last=True)
        comes_again = assigned.is_redone and self._source is source
        return (yield from self._from_file(source, assignment, number, used)) if comes_again else assigned

    def _turn_of(self, source: Source, span: Span, part: int, parts: int, carried: Carried | None) -> Turn:
        naming = partial(_examples_of_slices, source, span, (part,), parts, carried)
        return Turn(span, 0, self._protocol.membership.step, naming)

    def _loading(self, turn: Turn | None, load: Callable[..., _T], *arguments: Any) -> _T:
        try:
            return load(*arguments)
        except Exhausted:
            raise
        except Exception as error:
            self.failures.on_loading_error(error, turn)
            raise

    def _report_reading(self, source: Source, assigned: AssignedBatch) -> None:
        """With the next gradient goes what the workers must agree on, and from one of them the bookmark."""
        samples = source.samples(with_skipped=not assigned.is_shared) if self._has_peers else []
        if assigned.assignment.part == 0 and (bookmark := source.bookmark()):
            samples.append(BatchSample(assigned.span.epoch, assigned.span.start, 0, bookmark))
        self._transaction.exchange.samples = tuple(samples)

    def _parts(
        self, source: Source, assigned: AssignedBatch, loaded: Slice, turn: Turn, is_last: bool
    ) -> Iterator[Any]:
        """A slice: whole, or in parts if gradients accumulate. After the worker's last, the update is made."""
        transaction = self._transaction
        self._span = assigned.span
        assigned.is_random |= loaded.is_random
        if self._on_slice:
            self._on_slice(loaded.batch, isinstance(source, FileSource))
        whole = self._to_device(loaded.batch)
        parts = filled_parts(loaded.size, transaction.accumulate)
        if parts > 1 and not self._cutter.may_cut(whole, loaded.size):
            parts = 1
        time_axis = transaction.executor.time_axis
        phases.enter("compute")
        for number in range(parts):
            start, stop = (0, loaded.size) if parts == 1 else bounds(loaded.size, number, parts)
            some = whole if parts == 1 else self._cutter.cut(whole, start, stop, loaded.size)
            part = BatchPart(assigned, stop - start, number, parts, is_last and number == parts - 1)
            transaction.set_part(part)
            if self._has_skipped:  # Ready batches that are kept in a list come again.
                for tensor in batch.tensors(some):
                    self._skipped.pop(id(tensor), None)
            transaction.executor.replica.expect(some)
            self._turn = turn
            try:
                with time_axis.after_cutting(some) if time_axis.is_due and (loaded.is_cut or parts > 1) else _UNWATCHED:
                    yield some
            except GeneratorExit:
                if self._turn is turn:
                    self.failures.on_unfinished(turn, has_left=True)
                raise
            if self._source is not source:
                return
            self._turn = None
            if not (part.calls or assigned.returned):
                self._note_skipped(some)
            if assigned.returned:
                transaction.abort()  # `gather` or `reduce` may have come after a pass.
                break
        transaction.end_batch() if is_last else transaction.end_slice()
        transaction.set_part(None)

    def _announce(self, assignment: Assignment) -> None:
        """Tells the user where the slices are not what they may expect."""
        view, slices, self._slices = self._protocol.view, self._slices, assignment.parts
        if slices and assignment.parts > slices and view.leader and not view.slices:
            _log.info("More workers have joined, so a batch is now cut into %d slices, not %d.", self._slices, slices)
        if not assignment.carries:
            self._transaction.exchange.warn_once(
                f"A batch has {assignment.parts} slices, and the job has more workers, so this one only follows the "
                "others, which slows them. Raise `slices`, or use fewer workers."
            )

    def _note_skipped(self, skipped: Any) -> None:
        self._skipped.update({id(tensor): tensor for tensor in batch.tensors(skipped)})
        if not self._has_skipped:
            self._has_skipped = True
            warnings.warn(
                "The next batch was asked for without a step on this one, so it counts as skipped: the examples of "
                "this slice reach no update. If that was not meant, do not read ahead of `batches`.",
                PacelineWarning,
                stacklevel=7,
            )


def _examples_of_slices(
    source: Source, span: Span, turns: Sequence[int], parts: int, carried: Carried | None, whole: bool
) -> Examples:
    return source.examples(span, [0], 1) if whole else source.examples(span, turns, parts, carried)


def _records_of_file(source: FileSource, file: Span, start: int, size: int, among: range | None, _: bool) -> Examples:
    """A batch from a file is whole on one worker."""
    rows = among or range(start, start + size)
    return source.records(file, rows, size if len(rows) > size else None)
