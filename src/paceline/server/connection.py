"""One task's connection to one server, about one shard."""

from collections.abc import Callable, Iterator, Sequence

import msgspec

from paceline.errors import ClusterError
from paceline.protocol.messages import UNNUMBERED, Refused
from paceline.server import messages as s
from paceline.settings import Settings
from paceline.transport.channel import Channel
from paceline.transport.sockets import Buffer

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(s.ShardReply).decode


class ShardConnection:
    """Sends numbered requests and waits for their answers, one at a time. Workers and copying servers use it."""

    def __init__(
        self,
        address: str,
        server: str,
        task: str,
        generation: int,
        shard: int,
        numbers: Iterator[int],
        settings: Settings,
    ) -> None:
        self.channel = Channel(address, settings.lease)
        self._server = server
        self._task = task
        self._generation = generation
        self._shard = shard
        self._numbers = numbers
        self._number = 0
        self._patience = settings.patience

    def send(self, body: s.Body, frames: Sequence[Buffer] = (), index: int = 0) -> None:
        """Sends a request, which the server answers once it has applied its log up to `index`."""
        self._number = next(self._numbers)
        request = s.ShardRequest(self._server, self._task, self._number, self._generation, index, self._shard, body)
        self.channel.send(_encode(request), frames)

    def wait(self, is_worthwhile: Callable[[], bool]) -> s.Answer:
        """The answer, whose frames the caller must take next; or Gone, once waiting is not worthwhile."""
        while True:
            header = self.channel.receive()
            if header is None:
                if not is_worthwhile():
                    return s.Gone()
                if self.channel.down_for > self._patience:
                    raise ClusterError(
                        f"The server at {self.channel.address} is alive, but this task has not reached it for "
                        f"{self._patience:g} s. Let every worker and server reach every server's port."
                    )
            elif (reply := _decode(header)).number not in (self._number, UNNUMBERED):
                self.channel.receive_rest()
            else:
                self.channel.answered()
                if isinstance(reply.body, Refused):
                    raise reply.body.exception()
                return reply.body

    def close(self) -> None:
        """Ends the connection."""
        self.channel.close()
