"""Operations among the workers of a cut model, or some of them. Ranks are worker indices, so they outlast a death."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.collective.connections import Connections, Ranks, Subgroup
from paceline.collective.operations import cost_of_sum, gather_bytes

__all__ = ["Ranks", "SendGroup", "Subgroups"]


class SendGroup(NamedTuple):
    """A subgroup for sends and receives. The same ranks get a separate one for each purpose."""

    ranks: Ranks
    purpose: str = ""
    on_cpu: bool = False
    """Tensors arrive on the CPU even if the workers have NCCL."""


class Subgroups:
    """One worker's side of them. `Hybrid` has one for each Session, and connects it anew when the workers change.

    An operation raises GroupBroken, or the library's own error, once a peer is lost.
    """

    connections: Connections
    """From `connect` on."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.members: Ranks = ()
        self.device = torch.device("cpu")
        """Where a tensor has to be to be sent. Gloo cannot send from a GPU."""
        self.sent = 0

    def connect(self, connections: Connections, members: Ranks, device: torch.device) -> None:
        """Every member calls it. They use NCCL if `device` is a GPU."""
        self.connections = connections
        self.members = members
        self.device = device
        self.open(SendGroup(members), connects_now=False)

    def open(self, channel: SendGroup, connects_now: bool = True) -> None:
        """All its ranks call it. If it `connects_now`, no send on it waits for its receiver."""
        for on_nccl in dict.fromkeys([False, self.device_of(channel).type != "cpu"]):
            self.connections.subgroup(channel.ranks, channel.purpose, on_nccl, connects_now)

    def device_of(self, channel: SendGroup) -> torch.device:
        """Where its tensors have to be."""
        return torch.device("cpu") if channel.on_cpu else self.device

    def start_sum(self, tensor: Tensor, ranks: Ranks, purpose: str = "") -> Callable[[], None]:
        """Starts an all-reduce in place, and gives what waits for it."""
        self.sent += cost_of_sum(tensor, len(ranks))
        subgroup = self._subgroup(ranks, purpose, tensor)
        return self.connections.start(subgroup, lambda backend: backend.allreduce([tensor]))

    def maximum(self, tensor: Tensor) -> None:
        """Replaces each element by the greatest that any member has."""
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
        subgroup = self._subgroup(self.members, "", tensor)
        self.connections.start(subgroup, lambda backend: backend.allreduce([tensor], options))()

    def start_all_to_all(
        self, outgoing: Tensor, send: list[int], receive: list[int], ranks: Ranks, purpose: str = ""
    ) -> Callable[[], Tensor]:
        """As `all_to_all`, without waiting. The result waits, and gives the rows."""
        rows, device = outgoing.to("cpu" if outgoing.is_cpu else self.device).contiguous(), outgoing.device
        incoming = rows.new_empty(sum(receive), *rows.shape[1:])
        subgroup = self._subgroup(ranks, purpose, rows)
        finish = self.connections.start(
            subgroup, lambda backend: backend.alltoall_base(incoming, rows, receive, send), in_ring=False
        )
        self.sent += rows.nbytes - rows[: send[ranks.index(self.rank)]].nbytes

        def result() -> Tensor:
            finish()
            return incoming.to(device)

        return result

    def all_to_all(self, outgoing: Tensor, send: list[int], receive: list[int], ranks: Ranks) -> Tensor:
        """Sends each rank of a subgroup its run of rows, and joins the runs that they had for this one."""
        return self.start_all_to_all(outgoing, send, receive, ranks)()

    def gather(self, data: bytes) -> list[bytes]:
        """Every member's bytes, in rank order."""
        return gather_bytes(data, self._all_gather)

    def start_send(self, tensors: Sequence[Tensor], to: int, channel: SendGroup) -> Callable[[], None]:
        """Sends them in turn, and gives what waits until they have left."""
        connections, peer = self.connections, channel.ranks.index(to)
        pairs = [(self._subgroup(channel.ranks, channel.purpose, tensor), tensor) for tensor in tensors]
        for subgroup, _ in pairs:
            subgroup.needed.add(peer)
        works = connections.call(lambda: [subgroup.backend.send([tensor], peer, 0) for subgroup, tensor in pairs])
        for subgroup, _ in pairs:
            subgroup.connected.add(peer)

        def finish() -> None:
            connections.call(lambda: [work.wait() for work in works])
            pairs.clear()

        return finish

    def receive(self, source: int, channel: SendGroup, read: Callable[[Callable[[Tensor], None]], Any]) -> Any:
        """Runs `read`, which gets a function that fills a tensor with the next one from `source`."""
        connections = self.connections
        peer, is_on_gpu = channel.ranks.index(source), self.device_of(channel).type != "cpu"
        on_cpu, on_gpu = (connections.subgroup(*channel[:2], on_nccl) for on_nccl in (False, is_on_gpu))

        def fill(tensor: Tensor) -> None:
            subgroup = on_cpu if tensor.is_cpu else on_gpu
            subgroup.needed.add(peer)
            connections.check_wanted()
            work = subgroup.backend.recv([tensor], peer, 0)
            subgroup.connected.add(peer)
            work.wait()

        return connections.call(lambda: read(fill))

    def _subgroup(self, ranks: Ranks, purpose: str, tensor: Tensor) -> Subgroup:
        return self.connections.subgroup(ranks, purpose, on_nccl=not tensor.is_cpu and self.device.type != "cpu")

    def _all_gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in self.members]
        subgroup = self._subgroup(self.members, "", tensor)
        self.connections.start(subgroup, lambda backend: backend.allgather([parts], [tensor]))()
        return parts
