"""Every worker holds the whole model and runs the optimizer on the sum of all gradients."""

from dataclasses import dataclass

from paceline.backends.allreduce import AllReduceBackend
from paceline.backends.base import Backend, Context
from paceline.protocol.spec import Mode
from paceline.strategies.base import Exchanging


@dataclass(frozen=True)
class AllReduce(Exchanging):
    """Synchronous training without servers: in shared memory on one host's CPUs, else on Gloo or NCCL.

    Each update equals that of one process on the whole batch, and replicas stay bit-identical.
    """

    name = "allreduce"

    def mode(self, workers: int, servers: int = 0) -> Mode:
        return Mode(servers=False)

    def backend(self, context: Context) -> Backend:
        return AllReduceBackend(context, self.compression)
