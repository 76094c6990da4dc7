"""Takes nested batches apart and puts them together again, keeping the containers' types."""

import copy
import dataclasses
import operator
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from paceline.arrow import is_arrow
from paceline.jagged import Jagged


def is_column(node: Any) -> bool:
    """Whether a list or tuple holds one plain value per example: strings, numbers, or lists of numbers."""
    if type(node) not in (list, tuple) or not node:
        return False
    if isinstance(node[0], (str, bytes)):  # default_collate makes tuples of these
        return all(isinstance(item, (str, bytes)) for item in node)
    return type(node) is list and not isinstance(node[0], Tensor) and _holds_numbers(node)


def _holds_numbers(node: Any) -> bool:
    if type(node) is list:
        return all(map(_holds_numbers, node))
    return isinstance(node, (int, float, np.number))


def children(node: Any) -> Sequence[Any] | None:
    """What a container holds, or None for a leaf. A column is a leaf."""
    if type(node) is tuple and node and type(node[0]) is Tensor:  # Most batches.
        return node
    if isinstance(node, (Tensor, np.ndarray)):
        return None
    if isinstance(node, (tuple, list)):
        return None if isinstance(node, PackedSequence) or is_column(node) else node
    if isinstance(node, Mapping):
        return list(node.values())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [getattr(node, field.name) for field in dataclasses.fields(node)]
    return None


def rebuild(node: Any, values: list[Any]) -> Any:
    """A container like `node` that holds `values`."""
    if isinstance(node, (tuple, list)):
        kind: Any = type(node)
        return kind(*values) if hasattr(node, "_fields") else kind(values)
    if isinstance(node, Mapping):
        return _rebuild_mapping(node, dict(zip(node, values, strict=True)))
    rebuilt = copy.copy(node)
    for field, value in zip(dataclasses.fields(node), values, strict=True):
        object.__setattr__(rebuilt, field.name, value)  # the dataclass may be frozen
    return rebuilt


def _rebuild_mapping(node: Any, items: dict[Any, Any]) -> Any:
    if type(node) is dict:
        return items
    # A shallow copy of any other mapping might share its storage with the original.
    if isinstance(node, (dict, UserDict)):
        rebuilt = copy.copy(node)
        for key, value in items.items():
            rebuilt[key] = value
        return rebuilt
    try:
        return type(node)(items)
    except TypeError:
        return items


def map_leaves(change: Callable[[Any], Any], node: Any) -> Any:
    """`node` with `change` applied to each leaf; the very same object if no leaf changes."""
    old = children(node)
    if old is None:
        return change(node)
    new = [change(child) if type(child) is Tensor else map_leaves(change, child) for child in old]
    return node if all(map(operator.is_, old, new)) else rebuild(node, new)


def leaves(node: Any) -> Iterator[Any]:
    """Everything in a nested batch that is not a container, depth first."""
    inside = children(node)
    if inside is None:
        yield node
    else:
        for child in inside:
            yield from leaves(child)


def rows(leaf: Any) -> int | None:
    """The length of a leaf's batch axis, or None if it has none."""
    if isinstance(leaf, Tensor):
        return leaf.size(0) if leaf.ndim else None  # A nested tensor may have no `shape`.
    if isinstance(leaf, np.ndarray):
        return leaf.shape[0] if leaf.ndim else None
    return len(leaf) if type(leaf) in (list, tuple) or isinstance(leaf, Jagged) or is_arrow(leaf) else None
