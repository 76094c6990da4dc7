"""Servers hold the weights and run the optimizer. A step is staged on them, numbered, then pulled."""

from dataclasses import dataclass
from typing import Literal

from paceline.backends.base import Backend, Context
from paceline.backends.servers.backend import ServerBackend
from paceline.protocol.spec import Mode
from paceline.strategies.base import Exchanging


@dataclass(frozen=True)
class SyncReplicas(Exchanging):
    """Synchronous training on parameter servers.

    By default every worker takes a slice of each batch, and the update equals that of one process.
    With `replicas_to_aggregate` below the number of workers, the rest are backups: an update is made
    from the first so many gradients, and the examples of late ones are assigned again.

    `sparse_average="row"` divides a sparse row by the weight of the gradients that have it, as
    TensorFlow does, and not by that of the whole batch.
    """

    name = "sync"
    replicas_to_aggregate: int | None = None
    sparse_average: Literal["batch", "row"] = "batch"

    def mode(self, workers: int, servers: int = 0) -> Mode:
        if self.replicas_to_aggregate is None or self.replicas_to_aggregate >= workers:
            return Mode(servers=True)
        return Mode(servers=True, quorum=self.replicas_to_aggregate, max_staleness=0)

    def backend(self, context: Context) -> Backend:
        by_row, has_slices = self.sparse_average == "row", self.replicas_to_aggregate is None
        return ServerBackend(context, self.compression, by_row, has_slices=has_slices)


@dataclass(frozen=True)
class Async(Exchanging):
    """Each worker's gradient is applied as it arrives.

    One that is more than `max_staleness` updates old is dropped, and its examples are assigned again.
    """

    name = "async"
    max_staleness: int | None = None

    def mode(self, workers: int, servers: int = 0) -> Mode:
        return Mode(servers=True, quorum=1, max_staleness=self.max_staleness)

    def backend(self, context: Context) -> Backend:
        return ServerBackend(context, self.compression)
