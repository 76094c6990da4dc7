"""The process groups of a cut model, and messages between its workers.

FSDP2 works only under torch's default group, so this owns it while a Session is open.
"""

import os
import socket
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from paceline.collective import backends
from paceline.hybrid.wire import Wire
from paceline.tensors import tree

Sending = list[tuple[Any, Tensor]]
"""Sends under way, each with the tensor that has to outlive it."""


class World:
    def __init__(
        self, store: dist.Store, rank: int, size: int, device: torch.device, on_nccl: bool, host: str, timeout: float
    ) -> None:
        self.rank, self.size, self.device, self.wire = rank, size, device, Wire()
        self.carrier = device if on_nccl else torch.device("cpu")
        """Where a tensor has to be to travel. Gloo cannot send from a GPU."""
        self.sent = 0
        self._store, self._timeout = store, timedelta(seconds=timeout)
        self._groups: dict[tuple[tuple[int, ...], str], Any] = {}
        self._interface_was_set = "GLOO_SOCKET_IFNAME" in os.environ
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface_of(host))
        hook = sys.excepthook
        backend = "cpu:gloo,cuda:nccl" if on_nccl else "gloo"
        with backends.surviving_errors():
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=self._timeout)
        sys.excepthook = hook

    def make_groups(self, sets: Sequence[tuple[int, ...]], purpose: str = "") -> None:
        """Every worker calls it with the same sets."""
        for ranks in sets:
            if (ranks, purpose) not in self._groups:
                with backends.surviving_errors():
                    self._groups[ranks, purpose] = dist.new_group(list(ranks), self._timeout)

    def group(self, ranks: tuple[int, ...], purpose: str = "") -> Any:
        return self._groups[ranks, purpose]

    def start_send(self, value: Any, to: int, group: Any = None) -> Sending:
        header, tensors = self.wire.describe(value)
        parts = [torch.tensor([len(header)]), torch.frombuffer(bytearray(header), dtype=torch.uint8)]
        parts += [tree.bytes_of(tensor.detach().to(self.carrier).contiguous()) for tensor in tensors if tensor.numel()]
        self.sent += sum(part.nbytes for part in parts[2:])
        return [(dist.isend(part, to, group), part) for part in parts]

    def send(self, value: Any, to: int, group: Any = None) -> None:
        finish(self.start_send(value, to, group))

    def receive(self, source: int, group: Any = None) -> Any:
        """Its tensors are on the carrier."""
        length = torch.empty(1, dtype=torch.int64)
        dist.recv(length, source, group)
        header = torch.empty(int(length), dtype=torch.uint8)
        dist.recv(header, source, group)
        value, tensors = self.wire.build(header.numpy().tobytes(), self.carrier)
        for tensor in tensors:
            if tensor.numel():
                dist.recv(tree.bytes_of(tensor.detach()), source, group)
        return value

    def share(self, value: Any, source: int, among: Sequence[int]) -> Any:
        """The source's value, on every worker of `among`."""
        if self.rank != source:
            return self.receive(source)
        finish([send for rank in among if rank != source for send in self.start_send(value, rank)])
        return value

    def everyones(self, value: Any) -> list[Any]:
        """Each worker's plain value, by rank. Its tensors arrive on the CPU."""
        data = tree.dumps(value)
        sizes = [torch.tensor([0]) for _ in range(self.size)]
        dist.all_gather(sizes, torch.tensor([len(data)]))
        own = torch.frombuffer(bytearray(data.ljust(int(max(sizes)))), dtype=torch.uint8)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own)
        return [tree.loads(part[: int(size)].numpy().tobytes()) for part, size in zip(parts, sizes, strict=True)]

    def check(self) -> None:
        """Raises unless all that was started has really arrived. With NCCL, `wait` only orders the device's work."""
        torch.get_device_module(self.carrier).synchronize(self.carrier)
        own = (group for (ranks, _), group in self._groups.items() if self.rank in ranks)
        for group in (dist.group.WORLD, *own):
            backends.check(backends.backend_of(group, self.carrier))

    def close(self, finished: bool) -> None:
        """Unless all workers have `finished`, an operation may be waiting for one that is gone."""
        self._groups.clear()
        dist.destroy_process_group() if finished else backends.abort_world()
        if not self._interface_was_set:
            del os.environ["GLOO_SOCKET_IFNAME"]


def finish(sending: Sending) -> None:
    for work, _ in sending:
        work.wait()


def _interface_of(host: str) -> str:
    """Gloo would listen at whatever the machine's name resolves to, even in a job on loopback."""
    address = socket.getaddrinfo(host, None)[0][4][0]
    interfaces = {known.address: name for name, own in psutil.net_if_addrs().items() for known in own}
    return interfaces.get(str(address)) or interfaces["127.0.0.1"]
