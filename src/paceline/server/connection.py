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
        self._server, self._task, self._era, self._shard = server, task, generation, shard
        self._numbers, self._number = numbers, 0
        self._patience = settings.patience

    def send(self, body: s.Body, frames: Sequence[Buffer] = (), index: int = 0) -> None:
        self._number = next(self._numbers)
        self.channel.send(
            _encode(s.ShardRequest(self._server, self._task, self._number, self._era, index, self._shard, body)), frames
        )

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
        self.channel.close()
