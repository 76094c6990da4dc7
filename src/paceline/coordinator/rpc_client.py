"""Sends RPCs to a coordinator in another process, for a task of its job or for any other caller."""

import threading
import time
from collections.abc import Callable

import msgspec

from paceline.coordinator import rpcs as e
from paceline.errors import ClusterError
from paceline.protocol import messages as m
from paceline.settings import Settings
from paceline.transport.channel import Channel
from paceline.transport.sockets import joined, split

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(e.RpcReply).decode


def lost(address: str, seconds: float) -> ClusterError:
    """The error for a coordinator that has been out of reach for `seconds`."""
    return ClusterError(
        f"The coordinator at {address} has been out of reach for {seconds:g} s. Check that the chief or the launcher "
        "is running, that the job has not ended, and that this host can reach it; or raise PACELINE_PATIENCE."
    )


def foreign(address: str) -> ClusterError:
    """The error for a reply that cannot be decoded."""
    return ClusterError(
        f"What listens at {address} is another program, or another version of Paceline. "
        "Use a free port, and install one version everywhere."
    )


class RpcClient:
    """A pool of connections on which to make RPCs. Any thread may use it."""

    def __init__(self, address: str, settings: Settings) -> None:
        self._address = address
        self._settings = settings
        self._idle: list[Channel] = []  # One for each thread that has made an RPC at the same time.
        self._number = 0
        self._lock = threading.RLock()  # Guards both. A signal handler may come in while its thread holds it.

    def run(self, body: e.RpcBody) -> e.RpcResult:
        """Waits for as long as the coordinator is connected, and for the job's patience while it is not."""
        outcome = self.run_unless(body, lambda: False)
        assert outcome is not None
        return outcome

    def run_unless(self, body: e.RpcBody, is_late: Callable[[], bool]) -> e.RpcResult | None:
        """As `run`, but None once it `is_late`."""
        outcome = self._run(body, lambda channel: is_late() or channel.down_for > self._settings.patience)
        if outcome is None and not is_late():
            raise lost(self._address, self._settings.patience)
        if isinstance(outcome, m.Refused):
            raise outcome.exception()
        return outcome

    def run_within(self, body: e.RpcBody, seconds: float) -> e.RpcResult | None:
        """None after `seconds`, or a little later where that may tell a wrong secret from a dead coordinator."""
        deadline = time.monotonic() + seconds
        return self._run(body, lambda channel: time.monotonic() > deadline + 3 * channel.may_be_refused)

    def close(self) -> None:
        """Ends the idle connections. The next RPC makes a new one."""
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def _run(self, body: e.RpcBody, is_late: Callable[[Channel], bool]) -> e.RpcResult | None:
        with self._lock:
            number = self._number = self._number + 1
            channel = self._idle.pop() if self._idle else Channel(self._address, self._settings.lease, heartbeats=True)
        outcome = None
        try:
            channel.send(*split(_encode(e.RpcRequest(number, body))))
            while outcome is None and not is_late(channel):
                if header := channel.receive():
                    reply = _decode(joined(header, channel.receive_rest()))
                    outcome = reply.outcome if reply.number in (number, m.UNNUMBERED) else None
        except msgspec.DecodeError:
            raise foreign(self._address) from None
        finally:
            channel.answered()
            if outcome is None:
                channel.close()  # It may still deliver the RPC.
            else:
                with self._lock:
                    self._idle.append(channel)
        return outcome
