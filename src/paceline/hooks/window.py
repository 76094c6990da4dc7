"""What training has done since a hook last reported it, and the script's own values."""

import inspect
import numbers
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from paceline.errors import UsageError
from paceline.session.hook import Step
from paceline.session.session import Session

Values = Mapping[str, Callable[[Session], Any]] | Callable[[Session], Mapping[str, Any]]

_LONGEST_VECTOR = 100
"""A longer one is a curve, and not a score for each class."""


class Window:
    def __init__(self) -> None:
        self.count = self.skipped = 0
        self._total = 0.0
        self._began = (time.monotonic(), 0, 0)

    def start(self, session: Session) -> dict[str, Any]:
        """Begins a new window, and gives the metrics of the one that ends."""
        self._began = (time.monotonic(), session.global_step, session.examples)
        self._total, self.count, self.skipped = 0.0, 0, 0
        return session.training_metrics(self)

    def add(self, step: Step) -> None:
        self.skipped += step.reason == "nonfinite"
        if step.applied:
            self._total, self.count = self._total + step.loss, self.count + 1

    @property
    def loss(self) -> float:
        return self._total / self.count

    def speeds(self, session: Session) -> tuple[float, float]:
        """Steps and examples a second, of all workers."""
        then, step, examples = self._began
        seconds = max(time.monotonic() - then, 1e-9)
        return max(session.global_step - step, 0) / seconds, max(session.examples - examples, 0) / seconds


class OwnValues:
    """A dict of functions of the session, or one function that returns a dict."""

    def __init__(self, values: Values | None) -> None:
        self._values = {} if values is None else values
        if isinstance(self._values, Mapping):
            for name, function in self._values.items():
                _check_function(f"values[{name!r}]", function)
        else:
            _check_function("values", self._values)

    def read(self, session: Session) -> dict[str, Any]:
        if isinstance(self._values, Mapping):
            return {name: _plain(function(session)) for name, function in self._values.items()}
        found: object = self._values(session)
        if not isinstance(found, Mapping):
            raise UsageError(f'The `values` function returned {found!r}. Return a dict, such as {{"gain": 0.5}}.')
        return {name: _plain(value) for name, value in found.items()}


def scalars(values: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    """Every number among `values`. One inside a dict or a vector is named as in "f1/2"; matrices are left out."""
    found: dict[str, float] = {}
    for name, value in values.items():
        value = _plain(value)
        if isinstance(value, Tensor | np.ndarray) and value.ndim == 1:
            value = value.tolist()
        if isinstance(value, list | tuple):
            value = dict(enumerate(value)) if len(value) <= _LONGEST_VECTOR else None
        if isinstance(value, Mapping):
            found |= scalars(value, f"{prefix}{name}/")
        elif isinstance(value, numbers.Real):
            found[f"{prefix}{name}"] = float(value)
    return found


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor | np.ndarray | np.generic) and value.ndim == 0 else value


def _check_function(what: str, function: Any) -> None:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise UsageError(
            f'{what} is not a function of the session. Write values={{"gain": lambda session: net.gain}}.'
        ) from None
    except ValueError:
        pass  # Some built-in functions have no signature.
