"""Reads tensors from several senders at once, and goes on with the others when one is lost."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import msgspec
import zmq
from torch import Tensor

from paceline import fault_points
from paceline.errors import ClusterError
from paceline.protocol.view import WaitStatus
from paceline.tensors import pieces
from paceline.transport.channel import TICK, Channel
from paceline.worker.state_sender import MAX_BYTES, MAX_SPANS, ReadState, Span, StateBytes

_IN_FLIGHT = 3
"""Requests to one sender. Each has a connection of its own, which repeats it if it breaks."""
_ASK_SECONDS = 0.2
_LEAST_PATIENCE = 10.0

Holders = dict[str, int]
"""The addresses of the senders that have a tensor, each with the tensor's number there."""


@dataclass
class _OpenRead:
    """A ReadState that has not been answered. Its spans have the receiver's numbers."""

    number: int
    spans: list[Span]


class StateReceiver:
    """The connections of one transfer. The first of `sources` has all of the state, and the others may have some."""

    def __init__(self, transfer: str, sources: Sequence[str], lease: float, status: Callable[[], WaitStatus]) -> None:
        self._transfer = transfer
        self._main = sources[0]
        self._lease = lease
        self._status = status
        self._idle: dict[str, list[Channel]] = {address: [] for address in sources}
        """Has the senders that are not lost."""
        self._busy: dict[Channel, _OpenRead] = {}
        self._returned: list[Span] = []
        """What lost senders had been asked for."""
        self._numbers = count(1)
        self._ask_at = time.monotonic() + _ASK_SECONDS

    def headers(self) -> dict[str, bytes]:
        """By address, of the senders that are still there."""
        for address in self._idle:
            self._ask(address, [], [])
        headers = {}
        while self._busy:
            for address, _, frames in self._answers():
                headers[address] = b"".join(frame.buffer for frame in frames)
        return headers

    def fill(self, targets: Sequence[Tensor], holders: Sequence[Holders]) -> bool:
        """Writes each target's bytes. False if some are with lost senders only, and the targets are then incomplete."""
        queues: dict[tuple[str, ...], deque[Span]] = {}
        for index, target in enumerate(targets):
            queue = queues.setdefault(tuple(holders[index]), deque())
            queue.extend((index, start, end) for start, end in pieces.ranges(target.nbytes))
        queues = dict(sorted(queues.items(), key=lambda item: len(item[0])))  # First what few senders have.
        while True:
            while self._returned:
                span = self._returned.pop()
                queues[tuple(holders[span[0]])].append(span)
            if any(queue and self._idle.keys().isdisjoint(senders) for senders, queue in queues.items()):
                return False
            for address in [*self._idle] * _IN_FLIGHT:
                has_room = sum(channel.address == address for channel in self._busy) < _IN_FLIGHT
                if has_room and (spans := _take([queue for senders, queue in queues.items() if address in senders])):
                    self._ask(address, spans, [(holders[index][address], start, end) for index, start, end in spans])
            if not self._busy:
                return True
            for address, spans, frames in self._answers():
                if [len(frame) for frame in frames] != [end - start for _, start, end in spans]:
                    raise ClusterError(_cannot_get(address, "It sent pieces of other sizes than were asked for."))
                for (index, start, _), frame in zip(spans, frames, strict=True):
                    pieces.write(targets[index], start, frame.buffer)
                fault_points.reach("load piece")

    def close(self) -> None:
        """Ends all connections."""
        for address in list(self._idle):
            self._drop(address)

    def _ask(self, address: str, ours: list[Span], theirs: list[Span]) -> None:
        channel = self._idle[address].pop() if self._idle[address] else Channel(address, self._lease)
        request = self._busy[channel] = _OpenRead(next(self._numbers), ours)
        channel.send(msgspec.msgpack.encode(ReadState(self._transfer, request.number, theirs)))

    def _answers(self) -> list[tuple[str, list[Span], list[zmq.Frame]]]:
        """Those that come within a tick."""
        poller, answers = zmq.Poller(), []
        for channel in self._busy:
            poller.register(channel.socket, zmq.POLLIN)
        ready = dict(poller.poll(int(TICK * 1000)))
        for channel, request in list(self._busy.items()):
            if channel not in self._busy or channel.socket not in ready:
                continue
            message, frames = channel.receive() or b"", channel.receive_rest()
            try:
                sent = msgspec.msgpack.decode(message, type=StateBytes)
            except msgspec.DecodeError:
                sent = StateBytes(0, "Its answer cannot be read")
            if sent.error:
                self._give_up(channel.address, f"{sent.error}.")
            elif sent.number == request.number:  # Otherwise it is a second answer to a request that was repeated.
                channel.answered()
                del self._busy[channel]
                self._idle[channel.address].append(channel)
                answers.append((channel.address, request.spans, frames))
        if time.monotonic() > self._ask_at:
            self._check_senders()
            self._ask_at = time.monotonic() + _ASK_SECONDS
        return answers

    def _check_senders(self) -> None:
        """A slow sender is waited for, as long as the coordinator counts on it and it can be reached."""
        for address in self._idle.keys() - self._status().senders:
            self._drop(address)
        patience = max(3 * self._lease, _LEAST_PATIENCE)
        for channel in list(self._busy):
            if channel not in self._busy:
                continue
            try:
                channel.check_connection()
            except ClusterError as error:
                self._give_up(channel.address, str(error))
                continue
            if channel.down_for > patience:
                self._give_up(channel.address, f"It is alive, but has been out of reach for {patience:.0f} s.")

    def _give_up(self, address: str, cause: str) -> None:
        """Raises if this is the main sender, which a second try would meet again."""
        if address == self._main and address in self._status().senders:
            raise ClusterError(_cannot_get(address, cause))
        self._drop(address)

    def _drop(self, address: str) -> None:
        busy = [channel for channel in self._busy if channel.address == address]
        for channel in busy:
            self._returned += self._busy.pop(channel).spans
        for channel in (*busy, *self._idle.pop(address)):
            channel.close()


def _take(queues: list[deque[Span]]) -> list[Span]:
    """As many spans as one request may name."""
    spans: list[Span] = []
    room = MAX_BYTES
    for queue in queues:
        while queue and len(spans) < MAX_SPANS and (size := queue[0][2] - queue[0][1]) <= room:
            spans.append(queue.popleft())
            room -= size
    return spans


def _cannot_get(address: str, cause: str) -> str:
    return (
        f"This worker cannot get the job's state from the worker at {address}. {cause} Workers must have one version "
        "of Paceline, and reach each other on any port; PACELINE_HOST chooses the address that a worker listens on."
    )
