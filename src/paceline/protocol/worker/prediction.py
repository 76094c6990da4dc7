"""A worker's part in a prediction: it makes pieces, and if it is the receiver it takes them all in order."""

from typing import Any, Protocol

from paceline.protocol import messages as m
from paceline.protocol.exceptions import EvictedError, Terminating, Unavailable
from paceline.protocol.worker.membership import Membership
from paceline.protocol.worker.ports import Operation, do
from paceline.protocol.worker.work import SharedWork, WorkKey


class PredictorPort(Protocol):
    """Runs the model. `paceline.inference.prediction.Predictor` says what each call does."""

    pieces: int | None

    def prepare(self) -> str: ...
    def start_receiving(self, version: str, cursor: int | None, is_chief: bool) -> int: ...
    def make(self, piece: int, slot: int, keep: bool) -> bool: ...
    def take(self, maker: str, slot: int) -> Any: ...


class PredictionShare:
    """One call of `predict` on one worker."""

    def __init__(self, membership: Membership, work: SharedWork, name: WorkKey, predictor: PredictorPort) -> None:
        self._membership = membership
        self._work = work
        self._name = name
        self._predictor = predictor
        self.cursor: int | None = None
        """The next piece to hand on; None unless this worker is the receiver."""
        self._version: str | None = None
        self._is_receiving = False

    def next_output(self) -> Operation[tuple[int, Any] | None]:
        """Works until the receiver has its next piece, and gives that with its number. None ends the prediction."""
        predictor, made = self._predictor, None
        while True:
            request = self._request()
            request.made, made = made, None
            request.cursor = self.cursor if self._is_receiving else None
            try:
                match (yield from self._membership.request(request, interruptible=True)):
                    case m.Result():
                        self.cursor = None
                        return None
                    case m.WorkItem(number=None):
                        self._is_receiving = False
                        self._version = yield from do(predictor.prepare)
                    case m.WorkItem(number=int(number), slot=slot):
                        made = slot if (yield from do(predictor.make, number, slot, self._is_receiving)) else None
                    case m.ReceiveOutputs():
                        version, is_chief = self._version or "", self._membership.view.chief
                        self.cursor = yield from do(predictor.start_receiving, version, self.cursor, is_chief)
                        self._is_receiving = True
                    case m.NextOutput(where=None):
                        return None
                    case m.NextOutput(where=(maker, slot)):
                        assert self.cursor is not None
                        outputs = yield from do(predictor.take, maker, slot)
                        self.cursor += 1
                        return self.cursor - 1, outputs
            except (EvictedError, Unavailable, Terminating) as interruption:
                yield from self._work.handle(interruption)
                self._is_receiving &= isinstance(interruption, Unavailable)
                self._version = self._version if self._is_receiving else None

    def finish(self) -> Operation[None]:
        """Lets the other workers go on, whether or not all pieces were taken."""
        if self.cursor is not None:
            self.cursor = None
            request = self._request()
            request.result = b""
            yield from self._membership.call(request)

    def _request(self) -> m.Predict:
        key, lasting = self._name
        return m.Predict(key, self._membership.step, lasting, self._version, self._predictor.pieces)
