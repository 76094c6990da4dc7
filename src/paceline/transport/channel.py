"""The asking end of a connection: one request in flight, sent again whenever it may have been lost."""

import math
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from socket import create_connection

import zmq
from zmq.utils.monitor import recv_monitor_message

from paceline import addresses
from paceline.errors import ClusterError
from paceline.transport.security import job_keys
from paceline.transport.sockets import Buffer, endpoint, open_socket, send_frames

_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_EVENTS = zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | _REFUSED
_SUSPECT_HANDSHAKES = 3
TICK = 0.05


class Channel:
    """A client's connection. A message is lost only when it breaks, so that is when the last one is repeated."""

    def __init__(self, address: str, lease: float, *, name: str | None = None, heartbeats: bool = False) -> None:
        self.address = address
        self.socket = open_socket(zmq.SyncContext.instance(), zmq.DEALER, address, lease, heartbeats)
        if keys := job_keys():
            keys.present(self.socket)
        self.socket.routing_id = (name or secrets.token_hex(8)).encode()
        self.socket.rcvtimeo = int(TICK * 1000)
        self.socket.reconnect_ivl = 50
        # The kernel's pauses between tries grow to a minute, by when a host that came back has given us up.
        self.socket.connect_timeout = int(max(lease / 5, 1.5) * 1000)
        self.socket.sndtimeo = int(TICK * 1000)
        self._monitor = self.socket.get_monitor_socket(_EVENTS, f"inproc://monitor-{secrets.token_hex(8)}")
        self._down_since: float | None = time.monotonic()
        self._broke = False
        self._failed_handshakes = 0
        self._hung_up_at = -math.inf
        self._is_suspect = self._is_refused = False
        self._last: tuple[bytes, Sequence[Buffer]] | None = None
        self.socket.connect(endpoint(address))

    def send(self, header: bytes, frames: Sequence[Buffer] = (), *, copy: bool = False) -> None:
        """Sends a request. Without `copy`, `frames` must not change until the answer has come."""
        self._last = (header, frames)
        try:
            send_frames(self.socket, header, frames, copy)
        except zmq.Again:  # With no high-water mark, this means that ZeroMQ has given the peer up.
            self.check_connection()
            raise self._turned_away() from None

    def receive(self) -> bytes | None:
        """The header of the next message, or None after a tick without one."""
        with suppress(zmq.Again):
            header = self.socket.recv()
            self._down_since = None  # A channel whose answers all come within a tick is never checked.
            return header
        self.check_connection()
        return None

    def receive_into(self, buffers: Sequence[memoryview]) -> None:
        """The frames that follow the header, which arrived with it."""
        for buffer in buffers:
            self.socket.recv_into(buffer)

    def receive_rest(self) -> list[zmq.Frame]:
        """The frames of the present message that have not been read."""
        frames = []
        while self.socket.rcvmore:
            frames.append(self.socket.recv(copy=False))
        return frames

    def answered(self) -> None:
        """Forgets the request, so that it is not sent again."""
        self._last = None

    def check_connection(self) -> None:
        """Repeats the request if the connection has broken and come back. Raises if the peer refuses this task."""
        repeat = False
        while self._monitor.poll(0):
            event = recv_monitor_message(self._monitor)["event"]
            if event == zmq.EVENT_DISCONNECTED:
                self._broke = True
                self._down_since = self._down_since or time.monotonic()
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                repeat |= self._broke
                self._broke, self._down_since = False, None
                self._failed_handshakes, self._is_suspect = 0, False
            elif event & _REFUSED:
                self._is_refused = True
            else:
                self._failed_handshakes += 1
                self._hung_up_at = time.monotonic()
        # A peer that cannot decrypt our greeting just hangs up. So does a proxy whose target has not started.
        if self._failed_handshakes >= _SUSPECT_HANDSHAKES:
            self._failed_handshakes = 0
            was_suspect, self._is_suspect = self._is_suspect, _speaks_zeromq(self.address)
            self._is_refused |= was_suspect and self._is_suspect  # The target may have started just before the first.
        if self._is_refused:  # For good, since ZeroMQ does not try again.
            raise self._turned_away()
        if repeat and self._last:
            self.send(*self._last)

    def _turned_away(self) -> ClusterError:
        ours = "another PACELINE_SECRET or PACELINE_ENCRYPTION, or none" if job_keys() else "a PACELINE_SECRET"
        return ClusterError(
            f"The task at {self.address} turned this one away: it has {ours}. Give every task of the job the same "
            "secret and setting, and end any task of an earlier job at that address."
        )

    @property
    def may_be_refused(self) -> bool:
        """Something has just hung up on a greeting, and a few more tries will tell why."""
        return time.monotonic() - self._hung_up_at < 0.5

    @property
    def down_for(self) -> float:
        """Seconds without a connection, as of the last tick."""
        return time.monotonic() - self._down_since if self._down_since else 0.0

    def close(self, linger: float = 0.0) -> None:
        """Gives unsent messages up to `linger` seconds to leave."""
        self._last = None
        self.socket.disable_monitor()
        self._monitor.close(0)
        self.socket.close(math.ceil(linger * 1000))


def _speaks_zeromq(address: str) -> bool:
    with suppress(OSError), create_connection(addresses.split(address), timeout=1) as probe:
        return probe.recv(1) == b"\xff"
    return False
