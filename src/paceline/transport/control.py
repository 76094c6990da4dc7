"""A connection on which the coordinator reaches a worker's process, even while some thread of that holds the GIL.

ZeroMQ's proxy needs no GIL. It passes the coordinator's bytes on to sockets within the process, and theirs back. On
Linux the kernel turns the arrival of bytes at such a socket into a signal, whose handler needs no GIL either.
"""

import faulthandler
import fcntl
import os
import secrets
import signal
import socket
import struct
import sys
import tempfile
import threading
from collections.abc import Iterator

import zmq

from paceline.transport.security import job_keys
from paceline.transport.sockets import endpoint, open_socket

PREFIX = b"control "
ORDERS, DUMP, KILL = b"orders", b"dump", b"kill"
"""A message's first frame. After ORDERS comes a line. Any bytes after the others dump the stacks, or kill."""
_F_SETOWN_EX, _F_OWNER_TID = 15, 0
_CONNECT_SECONDS = 60.0


def control_name(index: int, pid: int, host: str) -> bytes:
    """By which the coordinator's listener knows the connection. It outlasts the worker's incarnations."""
    return PREFIX + f"{index} {pid} {host}".encode()[:200]


class ControlConnection:
    """The worker's end, with the proxy's thread. One other thread reads `orders`, and its owner closes it."""

    def __init__(self, address: str, lease: float, name: bytes) -> None:
        context = zmq.SyncContext.instance()
        self._inner = context.socket(zmq.STREAM)
        self._inner.linger = self._inner.stream_notify = 0
        self._sockets = {purpose: self._connect(purpose) for purpose in (ORDERS, DUMP, KILL)}
        self._outer = open_socket(context, zmq.DEALER, address, lease, heartbeats=True)
        if keys := job_keys():
            keys.present(self._outer)
        self._outer.routing_id = name
        self._outer.connect_timeout = int(max(lease / 5, 1.5) * 1000)
        self._outer.connect(endpoint(address))
        self._stop, self._stopped = context.socket(zmq.PAIR), context.socket(zmq.PAIR)
        self._stop.bind(stop := f"inproc://control-{secrets.token_hex(8)}")
        self._stopped.connect(stop)
        self._thread = threading.Thread(target=self._forward, name="paceline-control", daemon=True)
        self._thread.start()

    def orders(self) -> Iterator[bytes]:
        """The coordinator's lines, until `end_orders`. Signals go to this thread, so they interrupt no other."""
        if sys.platform == "linux":
            dump = signal.SIGRTMAX - 3
            faulthandler.register(dump, self._sockets[ORDERS].fileno())
            _signal_on_arrival(self._sockets[DUMP], dump)
            _signal_on_arrival(self._sockets[KILL], signal.SIGKILL)
        try:
            with self._sockets[ORDERS].makefile("rb") as lines:
                yield from lines
        finally:
            if sys.platform == "linux":
                for purpose in (DUMP, KILL):  # Closing the other end would count as an arrival.
                    fcntl.fcntl(self._sockets[purpose], fcntl.F_SETFL, 0)
                faulthandler.unregister(dump)

    def end_orders(self) -> None:
        """Any thread may."""
        self._sockets[ORDERS].shutdown(socket.SHUT_RD)

    def close(self) -> None:
        """Once `orders` has ended."""
        self._stop.send(b"TERMINATE")
        self._thread.join()
        for own in (self._outer, self._inner, self._stop, self._stopped):
            own.close(0)
        for each in self._sockets.values():
            each.close()

    def _connect(self, purpose: bytes) -> socket.socket:
        """A socket whose other end is ZeroMQ's, under the name `purpose`."""
        name = f"paceline-{secrets.token_hex(8)}"
        path = f"@{name}" if sys.platform == "linux" else os.path.join(tempfile.gettempdir(), name)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.settimeout(_CONNECT_SECONDS)
            listener.bind(f"\0{name}" if sys.platform == "linux" else path)
            listener.listen()
            self._inner.connect_routing_id = purpose
            self._inner.connect(f"ipc://{path}")
            while not _is_from_this_process(accepted := listener.accept()[0]):
                accepted.close()
        if sys.platform != "linux":
            os.unlink(path)
        accepted.settimeout(None)
        return accepted

    def _forward(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # After one, the proxy would need the GIL.
        zmq.proxy_steerable(self._outer, self._inner, None, self._stopped)


def _is_from_this_process(connection: socket.socket) -> bool:
    """Linux's abstract names are open to every user. Elsewhere the file's mode keeps others out."""
    if sys.platform != "linux":
        return True
    pid: int = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    return pid == os.getpid()


def _signal_on_arrival(connection: socket.socket, number: int) -> None:
    fcntl.fcntl(connection, _F_SETOWN_EX, struct.pack("2i", _F_OWNER_TID, threading.get_native_id()))
    fcntl.fcntl(connection, fcntl.F_SETSIG, number)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
