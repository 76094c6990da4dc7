"""Checks the arguments of a warm start when it is made, and matches them against names."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from paceline.errors import UsageError
from paceline.tensors.naming import own_name

Pattern = str | re.Pattern[str]
Patterns = Pattern | Iterable[Pattern]
AxisOrder = tuple[int, ...]


def patterns(option: str, given: Any) -> list[re.Pattern[str]]:
    """Compiles one pattern or several. `option` names the argument in errors."""
    if given is None:
        return []
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    return [_pattern(option, one) for one in (given if several else [given])]


def _pattern(option: str, given: Any) -> re.Pattern[str]:
    example = r"such as r'encoder\..*'"
    if isinstance(given, re.Pattern):
        return given
    if not isinstance(given, str):
        raise UsageError(f"WarmStart's {option} has {given!r}. Use a regular expression, {example}, or a list of them.")
    try:
        return re.compile(given.strip())
    except re.error as error:
        raise UsageError(
            f"WarmStart's {option} has {given!r}, which is not a regular expression ({error}). Use one {example}."
        ) from None


def matches(pattern: re.Pattern[str], name: str) -> bool:
    """Whether it matches the whole name, or the whole name of a module that holds it: `fc1` is not `fc10`."""
    ends = [end for dot, letter in enumerate(name) if letter == "." for end in (dot, dot + 1)]
    return any(pattern.fullmatch(name, 0, end) for end in (len(name), *ends))


def renames(given: Any) -> dict[str, str]:
    """Checks the argument `rename`, and returns the source's prefix for each of the model's."""
    mapping = _mapping("rename", given, "{'encoder.': 'backbone.'}, from the model's prefixes to the source's")
    for new, old in mapping.items():
        if not isinstance(old, str):
            raise UsageError(f"WarmStart's rename maps {new!r} to {old!r}. Map it to a prefix of the source's names.")
    return {new: own_name(old.strip()) for new, old in mapping.items()}


def under(prefix: str, names: Iterable[str]) -> list[str]:
    """The names that start with `prefix`. If it is a whole name of a tensor or a module, only that one's."""
    starting = [name for name in names if name.startswith(prefix)]
    return [name for name in starting if name == prefix or name.startswith(f"{prefix}.")] or starting


def renamed(name: str, new: str, old: str) -> str:
    """`name` with its prefix `new` replaced by `old`.

    A dot on one side alone is forgiven, so `{"encoder": ""}` and `{"": "module"}` mean what they seem to.
    """
    rest = name.removeprefix(new)
    if not rest or not (rest.startswith(".") or new.endswith(".") or not new):
        return old + rest
    return old + ("" if not old or old.endswith((".", "/")) else ".") + rest.removeprefix(".")


def row_maps(given: Any) -> dict[str, Tensor]:
    """Checks the argument `rows`, and returns each list of row numbers as an int64 tensor."""
    maps = {}
    for name, rows in _mapping("rows", given, "{'embedding.weight': [0, 2, -1]}").items():
        try:
            numbers = torch.as_tensor(rows, device="cpu")
            is_valid = numbers.ndim == 1 and _has_integer_dtype(numbers) and bool((numbers.long() >= -1).all())
        except (TypeError, ValueError, RuntimeError):
            is_valid = False
        if not is_valid:
            raise UsageError(
                f"WarmStart's rows for {name!r} is not a list of row numbers. For each of the model's rows, give "
                "the number of the source's row as an integer, or -1 to keep the fresh one."
            )
        maps[name] = numbers.long()
    return maps


def _has_integer_dtype(numbers: Tensor) -> bool:
    return not (numbers.is_floating_point() or numbers.is_complex() or numbers.dtype == torch.bool)


def orders(given: Any) -> dict[re.Pattern[str], AxisOrder | None]:
    """For each pattern of `transpose`, its order of axes. None means that of a TensorFlow kernel."""
    if isinstance(given, bool):
        return {}
    if not isinstance(given, Mapping):
        return dict.fromkeys(patterns("transpose", given))
    for key, order in given.items():
        is_numbers = isinstance(order, list | tuple) and all(type(axis) is int for axis in order)
        if not is_numbers or sorted(order) != list(range(len(order))):
            raise UsageError(f"WarmStart's transpose maps {key!r} to {order!r}. Use an order of axes, such as (1, 0).")
    return {_pattern("transpose", key): tuple(order) for key, order in given.items()}


def _mapping(option: str, given: Any, example: str) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise UsageError(f"WarmStart's {option} is not a dict with names as its keys. Use one such as {example}.")
    return {own_name(key.strip()): value for key, value in given.items()}
