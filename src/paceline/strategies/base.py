"""What a strategy is: a Mode for the coordinator, and a Backend for the worker."""

import dataclasses
from abc import ABC, abstractmethod
from typing import ClassVar

from paceline.backends.base import Backend, Context
from paceline.protocol.options import check_option, has_option
from paceline.protocol.spec import Mode


@dataclasses.dataclass(frozen=True)
class Strategy(ABC):
    """Its fields are its options. Those that `paceline.protocol.options` lists are checked, and may be text."""

    name: ClassVar[str]

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            owner = "allreduce" if field.name == "compression" and not has_option(self.name, field.name) else self.name
            if has_option(owner, field.name):
                object.__setattr__(self, field.name, check_option(owner, field.name, getattr(self, field.name)))

    def __str__(self) -> str:
        values = [(field, getattr(self, field.name)) for field in dataclasses.fields(self)]
        options = ",".join(f"{field.name}={value}" for field, value in values if value != field.default)
        return f"{self.name}:{options}" if options else self.name

    @abstractmethod
    def mode(self, workers: int, servers: int = 0) -> Mode:
        """Says how updates are made in a job of this size."""

    @abstractmethod
    def backend(self, context: Context) -> Backend:
        """Builds what moves this worker's gradients."""

    def engine(self, context: Context) -> Backend:
        """The same as `backend`, for programs that call it by this name. Override `backend`."""
        return self.backend(context)


@dataclasses.dataclass(frozen=True)
class Exchanging(Strategy):
    """One that sends gradients or weights."""

    compression: str | None = dataclasses.field(default=None, kw_only=True)
    """`"zstd"`, which loses nothing; or `"fp16"`, `"bf16"`, `"int8"`, `"int4"` or `"topk=0.01"`."""
