"""The socket options and framing that both ends of a connection share."""

from collections.abc import Sequence
from socket import AF_INET6, getaddrinfo

import zmq

from paceline.settings import require_secret

Buffer = bytes | memoryview

MAX_FRAME = 64 << 20
"""ZeroMQ drops the connection of a peer that sends more in one frame."""
MAX_REQUEST = 1 << 30
"""The coordinator refuses a request that is longer, in all its frames."""
_SHORT_FRAME = 32 << 10


def endpoint(address: str) -> str:
    """ZeroMQ's name for `host:port`."""
    return f"tcp://{address}"


def split(data: bytes) -> tuple[bytes, list[bytes]]:
    """A message as a header and short frames. Only a whole frame counts as a sign of life, however thin the link."""
    starts = range(_SHORT_FRAME, len(data), _SHORT_FRAME)
    return data[:_SHORT_FRAME], [data[start : start + _SHORT_FRAME] for start in starts]


def joined(header: bytes, frames: Sequence[zmq.Frame]) -> bytes:
    """The message that `split` cut up."""
    return b"".join([header, *(frame.buffer for frame in frames)]) if frames else header


def open_socket(context: zmq.SyncContext, kind: int, address: str, lease: float, heartbeats: bool) -> zmq.SyncSocket:
    """A socket with Paceline's limits and timeouts. Raises if `address` needs a secret and there is none."""
    require_secret(address.replace(":*", ":0"))
    socket = context.socket(kind)
    socket.ipv6 = _needs_ipv6(address)
    socket.linger = 0
    socket.maxmsgsize = MAX_FRAME + 1024  # Encryption adds a few bytes.
    # Each peer has one request in flight, which bounds the queues. A high-water mark would drop or block.
    socket.sndhwm = socket.rcvhwm = 0
    if heartbeats:
        # ZeroMQ's own thread answers these, so a process that holds the GIL is still heard from.
        socket.heartbeat_ivl = int(lease * 200)
        socket.heartbeat_timeout = int(lease * 400)
    else:
        # A heartbeat would queue behind tensors on a slow link; the kernel can tell silence from slowness.
        socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 10, 5
        socket.tcp_maxrt = int(max(lease * 3, 30) * 1000)
    return socket


def _needs_ipv6(address: str) -> bool:
    """Where a name has addresses of both kinds, tasks meet on IPv4."""
    try:
        found = getaddrinfo(address.rpartition(":")[0].strip("[]"), None)
    except (OSError, UnicodeError):
        return False  # ZeroMQ tries the name again each time it connects.
    return all(family == AF_INET6 for family, *_ in found)


def send_frames(socket: zmq.SyncSocket, header: bytes, frames: Sequence[Buffer], copy: bool) -> None:
    """Sends a header and its frames as one message."""
    if not frames:
        socket.send(header)
        return
    socket.send(header, zmq.SNDMORE)
    for frame in frames[:-1]:
        socket.send(frame, zmq.SNDMORE, copy=copy)
    socket.send(frames[-1], 0, copy=copy)
