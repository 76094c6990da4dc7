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
    _take_back(prediction, worker, request.made)
    if request.pieces is not None and request.version == prediction.version:
        prediction.pieces = request.pieces if prediction.pieces is None else min(prediction.pieces, request.pieces)
    if worker == prediction.receiver and request.cursor is not None:
        before, prediction.cursor = prediction.cursor or 0, request.cursor
        if request.cursor < before:
            prediction.first_free = 0
        passed = range(before, request.cursor) if request.cursor - before <= 1 else list(prediction.made)
        for maker, slot in [prediction.made.pop(at) for at in passed if at < request.cursor and at in prediction.made]:
            prediction.full_slots[maker].pop(slot, None)
            if isinstance(waiting := run.work.working.get(maker), Predict):
                _enqueue(run, maker, waiting)


def _take_back(prediction: SharedPrediction, worker: str, slot: int | None) -> None:
    """The worker's piece is made, or without a slot it is free again."""
    if (piece := prediction.taken.pop(worker, None)) is None:
        return
    del prediction.being_made[piece]
    if slot is None:
        prediction.first_free = min(prediction.first_free, piece)
    else:
        prediction.made[piece] = (worker, slot)
        prediction.full_slots.setdefault(worker, {})[slot] = None


def _enqueue(run: Run, worker: str, request: Predict) -> None:
    prediction = run.work.predictions.get(request.key)
    role = prediction and (worker == prediction.receiver, len(prediction.full_slots.get(worker, ())) < _OUTSTANDING)
    run.work.queues.put(worker, request.key, request.version, request.step, worker in run.workers.admitted, role)


def release(run: Run, worker: str) -> None:
    """Forgets a worker's piece. A prediction ends with its receiver, and those who wait then begin another."""
    run.work.predictions = {
        key: prediction for key, prediction in run.work.predictions.items() if prediction.receiver != worker
    }
    for prediction in run.work.predictions.values():
        _take_back(prediction, worker, None)


def begin(run: Run, worker: str, request: Predict) -> Answer:
    """Starts a prediction, with `worker` as its receiver."""
    assert request.version is not None
    run.work.predictions[request.key] = SharedPrediction(worker, request.version, request.pieces)
    run.work.outcomes += 1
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
    numbers = count(max(prediction.cursor, prediction.first_free))
    piece = prediction.first_free = next(
        n for n in numbers if n not in prediction.made and n not in prediction.being_made
    )
    full = prediction.full_slots.get(worker, ())
    has_room = len(full) < _OUTSTANDING
    if (prediction.pieces is None or piece < prediction.pieces) and (
        has_room or (receives and piece == prediction.cursor)
    ):
        prediction.taken[worker], prediction.being_made[piece] = piece, None
        return WorkItem(piece, next(slot for slot in count() if slot not in full))
    return None
