"""How a framework other than plain PyTorch plugs into a session."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from paceline.session.structure import named_modules
from paceline.step.executor import Executor
from paceline.step.metrics import Meter
from paceline.worker.generators import FrameworkGenerators


@dataclass(frozen=True)
class Framework:
    """By default, PyTorch."""

    executor: Callable[..., Executor] = Executor
    """Takes the arguments of `Executor`."""
    meter: type[Meter] = Meter
    around_hooks: Callable[[str, tuple[object, ...]], AbstractContextManager[None]] = lambda *_: nullcontext()
    """Takes a hook method's name and its arguments."""
    generators: FrameworkGenerators = field(default_factory=FrameworkGenerators)
    modules: Callable[[Any], Iterable[tuple[str, Any]]] = named_modules
    """Takes the session's model, and gives the parts that workers compare, with their names."""
