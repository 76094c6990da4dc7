"""Shares a prediction among the workers that ask for it, and hands its pieces to one of them in order."""

from itertools import count

from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.state import SharedPrediction
from paceline.protocol.messages import Answer, NextOutput, Predict, ReceiveOutputs, WorkItem

_OUTSTANDING = 3
"""How many pieces a worker may have made that the receiver has not taken."""


def on_stream(run: Run, worker: str, stream: Predict) -> None:
    if prediction := run.work.predictions.get(stream.key):
        _take_note(run, prediction, worker, stream)
    _enqueue(run, worker, stream)


def _take_note(run: Run, prediction: SharedPrediction, worker: str, stream: Predict) -> None:
    if (piece := prediction.taken.pop(worker, None)) is not None and stream.made is not None:
        prediction.made[piece] = (worker, stream.made)
    if stream.pieces is not None and stream.version == prediction.version:
        prediction.pieces = stream.pieces if prediction.pieces is None else min(prediction.pieces, stream.pieces)
    if worker == prediction.receiver and stream.cursor is not None:
        prediction.cursor = stream.cursor
        for maker, _ in [prediction.made.pop(piece) for piece in list(prediction.made) if piece < stream.cursor]:
            if isinstance(waiting := run.work.working.get(maker), Predict):
                _enqueue(run, maker, waiting)


def _enqueue(run: Run, worker: str, stream: Predict) -> None:
    prediction = run.work.predictions.get(stream.key)
    role = prediction and (worker == prediction.receiver, len(_full_slots(prediction, worker)) < _OUTSTANDING)
    run.work.queues.put(worker, stream.key, stream.version, stream.step, worker in run.workers.admitted, role)


def _full_slots(prediction: SharedPrediction, worker: str) -> set[int]:
    return {slot for maker, slot in prediction.made.values() if maker == worker}


def release(run: Run, worker: str) -> None:
    """A flow ends with its receiver. Those who wait then begin another."""
    run.work.predictions = {
        key: prediction for key, prediction in run.work.predictions.items() if prediction.receiver != worker
    }
    for prediction in run.work.predictions.values():
        prediction.taken.pop(worker, None)


def begin(run: Run, worker: str, stream: Predict) -> Answer:
    assert stream.version is not None
    run.work.predictions[stream.key] = SharedPrediction(worker, stream.version, stream.pieces)
    return ReceiveOutputs()


def answer(prediction: SharedPrediction, worker: str, stream: Predict) -> Answer | None:
    """No worker gets far ahead of the receiver, which bounds the memory that outputs take."""
    if prediction.cursor is None or prediction.version != stream.version:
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
