"""The `batches` and `epochs` loops: they ask the coordinator what is next, and load it."""

import warnings
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from paceline.data import batch
from paceline.data.base import FileSource, Slice
from paceline.data.slicing import bounds, filled_parts
from paceline.data.sources import Exhausted, Source
from paceline.errors import PacelineWarning, UsageError
from paceline.protocol import messages as m
from paceline.protocol.journal import Loop
from paceline.session.gate import Gate
from paceline.session.script import Phase
from paceline.session.seat import Seat
from paceline.session.stepper import Held, Stepper, Turn
from paceline.tracing import phases

_NOTHING = Slice(None, 0, 0)


@dataclass(frozen=True)
class Position:
    epoch: int
    done: int
    length: int | None


class Feed:
    def __init__(self, seat: Seat, stepper: Stepper, between: Callable[[], None], seed: int, gate: Gate) -> None:
        self._gate = gate
        self._seat, self._stepper, self._between, self._seed = seat, stepper, between, seed
        self.position: Position | None = None
        self._source: Source | None = None
        self._skipped: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._warned = False
        self._was_cut = False
        """A stop has ended a call before its data."""
        self._loops = 0
        self._in_loop = False

    def batches(self, source: Source, epochs: int | None, resume: bool) -> Generator[Any, None, None]:
        self.leave()
        if self._was_cut:  # A later call in the journal would mark the one that was cut short as done.
            source.close()
            return
        self._stepper.flush()
        self._between()
        seat, alone = self._seat, self._seat.engine.context.cluster.coordinator is None
        by_files = isinstance(source, FileSource)
        size = "ready batches" if source.length is None else f"{source.length} {'files' if by_files else 'examples'}"
        signature, before = f"{size} with seed {self._seed}", seat.place.call
        if resume and source.length is not None:  # Other data of the same length is not what was begun.
            signature += f" ({source.fingerprint(0)})"
        if resume and isinstance(resumed := seat.call(m.Resume(signature)), m.Resumed):
            before = max(before, resumed.calls)
        self._source, seat.place = source, m.Place(before + 1, False)
        self._stepper.enter_call()
        try:
            fingerprint = "" if alone else source.fingerprint(0)
            reading = m.Reading(
                signature, fingerprint, source.length, source.batch_size, epochs, source.lookahead, by_files
            )
            details: dict[str, Any] = {}
            while isinstance(
                answer := self._stepper.next_deal() or seat.wait("batch", reading=reading, **details), m.Deal
            ):
                details = yield from self._deal(source, answer)
                if self._source is not source:
                    raise UsageError(
                        "This `batches` loop was ended by a later one, or by closing the Session. Read one at a "
                        "time: pair the data in one Dataset, and use `evaluate` for validation."
                    )
                self._between()
            assert isinstance(answer, m.End)
            self._was_cut |= answer.cut
            seat.step = answer.step
            self._end(Phase.INSIDE if answer.cut else Phase.ENDED, answer.live)
        finally:
            if self._source is source:
                self.leave()
            source.close()

    def leave(self) -> None:
        """Ends the open call, which the script has broken out of. It may run as a generator's finalizer."""
        if self._source is not None:
            self._stepper.drop_batch()
            place = self._seat.place
            self._source.close()
            self._was_cut |= self._seat.link.view.stop
            self._end(Phase.INSIDE, live=self._seat.link.view.current)
            if not self._stepper.has_unsent_steps:  # Their lease has to stand until they are sent.
                self._seat.link.tell(m.Left(self._seat.link.name, place))

    def refuse_skipped(self, inputs: Any, targets: Any) -> None:
        if self._skipped and any(id(tensor) in self._skipped for tensor in batch.tensors((inputs, targets))):
            raise UsageError(
                "This batch counts as skipped, since the next was asked for before a step was taken on it. "
                "Do not read ahead of `batches`, or collect it in a list: it prefetches by itself."
            )

    def epochs(self, count: int) -> Generator[int, None, None]:
        if self._in_loop:
            raise UsageError("`epochs` loops cannot be nested. Use `range` for the outer one.")
        seat, number, self._loops = self._seat, self._loops, self._loops + 1
        looped = seat.call(m.Epochs(number, Loop()))
        assert isinstance(looped, m.Looped)
        # A member goes by its own record: a faster worker may have finished an epoch that it has yet to begin.
        loop = seat.script.loops.get(number, Loop()) if seat.link.view.current else looped.loop
        if loop.finished:
            self.leave()
            seat.place, seat.script.loops[number] = m.Place(loop.calls, True), loop
            seat.script.reach(loop.calls, Phase.EPOCH_ENDED)
        self._in_loop = True
        try:
            for epoch in range(loop.finished, count):
                if seat.link.view.stop:
                    return
                yield epoch
                self.leave()
                self._stepper.settle()
                if self._was_cut:
                    return
                seat.script.loops[number] = Loop(epoch + 1, seat.place.call)
                seat.call(m.Epochs(number, seat.script.loops[number]))
                if seat.writer:
                    seat.script.settle(seat.place.call, Phase.EPOCH_ENDED)
        finally:
            self._in_loop = False

    def _end(self, phase: Phase, live: bool) -> None:
        seat = self._seat
        seat.script.reach(seat.place.call, phase)
        if live and seat.writer:
            seat.script.settle(seat.place.call, phase)
        self._source, self.position, seat.place = None, None, m.Place(seat.place.call, True)

    def _deal(self, source: Source, deal: m.Deal) -> Any:
        """Yields this worker's slice of each batch that it was dealt. Gives what the coordinator must hear."""
        stepper = self._stepper
        turns = self._in_file(source, deal) if isinstance(source, FileSource) else self._in_spans(source, deal)
        used: int | None = 0
        try:
            for span, turn in turns:
                if turn.loaded.size:
                    yield from self._slice(source, deal, span, turn)
                    if self._source is not source:
                        return {}
                used = turn.used_after
                if turn.is_last:
                    break
                self._between()
                if self._seat.link.view.stop:
                    break
        except Exhausted as end:
            stepper.end_deal(used)
            return {"exhausted": ([deal.span, *deal.more][used or 0].epoch, end.count)}
        return {} if stepper.end_deal(used) else {"passed": deal.number, "used": used}

    def _in_spans(self, source: Source, deal: m.Deal) -> Iterator[tuple[m.Span, Turn]]:
        spans = [deal.span, *deal.more]
        for number, span in enumerate(spans, 1):
            self._stepper.begin_batch(deal, (span.epoch, span.start, deal.part))
            phases.enter("data")
            upcoming = deal.upcoming or spans[number : number + source.lookahead]
            with self._gate.lent():  # The script's own generator may call the session.
                loaded = source.load(span, deal.part, deal.parts, upcoming, deal.portion)
            is_last = number == len(spans)
            yield span, Turn(loaded or _NOTHING, is_last, number - 1, None if is_last else number)

    def _in_file(self, source: FileSource, deal: m.Deal) -> Iterator[tuple[m.Span, Turn]]:
        steps, used = self._seat.terms.mode.period or 1, 0
        for number in range(1, steps + 1):
            self._stepper.begin_batch(deal, (deal.span.epoch, deal.span.start, deal.offset + used))
            phases.enter("data")
            with self._gate.lent():
                loaded, ended = source.read(deal.span, deal.offset + used, deal.size)
            before, used = used, used + (loaded.size if loaded else 0)
            yield deal.span, Turn(loaded or _NOTHING, ended or number == steps, before, None if ended else used)

    def _slice(self, source: Source, deal: m.Deal, span: m.Span, turn: Turn) -> Iterator[Any]:
        """In parts, if gradients accumulate."""
        stepper, loaded = self._stepper, turn.loaded
        self.position = Position(span.epoch, span.stop, source.length)
        whole, parts = stepper.to_device(loaded.batch), filled_parts(loaded.size, stepper.accumulate)
        phases.enter("compute")
        for part in range(parts):
            start, stop = bounds(loaded.size, part, parts)
            some = whole if parts == 1 else batch.cut(whole, start, stop, loaded.size)
            held = stepper.held = Held(deal.number, stop - start, parts, part == parts - 1, turn)
            if self._skipped:  # Ready batches that are kept in a list come again.
                for tensor in batch.tensors(some):
                    self._skipped.pop(id(tensor), None)
            self._seat.replica.expect(some)
            yield some
            if self._source is not source:
                return
            if not held.stepped:
                self._note_skipped(some)
        stepper.end_batch()
        stepper.held = None

    def _note_skipped(self, skipped: Any) -> None:
        self._skipped.update({id(tensor): tensor for tensor in batch.tensors(skipped)})
        if not self._warned:
            self._warned = True
            warnings.warn(
                "The next batch was asked for without a step on this one, so it counts as skipped: its examples are "
                "used up without an update. If that was not meant, do not read ahead of `batches`.",
                PacelineWarning,
                stacklevel=6,
            )
