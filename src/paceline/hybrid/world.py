"""Sends batches, outputs and other nested values between the workers of a cut model."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.collective.default_group import DefaultGroup
from paceline.hybrid.wire import ValueCodec
from paceline.tensors import tree

Sending = list[tuple[Any, Tensor]]
"""Sends under way, each with the tensor that has to outlive it."""


class World:
    """One worker's connection to all the others, which every part of `Hybrid` uses. Ranks are worker indices."""

    def __init__(self, groups: DefaultGroup, device: torch.device) -> None:
        self.groups = groups
        self.rank = groups.rank
        self.size = groups.size
        self.device = device
        self.codec = ValueCodec()
        self.sent = 0
        """Bytes of tensors in values. `groups` counts those of collectives."""

    def start_send(self, value: Any, to: int, group: Any = None) -> Sending:
        """Sends the header's length, the header and then each tensor, without waiting. See `finish`."""
        header, tensors = self.codec.describe(value)
        parts = [torch.tensor([len(header)]), torch.frombuffer(bytearray(header), dtype=torch.uint8)]
        parts += [tree.bytes_of(each.detach().to(self.groups.device).contiguous()) for each in tensors if each.numel()]
        self.sent += sum(part.nbytes for part in parts[2:])
        return [(dist.isend(part, to, group), part) for part in parts]

    def send(self, value: Any, to: int) -> None:
        """Waits until the value has been sent."""
        finish(self.start_send(value, to))

    def receive(self, source: int, group: Any = None) -> Any:
        """The next value from `source`, with its tensors on `groups.device`."""
        length = torch.empty(1, dtype=torch.int64)
        dist.recv(length, source, group)
        header = torch.empty(int(length), dtype=torch.uint8)
        dist.recv(header, source, group)
        value, tensors = self.codec.build(header.numpy().tobytes(), self.groups.device)
        for tensor in tensors:
            if tensor.numel():
                dist.recv(tree.bytes_of(tensor.detach()), source, group)
        return value

    def broadcast(self, value: Any, source: int, among: Sequence[int]) -> Any:
        """The source's value, on every worker of `among`."""
        if self.rank != source:
            return self.receive(source)
        finish([send for rank in among if rank != source for send in self.start_send(value, rank)])
        return value

    def all_gather(self, value: Any) -> list[Any]:
        """Each worker's plain value, by rank. Its tensors arrive on the CPU."""
        return [tree.loads(data) for data in self.groups.gather(tree.dumps(value))]


def finish(sending: Sending) -> None:
    """Waits until all of these have been sent."""
    for work, _ in sending:
        work.wait()
