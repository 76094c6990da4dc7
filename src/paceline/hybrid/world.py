"""Sends batches, outputs and other nested values between the workers of a cut model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.collective.subgroups import Ranks, SendGroup, Subgroups
from paceline.hybrid.wire import ValueCodec
from paceline.tensors import tree

Sending = list[Callable[[], None]]
"""Sends under way. Each waits when it is called."""


class World:
    """One worker's connection to all that take part in steps, which every part of `Hybrid` uses.

    Ranks are worker indices.
    """

    def __init__(self, groups: Subgroups, device: torch.device) -> None:
        self.groups = groups
        self.rank = groups.rank
        self.device = device
        self.codec = ValueCodec()
        self.sent = 0
        """Bytes of tensors in values. `groups` counts those of collectives."""

    @property
    def members(self) -> Ranks:
        """They make up whole replica groups."""
        return self.groups.members

    def start_send(self, value: Any, to: int, channel: SendGroup | None = None) -> Sending:
        """Sends the header's length, the header and then each tensor, without waiting. See `finish`."""
        channel = channel or SendGroup(self.members)
        header, tensors = self.codec.describe(value)
        device = self.groups.device_of(channel)
        parts = [torch.tensor([len(header)]), torch.frombuffer(bytearray(header), dtype=torch.uint8)]
        parts += [tree.bytes_of(each.detach().to(device).contiguous()) for each in tensors if each.numel()]
        self.sent += sum(part.nbytes for part in parts[2:])
        return [self.groups.start_send(parts, to, channel)]

    def send(self, value: Any, to: int) -> None:
        """Waits until the value has been sent."""
        finish(self.start_send(value, to))

    def receive(self, source: int, channel: SendGroup | None = None) -> Any:
        """The next value from `source`, with its tensors on the channel's device."""
        channel = channel or SendGroup(self.members)
        device = self.groups.device_of(channel)

        def read(fill: Callable[[Tensor], None]) -> Any:
            fill(length := torch.empty(1, dtype=torch.int64))
            fill(header := torch.empty(int(length), dtype=torch.uint8))
            value, tensors = self.codec.build(header.numpy().tobytes(), device)
            for tensor in tensors:
                if tensor.numel():
                    fill(tree.bytes_of(tensor.detach()))
            return value

        return self.groups.receive(source, channel, read)

    def broadcast(self, value: Any, source: int, among: Sequence[int]) -> Any:
        """The source's value, on every worker of `among`."""
        if self.rank != source:
            return self.receive(source)
        finish([send for rank in among if rank != source for send in self.start_send(value, rank)])
        return value

    def all_gather(self, value: Any) -> dict[int, Any]:
        """Each member's plain value, by rank. Its tensors arrive on the CPU."""
        return dict(zip(self.members, map(tree.loads, self.groups.gather(tree.dumps(value))), strict=True))


def finish(sending: Sending) -> None:
    """Waits until all of these have been sent."""
    for wait in sending:
        wait()
