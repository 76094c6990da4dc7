"""Which positions of a `batches` call are still to be used."""

from bisect import insort

from msgspec import Struct, structs


class Span(Struct, frozen=True, order=True, array_like=True):
    """Positions `start` to `stop` of one epoch's order: examples, ready batches or files."""

    epoch: int
    start: int
    stop: int


class Ledger(Struct):
    """A cursor, and the spans before it that were assigned and came back.

    It counts positions and not steps, so that a resumed run may change its batch size.
    """

    epoch: int
    stop_epoch: int | None
    length: int | None
    """Positions in an epoch; None where that is learnt by reading to the end."""
    position: int = 0
    owed: list[Span] = []
    within: dict[int, int] = {}
    """Where positions are files: the examples used of each that is begun, by its `serial`."""
    unfinished: tuple[Span, int] | None = None
    """The latest batch that came back between two of its updates, and how many it has had."""
    bookmarks: dict[int, bytes] = {}
    """What a source needs to go on in a file that is begun, by its `serial`; or else in an epoch, by its number."""

    @property
    def empty(self) -> bool:
        """Nothing is left to take."""
        owes = bool(self.owed) and self._wanted(self.owed[0].epoch)
        return not owes and (self.length == 0 or not self._wanted(self.epoch))

    @property
    def next_epoch(self) -> int:
        """The first epoch that nothing has been taken from."""
        return self.epoch + (self.position > 0)

    def copy(self) -> "Ledger":
        """A ledger that can change without changing this one."""
        return structs.replace(self, owed=self.owed.copy(), within=self.within.copy(), bookmarks=self.bookmarks.copy())

    def serial(self, span: Span) -> int:
        """The position of a span's start, counted on across epochs."""
        return span.epoch * (self.length or 0) + span.start

    def take(self, size: int) -> Span | None:
        """The next span of at most `size` positions. It never crosses the end of an epoch."""
        if self.owed and self._wanted(self.owed[0].epoch):
            span = self.owed.pop(0)
            if span.stop - span.start > size:
                self.owed.insert(0, Span(span.epoch, span.start + size, span.stop))
            return Span(span.epoch, span.start, min(span.stop, span.start + size))
        if self.length == 0 or not self._wanted(self.epoch):
            return None
        stop = self.position + size if self.length is None else min(self.position + size, self.length)
        span = Span(self.epoch, self.position, stop)
        self.epoch, self.position = (self.epoch + 1, 0) if stop == self.length else (self.epoch, stop)
        return span

    def take_batch(self, size: int) -> tuple[Span, int] | None:
        """As `take`, with the updates that the span has had. An unfinished batch keeps its size."""
        if self.unfinished:
            span, done = self.unfinished
            if self.peek(span.stop - span.start, 1) == [span]:
                self.take(span.stop - span.start)
                return span, done
        return (taken, 0) if (taken := self.take(size)) else None

    def peek(self, size: int, count: int) -> list[Span]:
        """The spans that the next `count` calls of `take` would give."""
        if not count:
            return []
        copy = self.copy()
        return [span for _ in range(count) if (span := copy.take(size))]

    def give_back(self, span: Span) -> None:
        """Makes a span available again, before any new one."""
        insort(self.owed, span)
        while self.owed and self._touches_cursor(self.owed[-1]):
            last = self.owed.pop()
            self.epoch, self.position = last.epoch, last.start

    def give_back_unfinished(self, span: Span, done: int) -> None:
        """Makes a batch available again for the rest of its updates, of which `done` stand."""
        self.give_back(span)
        self.unfinished = (span, done)

    def end_epoch(self, epoch: int, length: int) -> None:
        """Learns that `epoch` has only `length` positions."""
        self.bookmarks.pop(epoch, None)
        self.owed = [span for span in self.owed if span.epoch != epoch or span.start < length]
        if self.epoch == epoch:
            # The cursor may have come back over spans that were returned.
            if self.position < length:
                insort(self.owed, Span(epoch, self.position, length))
            self.epoch, self.position = epoch + 1, 0

    def _wanted(self, epoch: int) -> bool:
        return self.stop_epoch is None or epoch < self.stop_epoch

    def _touches_cursor(self, span: Span) -> bool:
        end = (span.epoch + 1, 0) if span.stop == self.length else (span.epoch, span.stop)
        return end == (self.epoch, self.position)
