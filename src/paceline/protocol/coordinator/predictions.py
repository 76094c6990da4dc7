"""Shares a prediction among the workers that ask for it, and hands its pieces to one of them in order."""

from itertools import count

from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.state import SharedPrediction
from paceline.protocol.messages import Answer, NextOutput, Predict, ReceiveOutputs, WorkItem

_OUTSTANDING = 3
"""How many pieces a worker may have made that the receiver has not taken."""


def on_predict(run: Run, worker: str, request: Predict) -> None:
    """Records what `worker` has made or taken, and queues it for its next answer."""
    if prediction := run.work.predictions.get(request.key):
        _record_progress(run, prediction, worker, request)
    _enqueue(run, worker, request)


def _record_progress(run: Run, prediction: SharedPrediction, worker: str, request: Predict) -> None:
    if (piece := prediction.taken.pop(worker, None)) is not None and request.made is not None:
        prediction.made[piece] = (worker, request.made)
    if request.pieces is not None and request.version == prediction.version:
        prediction.pieces = request.pieces if prediction.pieces is None else min(prediction.pieces, request.pieces)
    if worker == prediction.receiver and request.cursor is not None:
        prediction.cursor = request.cursor
        for maker, _ in [prediction.made.pop(piece) for piece in list(prediction.made) if piece < request.cursor]:
            if isinstance(waiting := run.work.working.get(maker), Predict):
                _enqueue(run, maker, waiting)


def _enqueue(run: Run, worker: str, request: Predict) -> None:
    prediction = run.work.predictions.get(request.key)
    role = prediction and (worker == prediction.receiver, len(_full_slots(prediction, worker)) < _OUTSTANDING)
    run.work.queues.put(worker, request.key, request.version, request.step, worker in run.workers.admitted, role)


def _full_slots(prediction: SharedPrediction, worker: str) -> set[int]:
    return {slot for maker, slot in prediction.made.values() if maker == worker}


def release(run: Run, worker: str) -> None:
    """Forgets a worker's piece. A prediction ends with its receiver, and those who wait then begin another."""
    run.work.predictions = {
        key: prediction for key, prediction in run.work.predictions.items() if prediction.receiver != worker
    }
    for prediction in run.work.predictions.values():
        prediction.taken.pop(worker, None)


def begin(run: Run, worker: str, request: Predict) -> Answer:
    """Starts a prediction, with `worker` as its receiver."""
    assert request.version is not None
    run.work.predictions[request.key] = SharedPrediction(worker, request.version, request.pieces)
    return ReceiveOutputs()


def answer(prediction: SharedPrediction, worker: str, request: Predict) -> Answer | None:
    """A piece to make or to take, or None to wait. No worker gets far ahead of the receiver, which bounds memory."""
    if prediction.cursor is None or prediction.version != request.version:
        return None
    receives = worker == prediction.receiver
    if receives and prediction.pieces is not None and prediction.cursor >= prediction.pieces:
        return NextOutput(None)
    if receives and prediction.cursor in prediction.made:
        return NextOutput(prediction.made[prediction.cursor])
    busy = set(prediction.taken.values())
    piece = next(number for number in count(prediction.cursor) if number not in prediction.made and number not in busy)
    full = _full_slots(prediction, worker)
    has_room = len(full) < _OUTSTANDING
    if (prediction.pieces is None or piece < prediction.pieces) and (
        has_room or (receives and piece == prediction.cursor)
    ):
        prediction.taken[worker] = piece
        return WorkItem(piece, next(slot for slot in count() if slot not in full))
    return None
