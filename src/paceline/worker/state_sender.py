"""Serves a worker's live tensors to its peers, in bounded pieces, while the worker waits for the coordinator."""

import threading
from collections.abc import Sequence

import msgspec
import zmq
from msgspec import Struct
from torch import Tensor

from paceline import addresses, fault_points
from paceline.tensors import codec, pieces
from paceline.transport.listener import Listener
from paceline.transport.sockets import Buffer

MAX_BYTES = 4 << 20
MAX_SPANS = 1024
"""These two bound one answer."""

Span = tuple[int, int, int]
"""A tensor's number, and the start and the end of some of its bytes."""


class ReadState(Struct, array_like=True):
    """Asks a sender for some bytes, or with no `spans` for its header."""

    transfer: str
    number: int
    spans: list[Span]


class StateBytes(Struct, array_like=True):
    """The answer to the ReadState of that number. A frame follows for each span, unless there is an `error`."""

    number: int
    error: str = ""


class StateSender:
    """Listens from its creation until `close`. The tensors must not change in between.

    Its thread alone uses the listener, and shares nothing else that changes.
    """

    def __init__(self, host: str, lease: float, transfer: str, header: bytes, tensors: Sequence[Tensor]) -> None:
        self._transfer = transfer
        self._header = header
        self._tensors = tensors
        self._listener = Listener(addresses.join(host, "*"), lease)
        self.address = self._listener.address
        context = self._listener.socket.context
        self._stop, self._stopped = context.socket(zmq.PAIR), context.socket(zmq.PAIR)
        self._stopped.bind("inproc://stop")
        self._stop.connect("inproc://stop")
        self._thread = threading.Thread(target=self._serve, name="paceline-state", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Drops what has not left yet, so no byte of the tensors is read after this."""
        self._stop.send(b"")
        self._thread.join()
        self._stop.close(0)
        self._stopped.close(0)
        self._listener.close()

    def _serve(self) -> None:
        poller = zmq.Poller()
        for socket in (self._listener.socket, self._stopped):
            poller.register(socket, zmq.POLLIN)
        while self._stopped not in dict(poller.poll()):
            peer, message, _ = self._listener.receive()
            number = 0
            try:
                request = msgspec.msgpack.decode(message, type=ReadState)
                number = request.number
                answer, frames = StateBytes(number), self._frames(request)
            except Exception as error:  # Whatever it is, the receiver must hear of it and not wait.
                answer, frames = StateBytes(number, f"{type(error).__name__}: {str(error)[:200]}"), []
            self._listener.send(peer, msgspec.msgpack.encode(answer), frames)

    def _frames(self, request: ReadState) -> Sequence[Buffer]:
        if request.transfer != self._transfer:
            raise ValueError("this worker sends another state")
        if not request.spans:
            return codec.byte_chunks(self._header)
        if len(request.spans) > MAX_SPANS or sum(end - start for _, start, end in request.spans) > MAX_BYTES:
            raise ValueError("too much was asked for at once")
        if not all(0 <= start < end <= self._tensors[index].nbytes for index, start, end in request.spans):
            raise ValueError("a piece lies outside its tensor")
        fault_points.reach("send piece")
        return [pieces.read(self._tensors[index], start, end) for index, start, end in request.spans]
