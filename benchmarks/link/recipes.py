"""The entries of the slow-link suite with their settings: the one table to tune."""

from dataclasses import dataclass

ROUND_TRIP = 0.020
BITS_PER_SECOND = 100e6
TARGET = 0.87
WIDTHS = (784, 256, 128, 10)


@dataclass(frozen=True)
class Recipe:
    method: str
    """A `--strategy` of Paceline, or one of PyTorch's: `ddp`, `powersgd:rank=R` or `post-local:period=P`."""
    batch: int
    """Examples per worker and step."""
    rate: float
    """Adam's, constant."""
    cap: float
    """Seconds of training after which the entry has failed to reach the target."""
    server: bool = False
    """Whether it has a server, on a third host."""

    @property
    def kind(self) -> str:
        return self.method.partition(":")[0]

    @property
    def is_peer(self) -> bool:
        return self.kind in ("ddp", "powersgd", "post-local")


# Whoever crosses the link at every step does best with few, large steps.
_EVERY_STEP = {"batch": 1024, "rate": 1e-2, "cap": 60.0}
_LOCAL = {"batch": 256, "rate": 2e-3, "cap": 25.0}
_RARE = _LOCAL | {"rate": 3e-3}

RECIPES = {
    "ddp": Recipe("ddp", **_EVERY_STEP),
    "ddp-small": Recipe("ddp", **_LOCAL | {"cap": 90.0}),  # The local entries' settings, not its own best.
    "powersgd": Recipe("powersgd:rank=8", **_EVERY_STEP),
    "post-local": Recipe("post-local:period=50", **_LOCAL),
    "post-local-100": Recipe("post-local:period=100", **_RARE),
    "allreduce": Recipe("allreduce", **_EVERY_STEP),
    "allreduce-int8": Recipe("allreduce:compression=int8", **_EVERY_STEP),
    "sync": Recipe("sync", **_EVERY_STEP, server=True),
    "sync-zstd": Recipe("sync:compression=zstd", **_EVERY_STEP, server=True),
    "average": Recipe("average:interval_steps=50", **_LOCAL),
    "average-fp16": Recipe("average:interval_steps=50,compression=fp16", **_LOCAL),
    "average-bf16": Recipe("average:interval_steps=50,compression=bf16", **_LOCAL),
    "average-int8": Recipe("average:interval_steps=50,compression=int8", **_LOCAL),
    "average-100": Recipe("average:interval_steps=100,compression=int8", **_RARE),
    "diloco-100": Recipe("diloco:interval_steps=100,outer_momentum=0.5,compression=int8", **_RARE),
    "diloco": Recipe("diloco:interval_steps=50", **_LOCAL),
    "diloco-int8": Recipe("diloco:interval_steps=50,compression=int8", **_LOCAL),
    "diloco-topk": Recipe("diloco:interval_steps=50,compression=topk=0.05", **_LOCAL),
    "elastic": Recipe("elastic:communication_period=50,moving_rate=0.45", **_LOCAL, server=True),
    "agn": Recipe("agn:communication_period=4", batch=256, rate=3e-3, cap=60.0, server=True),
}
