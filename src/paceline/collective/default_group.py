"""torch's default process group and its subgroups, for a model that is cut across workers.

Their operations block and cannot be cancelled, so `allreduce` uses the private groups of `group.py` instead.
"""

import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.collective import backends
from paceline.collective.operations import cost_of_sum, gather_bytes

Ranks = tuple[int, ...]


def end_foreign_group() -> None:
    """Ends the default group that a framework has made for itself, from its launcher's variables."""
    if dist.is_initialized():
        dist.destroy_process_group()  # noqa: TID251


class DefaultGroup:
    """Owns torch's default group and every subgroup until it is closed. `Hybrid` has one for each Session."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, device: torch.device, on_nccl: bool, host: str, timeout: float
    ) -> None:
        self.rank = rank
        self.size = size
        self.device = device if on_nccl else torch.device("cpu")
        """Where a tensor has to be to be sent. Gloo cannot send from a GPU."""
        self.sent = 0
        self._store = store  # torch does not keep a store's Python object alive.
        self._timeout = timedelta(seconds=timeout)
        self._subgroups: dict[tuple[Ranks, str], Any] = {}
        names = (backends.register_gloo(host, is_lazy) for is_lazy in (True, False))
        backend, self._eager_backend = (f"cpu:{gloo},cuda:nccl" if on_nccl else gloo for gloo in names)
        hook = sys.excepthook
        with backends.recoverable_errors():
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=self._timeout)  # noqa: TID251
        sys.excepthook = hook  # torch's puts the rank before each line of a traceback.

    def make_subgroups(self, sets: Sequence[Ranks], purpose: str = "", connects_now: bool = False) -> None:
        """Every worker calls it with the same sets. The same ranks get a separate group for each purpose.

        Unless it `connects_now`, a rank's first operation with another waits for that one, even if it is a send.
        """
        backend = self._eager_backend if connects_now else None
        for ranks in sets:
            if (ranks, purpose) not in self._subgroups:
                with backends.recoverable_errors():
                    self._subgroups[ranks, purpose] = dist.new_group(list(ranks), self._timeout, backend)  # noqa: TID251

    def subgroup(self, ranks: Ranks, purpose: str = "") -> Any:
        """A group that `make_subgroups` has made."""
        return self._subgroups[ranks, purpose]

    def start_sum(self, tensor: Tensor, ranks: Ranks, purpose: str) -> Any:
        """Starts an all-reduce in place over a subgroup, and gives the work to wait for."""
        self.sent += cost_of_sum(tensor, len(ranks))
        return dist.all_reduce(tensor, group=self.subgroup(ranks, purpose), async_op=True)

    def all_to_all(self, outgoing: Tensor, send: list[int], receive: list[int], ranks: Ranks) -> Tensor:
        """Sends each rank of a subgroup its run of rows, and joins the runs that they had for this one."""
        rows = outgoing.to("cpu" if outgoing.is_cpu else self.device).contiguous()
        incoming = rows.new_empty(sum(receive), *rows.shape[1:])
        dist.all_to_all_single(incoming, rows, receive, send, self.subgroup(ranks))
        self.sent += rows.nbytes - rows[: send[ranks.index(self.rank)]].nbytes
        return incoming.to(outgoing.device)

    def gather(self, data: bytes) -> list[bytes]:
        """Every rank's bytes, in rank order."""
        return gather_bytes(data, self._all_gather)

    def check(self) -> None:
        """Raises unless all that was started has really arrived. With NCCL, `wait` only orders the device's work."""
        torch.get_device_module(self.device).synchronize(self.device)
        groups: list[Any] = [dist.group.WORLD]
        groups += [group for (ranks, _), group in self._subgroups.items() if self.rank in ranks]
        for group in groups:
            backends.check(group._get_backend(self.device))  # noqa: SLF001

    def close(self, finished: bool) -> None:
        """Aborts unless all workers have `finished`: destroying a group waits for operations that may never end."""
        self._subgroups.clear()
        if finished:
            dist.destroy_process_group()  # noqa: TID251
        else:
            dist.distributed_c10d._abort_process_group()  # noqa: SLF001

    def _all_gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(parts, tensor)
        return parts
