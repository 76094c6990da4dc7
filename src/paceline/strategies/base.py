"""What a session asks of a strategy."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, ClassVar

import torch

from paceline.cluster import Cluster
from paceline.coordinator.link import Link
from paceline.hybrid.plan import Plan
from paceline.protocol import messages as m
from paceline.protocol.options import check_option
from paceline.settings import Settings
from paceline.tensors.compression import Traffic
from paceline.tensors.replica import Replica, SharedState

if TYPE_CHECKING:
    from paceline.hybrid.runner import Runner


@dataclasses.dataclass(frozen=True)
class Context:
    replica: Replica
    link: Link
    cluster: Cluster
    settings: Settings
    device: torch.device
    session: int
    plan: Plan | None = None


class Unavailable(Exception):
    """The shared state cannot be reached now. Go to a boundary, where the coordinator sorts it out."""


class Engine(ABC):
    """Moves gradients and weights for one session on one worker."""

    runner: "Runner | None" = None
    """Runs the model, if this worker cannot do that alone."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.replica, self.link = context.replica, context.link
        self.shared = self.replica
        """This worker's copy of the shared model: its own model, unless that has weights of its own."""
        self.at_home: Callable[[str], str] = str
        """A path in the directory, as the coordinator names it."""
        self._traffic = Traffic()

    @property
    def traffic(self) -> tuple[int, int]:
        """The bytes of tensors that it has sent, and what they would have been without compression."""
        return self._traffic.sent, self._traffic.uncompressed

    def overlapping(self, optimizers: tuple[int, ...], weight: float) -> AbstractContextManager[None]:
        """Around an update's last backward pass, after which the gradients are a mean over `weight`."""
        return nullcontext()

    @abstractmethod
    def exchange(self, ready: m.Ready) -> m.Decision:
        """Offers the replica's gradients. If they are applied, the replica then holds the new weights."""

    @abstractmethod
    def refresh(self) -> None:
        """Brings the replica up to date with the shared model, if that lives elsewhere."""

    @abstractmethod
    def found(self, state: SharedState | None) -> None:
        """Makes `state`, or the replica's own, the shared state."""

    @abstractmethod
    def snapshot(self, with_optimizers: bool) -> SharedState:
        """A copy of the shared state, at the Freeze that was just answered."""

    def expect_snapshot(self) -> None:
        """One with the optimizers' state will be wanted in a few seconds."""
        self.replica.expect_export()

    def snapshot_later(self, with_optimizers: bool) -> Callable[[], SharedState]:
        """Leaves to another thread whatever part of that need not hold training up."""
        snapshot = self.snapshot(with_optimizers)
        return lambda: snapshot

    def export(self, with_optimizers: bool, copy: bool = True) -> SharedState:
        """The shared state as this worker has it."""
        return self.replica.export(with_optimizers, copy)

    def weights(self) -> SharedState:
        """A copy of the shared model's weights, in lockstep."""
        return self.shared.export(with_optimizers=False)

    def digest(self) -> str | None:
        """Of the shared model's weights, if the replica does not have them all."""
        return None

    def conclude(self, state: SharedState) -> None:  # noqa: B027
        """On the chief, with the session's final state."""

    @property
    def is_final(self) -> bool:
        """The chief's `conclude` has put the final state into this replica."""
        return False

    def drawing(self) -> str:
        return ""

    def overwrite(self, state: SharedState) -> None:
        """Puts a snapshot into the replica."""
        self.replica.load(state)

    def show(self, snapshot: SharedState | None) -> None:
        """Puts the shared model into the replica, to be evaluated. In lockstep that takes no snapshot."""
        if snapshot is not None:
            self.overwrite(snapshot)

    def hide(self) -> None:  # noqa: B027
        """Gives the replica back the weights of its own that `show` replaced."""

    @abstractmethod
    def homes(self) -> dict[str, list[str]]:
        """Where each parameter lives."""

    @abstractmethod
    def close(self) -> None: ...

    def sit_out(self, reduce: m.Reduce) -> None:
        """Follows an update that this worker has no gradient for."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Strategy(ABC):
    name: ClassVar[str]

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, check_option(self.name, field.name, getattr(self, field.name)))

    def __str__(self) -> str:
        values = [(field, getattr(self, field.name)) for field in dataclasses.fields(self)]
        options = ",".join(f"{field.name}={value}" for field, value in values if value != field.default)
        return f"{self.name}:{options}" if options else self.name

    @abstractmethod
    def mode(self, workers: int, servers: int = 0) -> m.Mode: ...

    @abstractmethod
    def engine(self, context: Context) -> Engine: ...


@dataclasses.dataclass(frozen=True)
class Exchanging(Strategy):
    """One that sends gradients or weights."""

    compression: str | None = dataclasses.field(default=None, kw_only=True)
    """`"zstd"`, which loses nothing; or `"fp16"`, `"bf16"`, `"int8"` or `"topk=0.01"`."""
