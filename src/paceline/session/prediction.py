"""One worker's part in a prediction: it makes pieces, and if it is the receiver it takes them all in order."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence

from paceline.coordinator.link import RetiredError
from paceline.data.sources import Exhausted
from paceline.errors import PacelineWarning
from paceline.protocol import messages as m
from paceline.session import outputs
from paceline.session.passes import Passes
from paceline.session.seat import Seat
from paceline.strategies.base import Unavailable
from paceline.tensors import tree

_MOST_BATCHES_IN_A_PIECE = 8


class Prediction:
    def __init__(self, seat: Seat, passes: Passes, keys: Sequence[str] | None, key: str, lasting: bool) -> None:
        self._seat, self._passes, self._keys, self._key, self._lasting = seat, passes, keys, key, lasting
        batches = passes.batches
        self._size = (
            1 if batches is None or passes.examples is None else min(max(batches // 16, 1), _MOST_BATCHES_IN_A_PIECE)
        )
        self.pieces = None if batches is None else math.ceil(batches / self._size)
        self.cursor: int | None = None
        """The next piece to hand on; None unless this worker is the receiver."""
        self._own: dict[int, outputs.Batches] = {}
        self._version: str | None = None

    @property
    def rows_done(self) -> int | None:
        done, total = (self.cursor or 0) * self._size * self._passes.source.batch_size, self._passes.examples
        return None if total is None else min(done, total)

    def run(self, start: Callable[[str], int]) -> Iterator[tuple[int, outputs.Batches]]:
        """Yields to the receiver alone. `start` is given the weights' version, and says which piece comes first."""
        seat, made, receiving = self._seat, None, False
        while True:
            request = self._request()
            request.made, request.cursor, made = made, self.cursor if receiving else None, None
            try:
                match seat.link.call(request, seat.idle):
                    case m.Result():
                        self.cursor = None
                        return
                    case m.Piece(number=None):
                        self._version = self._passes.prepare()
                    case m.Piece(number=int(number), slot=slot):
                        made = slot if self._make(number, slot, keep=receiving) else None
                    case m.Receive():
                        if not seat.link.view.chief:
                            _warn_of_absent_chief()
                        self.cursor = start(self._version or "") if self.cursor is None else self.cursor
                        receiving, self._own = True, {}
                    case m.Due(where=None):
                        return
                    case m.Due(where=(maker, slot)):
                        assert self.cursor is not None
                        batches = self._take(maker, slot)
                        self.cursor += 1
                        yield self.cursor - 1, batches
            except (RetiredError, Unavailable) as error:
                if isinstance(error, RetiredError):
                    seat.rejoin()
                    receiving = False
                self._version = self._version if receiving else None

    def finish(self) -> None:
        """Lets the other workers go on, whether or not all pieces were taken."""
        if self.cursor is not None:
            request, self.cursor = self._request(), None
            request.result = b""
            self._seat.call(request)

    def _request(self) -> m.Stream:
        return m.Stream(self._key, self._seat.step, self._lasting, self._version, self.pieces)

    def _make(self, piece: int, slot: int, keep: bool) -> bool:
        """False if the piece lies beyond the data."""
        try:
            batches = [
                (outputs.plain(made, self._keys, size), size)
                for _, _, made, size in self._passes.run(piece * self._size, self._size)
            ]
        except Exhausted as end:
            self.pieces = end.count
            return False
        if keep:
            self._own[slot] = batches
        else:
            self._seat.link.put("output", f"{self._seat.link.name}/{slot}", tree.dumps(batches))
        return True

    def _take(self, maker: str, slot: int) -> outputs.Batches:
        if maker == self._seat.link.name:
            return self._own.pop(slot)
        if (data := self._seat.link.get("output", f"{maker}/{slot}")) is None:
            raise Unavailable  # The coordinator has lost its folder, and will say that it does not know us.
        batches: outputs.Batches = tree.loads(data)
        return batches


def _warn_of_absent_chief() -> None:
    warnings.warn(
        "The chief is not in this predict, so another worker gets its rows. Call it on the chief too, "
        "with the same data and arguments.",
        PacelineWarning,
        stacklevel=2,
    )
