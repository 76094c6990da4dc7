"""Makes a prediction's pieces, and carries them to the worker that receives them."""

import math
import warnings
from collections.abc import Callable, Sequence

from paceline.data.sources import Exhausted
from paceline.errors import PacelineWarning
from paceline.inference import outputs
from paceline.inference.passes import Passes
from paceline.protocol.exceptions import Unavailable
from paceline.tensors import tree

_MOST_BATCHES_IN_A_PIECE = 8


class Predictor:
    """The worker protocol calls this. `start` is given the weights' version, and says which piece comes first."""

    def __init__(self, passes: Passes, keys: Sequence[str] | None, start: Callable[[str], int]) -> None:
        self._passes = passes
        self._job = passes.state.context.job
        self._keys = keys
        self._start = start
        batches = passes.batches
        self._size = (
            1 if batches is None or passes.examples is None else min(max(batches // 16, 1), _MOST_BATCHES_IN_A_PIECE)
        )
        self.pieces = None if batches is None else math.ceil(batches / self._size)
        self._own: dict[int, outputs.Batches] = {}

    def rows_in(self, pieces: int) -> int | None:
        """In the first so many pieces; None if only reading tells."""
        total = self._passes.examples
        return None if total is None else min(pieces * self._size * self._passes.source.batch_size, total)

    def prepare(self) -> str:
        """Gets the weights, and says which they are."""
        return self._passes.prepare()

    def start_receiving(self, version: str, cursor: int | None, is_chief: bool) -> int:
        """Gives the first piece that this worker needs. It has a `cursor` if it was the receiver before."""
        if not is_chief:
            warnings.warn(
                "The chief is not in this predict, so another worker gets its rows. Call it on the chief too, "
                "with the same data and arguments.",
                PacelineWarning,
                stacklevel=2,
            )
        self._own = {}
        return self._start(version) if cursor is None else cursor

    def make(self, piece: int, slot: int, keep: bool) -> bool:
        """Leaves the outputs in `slot`: here if `keep`, else in the blob store. False if it is beyond the data."""
        try:
            with self._passes.seeded(piece):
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
            self._job.put("output", f"{self._job.name}/{slot}", tree.dumps(batches))
        return True

    def take(self, maker: str, slot: int) -> outputs.Batches:
        """What that worker has left in that slot."""
        if maker == self._job.name:
            return self._own.pop(slot)
        if (data := self._job.get("output", f"{maker}/{slot}")) is None:
            raise Unavailable  # The coordinator has lost its folder, and will say that it does not know us.
        batches: outputs.Batches = tree.loads(data)
        return batches
