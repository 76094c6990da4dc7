"""A Session's arguments, and the checks that need nothing but them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn, optim

from paceline.checkpoint.warm_start import WarmStart
from paceline.cluster import Cluster
from paceline.errors import UsageError
from paceline.hooks.base import Hook
from paceline.settings import MAX_SLICES
from paceline.state import State
from paceline.step.losses import LossFunction
from paceline.storage.folder import Location
from paceline.strategies import Strategy
from paceline.timer import positive

if TYPE_CHECKING:
    from torchmetrics import Metric


class _OmittedSeed(int):
    """The 0 that a script has not written itself."""


OMITTED_SEED = _OmittedSeed(0)
OMITTED: Any = type("Omitted", (), {"__repr__": lambda _: "None"})()
"""The None that a script has not written itself."""


@dataclass(frozen=True)
class SessionOptions:
    """All but the model, as the script gave them. docs/session.md says what each means."""

    optimizer: Any = None
    loss: LossFunction | None = None
    strategy: Strategy | str | None = None
    directory: Location | None = None
    hooks: Iterable[Hook] = ()
    metrics: "Mapping[str, Metric] | None" = None
    scheduler: Any = None
    state: Mapping[str, Any] | State | None = None
    warm_start: WarmStart | Location | None = None
    checkpoint: str | int | Location | None = None
    clip_norm: float | None = None
    micro_batches: int = 1
    accumulate: int = 1
    precision: str = "fp32"
    seed: int = OMITTED_SEED
    device: torch.device | str | None = None
    cluster: Cluster | None = None
    slices: int | None = None
    states_clip_norm: bool = False
    """The script has passed `clip_norm`, if only as None."""

    @property
    def has_seed(self) -> bool:
        """The script gave one, so PyTorch's own seed plays no part in the slices' draws."""
        return self.seed is not None and not isinstance(self.seed, _OmittedSeed)

    @property
    def objects(self) -> Mapping[str, Any]:
        """`state` by name. One State may be given without a dict."""
        if not isinstance(self.state, Mapping | State | None):
            raise UsageError(f'state is a {type(self.state).__name__}. Give it a name: state={{"name": ...}}.')
        return {"state": self.state} if isinstance(self.state, State) else self.state or {}

    def check_numbers(self) -> None:
        """Refuses by name a number that cannot be meant."""
        positive("clip_norm", self.clip_norm, whole=False)
        positive("micro_batches", self.micro_batches)
        positive("accumulate", self.accumulate)
        positive("seed", self.seed, least=0)
        positive("slices", self.slices)
        if (self.slices or 0) > MAX_SLICES:
            raise UsageError(f"slices is {self.slices}. Use at most {MAX_SLICES}.")

    def listed_hooks(self) -> list[Hook]:
        """One hook may be given without a list."""
        return [self.hooks] if isinstance(self.hooks, Hook) else list(self.hooks)


def listed(value: Any) -> list[Any]:
    """For an argument that may be None, one thing or several."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def check_model(model: object, optimizers: Iterable[object]) -> None:
    """Refuses what a Session would train wrongly, or not at all."""
    if any(kind.__module__.startswith("keras.") for kind in type(model).__mro__):
        raise UsageError(
            "Session takes a PyTorch model. A Keras model would train wrongly in it (dropout off, `add_loss` terms "
            "lost, the loss's arguments reversed), so use `paceline.keras.distribute(model)`."
        )
    if not isinstance(model, nn.Module):
        raise UsageError(f"model is a {type(model).__name__}. Pass a torch.nn.Module; for several, an nn.ModuleDict.")
    if any(isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel) for module in model.modules()):
        raise UsageError(
            "The model is wrapped for data parallelism, which the Session does itself. Pass the plain model."
        )
    for optimizer in optimizers:
        if not isinstance(optimizer, optim.Optimizer):
            raise UsageError(
                f"optimizer is a {type(optimizer).__name__}. Pass a torch.optim.Optimizer, or a list of them."
            )
