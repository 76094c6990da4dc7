"""The block of memory through which one shard's gradients leave a worker and its weights come back."""

from collections.abc import Iterable, Sequence

import msgspec
import torch
from torch import Tensor

from paceline.server.messages import Gone, Posted, Pulled
from paceline.tensors import codec
from paceline.tensors.entry import Entry

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Posted | Pulled | Gone).decode
_ROW_BYTES = 16 << 20
"""For a worker's rows in each direction, over all shards. A step with more sends them as frames."""


def row_room(tables: int, shards: int) -> int:
    """The bytes of each `RowArea` of a shard."""
    return _ROW_BYTES // shards // 64 * 64 if tables else 0


class RowArea:
    """A part of a shared block for rows of tables, whose number changes with each step."""

    def __init__(self, block: Tensor) -> None:
        self._block = block

    def rows(self, shapes: Iterable[tuple[int, int]], with_ids: bool = False) -> list[Tensor] | None:
        """A matrix for each shape, perhaps after a vector for its ids. None for both ends alike if they do not fit."""
        entries = []
        for count, width in shapes:
            entries += [Entry("", "table", "int64", (count,))] * with_ids
            entries.append(Entry("", "table", "float32", (count, width)))
        return codec.views(self._block, entries) if codec.block_size(entries) <= len(self._block) else None


class Staging:
    """One block serves both ways: a server has used a gradient before it answers the pull that follows.

    A shared block also has room for the message that describes its gradient. The server owns that as
    soon as it is written, even if the worker dies, so no round trip is needed to stage it. Once the gradient
    is committed, the answer to the worker's pull takes that message's place.
    """

    def __init__(self, entries: Sequence[Entry], shared: memoryview | None, room: int, pin: bool = False) -> None:
        self.shared = shared is not None
        self._registered = 0
        size = codec.block_size(entries)
        if shared is None:
            block = torch.empty(size, dtype=torch.uint8, pin_memory=pin)
            areas = block[:0]
        else:
            whole = torch.frombuffer(shared[: size + 2 * room], dtype=torch.uint8)
            block, areas, self._header = whole[:size], whole[size:], shared[len(whole) :]
            if pin and int(torch.cuda.cudart().cudaHostRegister(block.data_ptr(), block.nbytes, 0)) == 0:
                self._registered = block.data_ptr()
        self.tensors: list[Tensor] = codec.views(block, entries)
        self.chunks = [codec.chunks(tensor) for tensor in self.tensors]
        self.looked_up, self.row_gradients = map(RowArea, areas.tensor_split(2))

    @staticmethod
    def shared_size(entries: Sequence[Entry], tables: int, room: int) -> int:
        """The bytes that a shared block needs: the tensors, the rows, and the message after them."""
        message = 136 + 14 * (len(entries) + 2 * tables)  # MessagePack's most for a position and an index
        return codec.block_size(entries) + 2 * room + message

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
