"""A model's outputs as plain data: chosen by key, taken apart by rows, and stored in a folder's parts."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor

from paceline.data import batch
from paceline.data.nesting import children, is_column, leaves, map_leaves, rows
from paceline.errors import PacelineWarning, UsageError

Batches = list[tuple[Any, int]]
"""Outputs, each with its number of examples."""
_ABOUT = "paceline.batches"
_PLAIN = (Tensor, np.ndarray, np.generic, str, bytes, int, float, type(None))


def plain(outputs: Any, keys: Sequence[str] | None, size: int) -> Any:
    """On the CPU and in plain containers, so that they are the same whether or not they have travelled."""
    if keys is not None:
        if not isinstance(outputs, Mapping):
            raise UsageError(
                f"keys picks from a dict of outputs, and this model gives a {type(outputs).__name__}. "
                "Leave keys out, or pass an `fn` that returns a dict."
            )
        if unknown := [key for key in keys if key not in outputs]:
            raise UsageError(f"The outputs have no key {unknown[0]!r}. Use some of {', '.join(map(str, outputs))}.")
        outputs = {key: outputs[key] for key in keys}
    outputs = _plain(outputs)
    if not any(rows(leaf) == size or _is_time_major(leaf, size) for leaf in leaves(outputs)):
        raise UsageError(
            f"Nothing in the outputs for a batch of {size} has a row for each example. Pass an `fn` that gives one."
        )
    return outputs


def _plain(node: Any) -> Any:
    if isinstance(node, Mapping):
        return {key: _plain(value) for key, value in node.items()}
    if (inside := children(node)) is not None:
        return (list if isinstance(node, list) else tuple)(map(_plain, inside))
    if not (isinstance(node, _PLAIN) or is_column(node)):
        raise UsageError(f"The outputs hold a {type(node).__name__}, which is not data. Leave it out, by keys or fn.")
    if isinstance(node, Tensor) and node.is_nested:
        raise UsageError("The outputs hold a nested tensor, which cannot be stored or sent. Pad it in an `fn`.")
    return node.detach().cpu() if isinstance(node, Tensor) else node


def examples(outputs: Any, size: int) -> Iterator[Any]:
    """What has no row for each example comes whole with every one."""
    if type(outputs) is list and len(outputs) == size and not all(rows(leaf) == size for leaf in leaves(outputs)):
        yield from outputs  # One item for each example, such as a detector's boxes.
        return
    if not any(rows(leaf) == size for leaf in leaves(outputs)):
        outputs = map_leaves(lambda leaf: leaf.swapaxes(0, 1) if _is_time_major(leaf, size) else leaf, outputs)
    if any(rows(leaf) not in (None, size) and _is_time_major(leaf, size) for leaf in leaves(outputs)):
        warnings.warn(
            "An output seems to have its examples on the second axis, and others on the first, so it comes whole with "
            "every example. Transpose it in an `fn`, or pass single_examples=False.",
            PacelineWarning,
            stacklevel=2,
        )
    for row in range(size):
        yield map_leaves(lambda leaf: leaf[row] if rows(leaf) == size else leaf, outputs)  # noqa: B023


def _is_time_major(leaf: Any, size: int) -> bool:
    return isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 1 and leaf.shape[1] == size


def to_part(batches: Batches) -> dict[str, Any]:
    """As a flat dict: the batches joined where their shapes agree, else each under its number."""
    if not batches:  # of an empty file
        return {_ABOUT: (False, [])}
    first = batches[0][0]
    forms = {repr(map_leaves(lambda leaf: _form(leaf, size), outputs)) for outputs, size in batches}  # noqa: B023
    joined = len(forms) == 1 and all(_form(leaf, batches[0][1]) for leaf in leaves(first))
    part: dict[str, Any] = {}
    for number, outputs in enumerate([batch.join([o for o, _ in batches])] if joined else [o for o, _ in batches]):
        named = outputs if _is_named(outputs) else {"output": outputs}
        part |= named if joined else {f"{number}/{key}": value for key, value in named.items()}
    return part | {_ABOUT: (joined, [(size, _is_named(outputs)) for outputs, size in batches])}


def from_part(part: dict[str, Any]) -> Batches:
    """The batches in a part's file."""
    joined, about = part.pop(_ABOUT)
    stops = list(accumulate(size for size, _ in about))
    batches = []
    for number, ((size, is_named), stop) in enumerate(zip(about, stops, strict=True)):
        if joined:
            named = batch.cut(part, stop - size, stop, stops[-1])
        else:
            named = {key.partition("/")[2]: value for key, value in part.items() if key.startswith(f"{number}/")}
        batches.append((named if is_named else named["output"], size))
    return batches


def _is_named(outputs: Any) -> bool:
    return isinstance(outputs, dict) and all(isinstance(key, str) for key in outputs)


def _form(leaf: Any, size: int) -> str:
    """Empty for what cannot be joined by rows."""
    if rows(leaf) != size:
        return ""
    return f"{leaf.dtype} {leaf.shape[1:]}" if isinstance(leaf, Tensor | np.ndarray) else type(leaf).__name__
