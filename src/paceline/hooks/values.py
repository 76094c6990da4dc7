"""The numbers that hooks report: the script's own values, and scores made flat."""

import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from paceline.errors import UsageError
from paceline.hooks.base import HookSession

Values = Mapping[str, Callable[[HookSession], Any]] | Callable[[HookSession], Mapping[str, Any]]

_LONGEST_VECTOR = 100
"""A longer one is a curve, and not a score for each class."""


class OwnValues:
    """The `values` of `Log` and `Summaries`: a dict of functions of the session, or one that returns a dict."""

    def __init__(self, values: Values | None) -> None:
        self._values = {} if values is None else values
        if isinstance(self._values, Mapping):
            for name, function in self._values.items():
                _check_function(f"values[{name!r}]", function)
        else:
            _check_function("values", self._values)

    def read(self, session: HookSession) -> dict[str, Any]:
        """Calls the functions. A tensor with no dimensions becomes a number."""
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
