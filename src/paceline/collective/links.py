"""TCP connections between a few ranks of a group, for small messages. No call blocks, and no thread is in between.

Gloo's sends cannot be polled or cancelled, and each waits a round trip for the receiver's consent.
"""

import hmac
import secrets
import select
import socket
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress

import msgspec

from paceline import addresses
from paceline.collective.group import CollectiveFailed
from paceline.collective.store import CoordinatorStore

_LENGTH, _TOKEN = 8, 16
_POLL = 0.05


class Link:
    """To one peer. Messages arrive whole and in order."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(False)
        self._socket = connection
        self._outgoing, self._incoming = bytearray(), bytearray()

    @property
    def is_sending(self) -> bool:
        """Some of a message has yet to leave."""
        return bool(self._outgoing)

    def send(self, data: bytes) -> None:
        """What the kernel does not take now leaves in `flush`."""
        self._outgoing += len(data).to_bytes(_LENGTH) + data
        self.flush()

    def flush(self) -> None:
        """Sends what it can."""
        try:
            del self._outgoing[: self._socket.send(self._outgoing) if self._outgoing else 0]
        except BlockingIOError:
            pass
        except OSError as error:
            raise CollectiveFailed(f"The connection to a worker broke: {error}") from None

    def receive(self) -> bytes | None:
        """The next message, if all of it has come."""
        incoming = self._incoming
        while len(incoming) < (stop := _LENGTH + int.from_bytes(incoming[:_LENGTH]) * (len(incoming) >= _LENGTH)):
            try:
                incoming += (data := self._socket.recv(1 << 16))
            except BlockingIOError:
                return None
            except OSError as error:
                raise CollectiveFailed(f"The connection to a worker broke: {error}") from None
            if not data:
                raise CollectiveFailed("A worker has closed its connection.")
        message = bytes(incoming[_LENGTH:stop])
        del incoming[:stop]
        return message

    def wait(self, seconds: float, to_receive: bool) -> bool:
        """Until `receive` or `flush` can go on, which it says."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN * to_receive | select.POLLOUT * self.is_sending)
        return bool(poller.poll(1000 * seconds))

    def close(self) -> None:
        """The peer hears of it even if a forked process has the socket too."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def connect(
    store: CoordinatorStore, host: str, rank: int, peers: Collection[int], seconds: float, is_wanted: Callable[[], bool]
) -> dict[int, Link]:
    """All `peers` call it at about the same time. A rank listens only until the higher ones have shown its token."""
    links: dict[int, Link] = {}
    token, deadline = secrets.token_bytes(_TOKEN), time.monotonic() + seconds

    def check() -> None:
        if time.monotonic() > deadline or not is_wanted():
            raise CollectiveFailed("A worker did not connect in time, or the membership changed.")

    try:
        with ExitStack() as unless_all, addresses.listen(addresses.join(host, 0)) as listener, ExitStack() as others:
            store.set(str(rank), msgspec.msgpack.encode((listener.getsockname()[1], host, token)))
            for peer in (peer for peer in peers if peer < rank):
                while not store.check([str(peer)]):
                    time.sleep(_POLL / 10)
                    check()
                port, their_host, their_token = msgspec.msgpack.decode(store.get(str(peer)))
                links[peer] = Link(socket.create_connection((their_host, port), seconds))
                unless_all.callback(links[peer].close)
                links[peer].send(their_token + rank.to_bytes(_LENGTH))
            listener.settimeout(_POLL)
            while len(links) < len(peers):
                if greeted := _greeting(listener, others, seconds):
                    connection, greeting = greeted
                    peer = int.from_bytes(greeting[-_LENGTH:])
                    if hmac.compare_digest(greeting[_LENGTH:-_LENGTH], token) and peer in peers:
                        links[peer] = Link(connection.dup())
                        unless_all.callback(links[peer].close)
                        continue
                check()
            unless_all.pop_all()
    except (OSError, RuntimeError) as error:
        raise CollectiveFailed(f"The workers could not connect: {error}") from None
    return links


def _greeting(listener: socket.socket, opened: ExitStack, seconds: float) -> tuple[socket.socket, bytes] | None:
    """The next connection with its first message. Whoever says nothing at once is no peer."""
    try:
        connection = opened.enter_context(listener.accept()[0])
        connection.settimeout(seconds / 4)
        return connection, connection.recv(2 * _LENGTH + _TOKEN, socket.MSG_WAITALL)
    except OSError:
        return None
