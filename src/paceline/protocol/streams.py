"""Shares a prediction among the workers that ask for it, and hands its pieces to one of them in order."""

from itertools import count

from paceline.protocol.messages import Answer, Due, Piece, Receive, Stream
from paceline.protocol.run import Flow, Run

_OUTSTANDING = 3
"""How many pieces a worker may have made that the receiver has not taken."""


def on_stream(run: Run, worker: str, stream: Stream) -> None:
    if flow := run.flows.get(stream.key):
        _take_note(run, flow, worker, stream)
    _enqueue(run, worker, stream)


def _take_note(run: Run, flow: Flow, worker: str, stream: Stream) -> None:
    if (piece := flow.taken.pop(worker, None)) is not None and stream.made is not None:
        flow.made[piece] = (worker, stream.made)
    if stream.pieces is not None and stream.version == flow.version:
        flow.pieces = stream.pieces if flow.pieces is None else min(flow.pieces, stream.pieces)
    if worker == flow.receiver and stream.cursor is not None:
        flow.cursor = stream.cursor
        for maker, _ in [flow.made.pop(piece) for piece in list(flow.made) if piece < stream.cursor]:
            if isinstance(waiting := run.working.get(maker), Stream):
                _enqueue(run, maker, waiting)


def _enqueue(run: Run, worker: str, stream: Stream) -> None:
    flow = run.flows.get(stream.key)
    role = flow and (worker == flow.receiver, len(_full_slots(flow, worker)) < _OUTSTANDING)
    run.work_queues.put(worker, stream.key, stream.version, stream.step, worker in run.members, role)


def _full_slots(flow: Flow, worker: str) -> set[int]:
    return {slot for maker, slot in flow.made.values() if maker == worker}


def release(run: Run, worker: str) -> None:
    """A flow ends with its receiver. Those who wait then begin another."""
    run.flows = {key: flow for key, flow in run.flows.items() if flow.receiver != worker}
    for flow in run.flows.values():
        flow.taken.pop(worker, None)


def begin(run: Run, worker: str, stream: Stream) -> Answer:
    assert stream.version is not None
    run.flows[stream.key] = Flow(worker, stream.version, stream.pieces)
    return Receive()


def answer(flow: Flow, worker: str, stream: Stream) -> Answer | None:
    """No worker gets far ahead of the receiver, which bounds the memory that outputs take."""
    if flow.cursor is None or flow.version != stream.version:
        return None
    receives = worker == flow.receiver
    if receives and flow.pieces is not None and flow.cursor >= flow.pieces:
        return Due(None)
    if receives and flow.cursor in flow.made:
        return Due(flow.made[flow.cursor])
    busy = set(flow.taken.values())
    piece = next(number for number in count(flow.cursor) if number not in flow.made and number not in busy)
    full = _full_slots(flow, worker)
    has_room = len(full) < _OUTSTANDING
    if (flow.pieces is None or piece < flow.pieces) and (has_room or (receives and piece == flow.cursor)):
        flow.taken[worker] = piece
        return Piece(piece, next(slot for slot in count() if slot not in full))
    return None
