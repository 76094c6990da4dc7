"""Finds what a pass has changed in the plain attributes of modules, takes that back, and repeats it elsewhere."""

import dataclasses
import operator
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline.data.nesting import children, leaves

Path = tuple[int | str, ...]
"""The number of a root, and the keys that lead from it to a container."""
SET, DELETE, EXTEND, REPLACE, WRITE = range(5)
"""An item is set or deleted, a list gets more items or other ones, or a tensor is changed in place."""
_OF_EVERY_MODULE = {*vars(nn.Module()), "forward"}
_PLAIN = (str, bytes, int, float, type(None), torch.dtype)
_DEPTH = 5
_SEARCHED_UP_TO = 256
"""Items. A longer container, such as a vocabulary, is compared but not searched."""


class Change(NamedTuple):
    """What has happened to one container, or to its item `key`."""

    path: Path
    kind: int
    key: Any = None
    value: Any = None

    @property
    def tensors(self) -> list[Tensor]:
        """Those in the new value."""
        return [leaf for leaf in leaves(self.value) if isinstance(leaf, Tensor)]

    @property
    def has_graph(self) -> bool:
        """Whether a gradient can flow through the new value. It then belongs to the one pass that made it."""
        return any(tensor.grad_fn is not None for tensor in self.tensors)

    @property
    def is_data(self) -> bool:
        """Whether another worker can be told of it."""
        return isinstance(self.key, int | str | None) and _is_data(self.value)


class Attributes:
    """A record of the modules, lists, dicts and simple objects that some roots hold, as they are now.

    A module stands for its plain attributes alone, so its children have to be roots too.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        self._copies: dict[Path, tuple[Any, Any]] = {}
        """Each container's owner, and a shallow copy."""
        self._tensors: dict[tuple[Path, Any], tuple[Tensor, int, Tensor | None]] = {}
        """Each tensor, its version, and its value if it is a single number, such as a sum of losses."""
        self._seen = {id(root) for root in roots}
        for number, root in enumerate(roots):
            self._record((number,), root, enters_objects=True)

    def changes(self, always: Collection[tuple[Path, Any]] = ()) -> list[Change]:
        """All that differs now. The items at `always` also count if they still have the same plain value."""
        found: list[Change] = []
        for path, (owner, old) in self._copies.items():
            new = _items(owner)
            if isinstance(old, list):
                found += _of_list(path, old, new)
                continue
            some = [Change(path, SET, key, value) for key, value in new.items() if old.get(key, old) is not value]
            if not isinstance(owner, dict | nn.Module):  # It may be a logger or a trainer, with a life of its own.
                some = [change for change in some if change.tensors or isinstance(old.get(change.key), Tensor)]
            found += some
            if isinstance(owner, dict):
                found += [Change(path, DELETE, key) for key in old if key not in new]
        for path, key in always:
            owner, old = self._copies.get(path, (None, ()))
            if isinstance(old, dict) and isinstance(old.get(key, old), _PLAIN) and _items(owner).get(key) is old[key]:
                found.append(Change(path, SET, key, old[key]))
        changed = {(change.path, change.key) for change in found}
        for (path, key), (tensor, version, _) in self._tensors.items():
            if version_of(tensor) != version and changed.isdisjoint([(path, key), (path, None)]):
                found.append(Change(path, WRITE, key, tensor))
        return found

    def about_tensors(self, changes: Sequence[Change]) -> list[Change]:
        """Those to lists, and to owners whose tensors changed. A flag alone may stand for hooks that were added."""
        paths = {
            change.path
            for change in changes
            if change.tensors or change.key is None or (change.path, change.key) in self._tensors
        }
        return [change for change in changes if change.path in paths]

    def undo(self, changes: Iterable[Change]) -> None:
        """Takes these back. Of the tensors that were changed in place, only single numbers are restored."""
        for path, kind, key, _ in changes:
            owner, old = self._copies[path]
            items = _items(owner)
            if kind in (EXTEND, REPLACE):
                items[:] = old
            elif isinstance(old, list) or key in old:
                items[key] = old[key]
            else:
                del items[key]
            tensor, version, number = self._tensors.get((path, key), (None, 0, None))
            if tensor is not None and number is not None and version_of(tensor) != version:
                items[key] = number if tensor.requires_grad else tensor.copy_(number)

    def _record(self, path: Path, node: Any, enters_objects: bool) -> None:
        if isinstance(node, tuple | list):
            pairs: Collection[tuple[Any, Any]] = list(enumerate(node)) if len(node) <= _SEARCHED_UP_TO else ()
        elif isinstance(node, nn.Module):
            pairs = [(key, vars(node)[key]) for key in sorted(vars(node).keys() - _OF_EVERY_MODULE)]
        elif isinstance(node, dict) or (enters_objects and hasattr(node, "__dict__") and not callable(node)):
            enters_objects &= isinstance(node, dict)
            pairs = list(_items(node).items()) if len(_items(node)) <= _SEARCHED_UP_TO else ()
        else:
            return
        if not isinstance(node, tuple):
            self._copies[path] = node, list(node) if isinstance(node, list) else dict(_items(node))
        for key, value in pairs:
            if isinstance(value, _PLAIN) or not isinstance(key, int | str):
                continue
            if isinstance(value, Tensor):
                if type(value) is Tensor and not value.is_inference() and not isinstance(node, tuple):
                    number = value.clone() if value.numel() == 1 and not value.requires_grad else None
                    self._tensors[path, key] = value, version_of(value), number
            elif id(value) not in self._seen and len(path) < _DEPTH:
                self._seen.add(id(value))
                self._record((*path, key), value, enters_objects)


