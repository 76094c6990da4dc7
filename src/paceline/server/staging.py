"""The block of memory through which one shard's gradients leave a worker and its weights come back."""

from collections.abc import Sequence

import msgspec
import torch
from torch import Tensor

from paceline.server.messages import Gone, Posted, Pulled
from paceline.tensors import codec
from paceline.tensors.entry import Entry

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Posted | Pulled | Gone).decode


class Staging:
    """One block serves both ways: a server has used a gradient before it answers the pull that follows.

    A shared block also has room for the message that describes its gradient. The server owns that as
    soon as it is written, even if the worker dies, so no round trip is needed to stage it. Once the gradient
    is committed, the answer to the worker's pull takes that message's place.
    """

    def __init__(self, entries: Sequence[Entry], shared: memoryview | None, pin: bool = False) -> None:
        self.shared = shared is not None
        self._registered = 0
        size = codec.block_size(entries)
        if shared is None:
            block = torch.empty(size, dtype=torch.uint8, pin_memory=pin)
        else:
            block, self._header = torch.frombuffer(shared[:size], dtype=torch.uint8), shared[size:]
            if pin and int(torch.cuda.cudart().cudaHostRegister(block.data_ptr(), block.nbytes, 0)) == 0:
                self._registered = block.data_ptr()
        self.tensors: list[Tensor] = codec.views(block, entries)
        self.chunks = [codec.chunks(tensor) for tensor in self.tensors]

    @staticmethod
    def shared_size(entries: Sequence[Entry]) -> int:
        """The bytes that a shared block needs: the tensors, and the message after them."""
        return codec.block_size(entries) + 128 + 14 * len(entries)  # MessagePack's most for a position and an index

    def write(self, message: Posted | Pulled | Gone) -> None:
        """Leaves the message that describes what is in the block."""
        data = _encode(message)
        self._header[: 4 + len(data)] = len(data).to_bytes(4) + data

    def read(self) -> Posted | Pulled | Gone:
        """The message that was last written."""
        message: Posted | Pulled | Gone = _decode(self._header[4 : 4 + int.from_bytes(self._header[:4])])
        return message

    def close(self) -> None:
        """Unpins the block, if it was pinned for a GPU."""
        if self._registered:
            torch.cuda.cudart().cudaHostUnregister(self._registered)
            self._registered = 0
