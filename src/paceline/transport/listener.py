"""The answering end of connections."""

import resource
from collections.abc import Sequence
from contextlib import suppress

import zmq

from paceline.errors import ClusterError
from paceline.transport.security import job_keys
from paceline.transport.sockets import Buffer, endpoint, open_socket, send_frames


class Listener:
    """The socket on which a coordinator or a server takes requests, from tasks that know the job's secret."""

    def __init__(self, address: str, lease: float, *, descriptor: int | None = None, heartbeats: bool = False) -> None:
        """Binds `address`, whose port may be `*`; or takes over a `descriptor` that listens there."""
        keys = job_keys()
        _allow_all_files()
        self._context = zmq.SyncContext()  # An authenticator answers for a whole context.
        self.socket = open_socket(self._context, zmq.ROUTER, address, lease, heartbeats)
        self._authenticator = keys.demand(self.socket) if keys else None
        self.socket.set(zmq.ROUTER_MANDATORY, 1)
        self.socket.set(zmq.ROUTER_HANDOVER, 1)
        self.socket.set(zmq.BACKLOG, 4096)
        self._monitor = self._monitor_of(self.socket) if heartbeats else None
        if descriptor is not None:
            self.socket.set(zmq.USE_FD, descriptor)
        try:
            self.socket.bind(endpoint(address))
        except zmq.ZMQError as error:
            self.close()
            raise ClusterError(
                f"Cannot listen on {address}: {error.strerror}. End the process that has the port, "
                "or use another address of this host."
            ) from None
        self.address: str = self.socket.getsockopt_string(zmq.LAST_ENDPOINT).removeprefix("tcp://")

    def receive(self) -> tuple[bytes, bytes, list[zmq.Frame]]:
        """The peer, the header and the frames of the next message. Raises `zmq.Again` on a timeout."""
        peer = self.socket.recv()
        frame = self.socket.recv(copy=False)
        header, frames = frame.bytes, []
        while frame.more:
            frame = self.socket.recv(copy=False)
            frames.append(frame)
        return peer, header, frames

    def send(self, peer: bytes, header: bytes, frames: Sequence[Buffer] = (), *, copy: bool = False) -> bool:
        """Says whether `peer` is connected. If it is not, it will ask again when it is."""
        try:
            self.socket.send(peer, zmq.SNDMORE)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        send_frames(self.socket, header, frames, copy)
        return True

    def has_lost_a_connection(self) -> bool:
        """Since the last call. Only a listener with heartbeats can tell."""
        has_lost = False
        while self._monitor and self._monitor.poll(0):
            has_lost = bool(self._monitor.recv_multipart())
        return has_lost

    def _monitor_of(self, socket: zmq.SyncSocket) -> zmq.SyncSocket:
        socket.monitor("inproc://disconnections", zmq.EVENT_DISCONNECTED)
        monitor = self._context.socket(zmq.PAIR)
        monitor.rcvhwm = 0  # Otherwise thousands of deaths at once would block ZeroMQ's thread.
        monitor.connect("inproc://disconnections")
        return monitor

    def close(self, linger: float = 0.0) -> None:
        """Waits up to `linger` seconds for the last answers to leave."""
        if self._monitor:
            self.socket.disable_monitor()
            self._monitor.close(0)
        self.socket.close(int(linger * 1000))
        if self._authenticator:
            self._authenticator.stop()
        self._context.term()


def _allow_all_files() -> None:
    """Each connection is an open file, and most systems start a process with room for 1,024 of those."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS says that there is no limit, and refuses to lift it.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
