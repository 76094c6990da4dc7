"""One model across several workers: in stages, with split layers, or sharded."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from torch import nn, optim

from paceline.backends.allreduce import AllReduceBackend
from paceline.backends.base import Backend, Context
from paceline.backends.sharded import ShardedBackend
from paceline.errors import UsageError
from paceline.hybrid.modules import label
from paceline.hybrid.plan import HybridPlan
from paceline.protocol.spec import Mode
from paceline.strategies.base import Strategy


@dataclass(frozen=True)
class Hybrid(Strategy):
    """Synchronous training of a model that is too large for one device. See docs/hybrid.md.

    The parts combine, and whatever workers remain replicate. Modules are given by name, where `*` stands
    for any text, or by class.

    Args:
        stages: A number of pipeline stages, or the modules that start the later ones.
        split: Modules whose layers are cut across `split_size` workers; by default, all of a stage.
        shard: Modules whose weights, gradients and optimizer state are sharded across replicas; True for all.
        recompute: Modules whose activations are computed again for the backward pass; True for all.
        offload: Keeps weights and optimizer state on the CPU.
        schedule: "1f1b" or "gpipe".
        shard_size: The workers that share one copy of the weights; the rest replicate. It implies `shard`.
    """

    name = "hybrid"
    stages: Any = 1
    split: Any = ()
    split_size: int | None = None
    shard: Any = ()
    recompute: Any = ()
    offload: bool = False
    schedule: str = "1f1b"
    shard_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.split_size not in (None, 1) and not self.split:
            raise UsageError('split_size is given, but nothing to split. Name the modules, as in split=("head",).')
        if self.shard_size and self.shard is False:
            raise UsageError("shard_size is given, but `shard` is False. Leave one of them out.")
        if self.shard_size and not self.shard:
            object.__setattr__(self, "shard", True)

    def __str__(self) -> str:
        values = {field.name: value for field in fields(self) if (value := getattr(self, field.name)) != field.default}
        texts = (f"{key}={'+'.join(map(label, v)) if isinstance(v, tuple) else v}" for key, v in values.items())
        return f"{self.name}:{','.join(texts)}".rstrip(":")

    def cuts(self, workers: int) -> bool:
        """Otherwise this is all-reduce, with all its ways to recover."""
        is_cut = self.stages not in (1, ()) or (self.split and self.split_size != 1)
        is_cut = is_cut or (self.shard and self.shard_size != 1)
        return self.offload or bool(is_cut and workers > 1)

    def plan(self, model: nn.Module, optimizers: Sequence[optim.Optimizer], workers: int, seed: int) -> HybridPlan:
        """Decides which worker gets which piece, or refuses the layout."""
        return HybridPlan(self, model, optimizers, workers, seed)

    def mode(self, workers: int, servers: int = 0) -> Mode:
        return Mode(servers=False, ranks=workers * self.cuts(workers))

    def backend(self, context: Context) -> Backend:
        return ShardedBackend(context) if self.cuts(context.cluster.num_workers) else AllReduceBackend(context)
