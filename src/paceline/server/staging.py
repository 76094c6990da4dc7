"""The block of memory through which one shard's gradients leave a worker and its weights come back."""

import torch
from torch import Tensor

from paceline.tensors import codec
from paceline.tensors.inventory import Entry


class Staging:
    """One block serves both ways: a server has used a gradient before it answers the pull that follows."""

    def __init__(self, entries: list[Entry], shared: memoryview | None, pin: bool) -> None:
        self.shared = shared is not None
        self._registered = 0
        if shared is None:
            block = torch.empty(codec.block_size(entries), dtype=torch.uint8, pin_memory=pin)
        else:
            block = torch.frombuffer(shared, dtype=torch.uint8)
            if pin and int(torch.cuda.cudart().cudaHostRegister(block.data_ptr(), block.nbytes, 0)) == 0:
                self._registered = block.data_ptr()
        self.tensors: list[Tensor] = codec.views(block, entries)
        self.chunks = [codec.chunks(tensor) for tensor in self.tensors]

    def close(self) -> None:
        if self._registered:
            torch.cuda.cudart().cudaHostUnregister(self._registered)
            self._registered = 0