def apply(roots: Sequence[Any], changes: Iterable[Change]) -> None:
    """Makes the changes to roots that are like those in which they were found."""
    for path, kind, key, value in changes:
        node: Any = roots
        for step in path:
            node = _items(node)[step]
        items = _items(node)
        if kind == SET:
            items[key] = value
        elif kind == DELETE:
            items.pop(key, None)
        elif kind == WRITE:
            items[key].copy_(value)
        else:
            items[len(items) if kind == EXTEND else 0 :] = value


def roots_of(module: nn.Module, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None) -> list[Any]:
    """Where a call of the module can leave something: the modules in it, and the lists and dicts that it is given."""
    given = [value for value in (*args, *(kwargs or {}).values()) if isinstance(value, list | dict)]
    return [*module.modules(), *given]


@contextmanager
def keeping_attributes(roots: Sequence[Any]) -> Iterator[None]:
    """Restores the attributes after the block, for a pass that must not count."""
    before = Attributes(roots)
    try:
        yield
    finally:
        before.undo(before.about_tensors(before.changes()))


def version_of(tensor: Tensor) -> int:
    """A number that rises with each change in place. Autograd goes by it too."""
    return tensor._version  # noqa: SLF001


def _items(owner: Any) -> Any:
    return owner if isinstance(owner, list | tuple | dict) else vars(owner)


def _of_list(path: Path, old: list[Any], new: list[Any]) -> list[Change]:
    """A list may be longer on one worker than on another, so changes are relative unless none of it is left."""
    is_same = list(map(operator.is_, old, new))
    if len(new) == len(old) and (any(is_same) or not old):
        return [Change(path, SET, place, new[place]) for place, same in enumerate(is_same) if not same]
    if len(new) > len(old) > 0 and all(is_same):
        return [Change(path, EXTEND, None, new[len(old) :])]
    return [Change(path, REPLACE, None, list(new))]


def _is_data(value: Any) -> bool:
    inside = children(value)
    if inside is None:
        return isinstance(value, (Tensor, list, tuple, *_PLAIN)) and not isinstance(value, nn.Parameter)
    if isinstance(value, dict) and not all(isinstance(key, _PLAIN) for key in value):
        return False
    is_rebuilt = type(value) in (dict, OrderedDict, list, tuple) or hasattr(value, "_fields")
    return (is_rebuilt or dataclasses.is_dataclass(value)) and all(map(_is_data, inside))
