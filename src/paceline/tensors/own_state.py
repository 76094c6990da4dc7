"""What an optimizer keeps outside `optimizer.state`: counts in its groups, attributes, and its own state dict."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim

from paceline.tensors import tree

OWN = ("paceline", "own state")
"""Its key in an optimizer's state by parameter name."""
_SIMPLE = {bool, int, float, str, type(None)}
"""Options are read at every step, and most are of these."""
_OF_PYTORCH = ("defaults", "state", "param_groups", "_opt_called", "_warned_capturable_if_run_uncaptured")


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    """A group's hyper-parameters, as numbers where they are tensors."""
    return {
        key: value if type(value) in _SIMPLE else _plain(value)
        for key, value in group.items()
        if key not in ("params", "param_names", "tables")
    }


def set_options(group: dict[str, Any], options: dict[str, Any]) -> None:
    """The reverse of `options_of`."""
    for key, value in options.items():
        if isinstance(group.get(key), Tensor):
            group[key].copy_(torch.as_tensor(value, dtype=group[key].dtype))
        elif key not in ("fused", "foreach", "capturable"):  # These belong to the device.
            group[key] = value


def inner_optimizers(optimizer: optim.Optimizer) -> dict[str, optim.Optimizer]:
    """Those that it wraps, by attribute."""
    return {name: value for name, value in vars(optimizer).items() if isinstance(value, optim.Optimizer)}


def data_attributes(optimizer: optim.Optimizer) -> dict[str, Any]:
    """Those of its own attributes that hold only numbers and strings, alone or in containers."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in _OF_PYTORCH and not name.startswith("_optimizer_") and _is_data(value)
    }


class OwnState:
    """Steps one optimizer, to learn what the step itself changes, and saves and loads that.

    On a server the optimizer has only some of the script's groups, which had these `numbers` there.
    """

    def __init__(self, optimizer: optim.Optimizer, numbers: Sequence[int] | None = None) -> None:
        self._optimizer = optimizer
        self._numbers = numbers
        kind = type(optimizer)
        self._is_ours = kind.__module__.startswith("paceline.")
        self.is_known = self._is_ours or kind.__module__.startswith("torch.optim.")
        """Its step changes nothing but its `state` and the parameters, and draws no random numbers."""
        self._overrides = kind.state_dict is not optim.Optimizer.state_dict
        self._keys: dict[int, set[str]] = {}
        self._attributes: set[str] = set()
        self._first_containers = tree.detach(self._containers())
        """They may grow with the run, so they are compared when it is saved, and not at each step."""
        self._due: dict[str, Any] | None = None
        """Loaded, but of groups that the script has yet to add again."""

    def step(self) -> None:
        """Takes the optimizer's step."""
        optimizer = self._optimizer
        if self._due is not None:
            self._load(self._due)
            self._due = None
        if self.is_known:
            optimizer.step()
            return
        groups, attributes = [options_of(group) for group in optimizer.param_groups], self._numbers_in_attributes()
        optimizer.step()
        for (number, group), before in zip(self._groups(), groups, strict=False):
            if changed := _changed(before, options_of(group)):
                self._keys.setdefault(number, set()).update(changed)
        self._attributes |= _changed(attributes, self._numbers_in_attributes())

    def scripts_options(self, number: int, options: dict[str, Any]) -> dict[str, Any]:
        """Those of a group's options that are not the optimizer's own to set."""
        own = self._keys.get(number, ())
        return {key: value for key, value in options.items() if key not in own}

    def save(self) -> dict[str, Any]:
        """Empty for an optimizer that keeps everything in `state`. It holds live tensors."""
        if self._due is not None or self._is_ours:
            return self._due or {}
        optimizer = self._optimizer
        self._attributes |= _changed(self._first_containers, self._containers())
        groups = {number: options_of(group) for number, group in self._groups() if number in self._keys}
        saved: dict[str, dict[Any, Any]] = {
            "groups": {number: {key: groups[number][key] for key in self._keys[number]} for number in groups},
            "attributes": {name: getattr(optimizer, name) for name in self._attributes},
            "state_dict": self._rest_of_state_dict(),
        }
        if not (self.is_known or self._overrides):  # Plain PyTorch would lose these, and a worker that joins must not.
            saved["attributes"] |= {name: value for name, value in vars(optimizer).items() if _holds_tensors(value)}
            inner = inner_optimizers(optimizer).items()
            saved["inner"] = {name: o.state_dict() for name, o in inner if o.state is not optimizer.state}
        return {key: value for key, value in saved.items() if value}

    def load(self, saved: dict[str, Any]) -> None:
        """After `optimizer.state` has been loaded."""
        self._due = saved if saved or self._overrides else None
        if self._due is not None:
            with suppress(ValueError, KeyError):  # The next step tries again, and raises.
                self._load(saved)

    def _load(self, saved: dict[str, Any]) -> None:
        optimizer, groups = self._optimizer, saved.get("groups", {})
        options = [options_of(group) for group in optimizer.param_groups]
        if self._overrides or "state_dict" in saved:
            rest, live = saved.get("state_dict", {}), dict(getattr(optimizer, "state", {}))
            optimizer.load_state_dict(optimizer.state_dict() | rest)
            if "state" not in rest and live:  # PyTorch would cast it all to the parameters' type.
                optimizer.state.update(live)
        for name, state in saved.get("inner", {}).items():
            inner = getattr(optimizer, name)
            shared = inner.param_groups
            inner.load_state_dict(state)
            inner.param_groups = shared  # PyTorch makes new ones, which the wrapper would no longer share.
        for (number, group), before in zip(self._groups(), options, strict=True):
            set_options(group, before | groups.get(number, {}))  # The rates are the script's, and are loaded apart.
        self._keys |= {number: set(own) for number, own in groups.items()}
        is_complete = self._numbers is not None or all(number < len(options) for number in groups)
        device = next((p.device for group in optimizer.param_groups for p in group["params"]), None)
        for name, value in saved.get("attributes", {}).items():
            if isinstance(present := getattr(optimizer, name, None), defaultdict) and isinstance(value, dict):
                setattr(optimizer, name, defaultdict(present.default_factory, value))
            else:
                setattr(optimizer, name, _on_device(value, device))
            self._attributes.add(name)
        self._due = None if is_complete else saved

    def _rest_of_state_dict(self) -> dict[str, Any]:
        """Without what is saved by parameter name, so that a checkpoint resumes on any layout."""
        optimizer = self._optimizer
        live = getattr(optimizer, "state", {})
        grouped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if not self._overrides and not all(id(key) in grouped for key in live if isinstance(key, Tensor)):
            return {}  # PyTorch's `state_dict` would raise until the script has added its groups again.
        rest = dict(optimizer.state_dict())
        states, groups = rest.get("state"), rest.get("param_groups")
        if isinstance(states, dict) and len(states) == len(live) and all(map(_is_same, states.values(), live.values())):
            del rest["state"]
        if isinstance(groups, list) and [set(group) for group in groups] == list(map(set, optimizer.param_groups)):
            del rest["param_groups"]
        return rest

    def _groups(self) -> Iterator[tuple[int, dict[str, Any]]]:
        groups = self._optimizer.param_groups
        return zip(self._numbers or range(len(groups)), groups, strict=True)

    def _containers(self) -> dict[str, Any]:
        attributes = {} if self.is_known else data_attributes(self._optimizer)
        return {name: value for name, value in attributes.items() if type(value) not in _SIMPLE}

    def _numbers_in_attributes(self) -> dict[str, Any]:
        attributes = vars(self._optimizer).items()
        return {name: value for name, value in attributes if type(value) in _SIMPLE and name != "_opt_called"}


def joined(shards: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One optimizer's own state, from those of its shards, each of which has counted for its own groups."""
    groups = {number: own for saved in shards for number, own in saved.get("groups", {}).items()}
    return {key: value for saved in shards for key, value in saved.items()} | ({"groups": groups} if groups else {})


def _is_same(a: Any, b: Any) -> bool:
    return a is b or tree.same(a, b)


def _changed(before: dict[str, Any], now: dict[str, Any]) -> set[str]:
    return {key for key, value in now.items() if key not in before or not tree.same(before[key], value)}


def _is_data(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind in (dict, defaultdict, OrderedDict, Counter):
        return _is_data(list(value.items()), depth)
    if kind in (list, tuple, set, deque):
        return depth < 8 and all(type(item) in _SIMPLE or _is_data(item, depth + 1) for item in value)
    if kind is np.ndarray or isinstance(value, np.generic):
        return not value.dtype.hasobject
    return kind in _SIMPLE or (depth > 0 and kind is Tensor and not value.ndim)


def _holds_tensors(value: Any) -> bool:
    if type(value) is list:
        return bool(value) and all(map(_holds_tensors, value))
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)


def _on_device(value: Any, device: torch.device | None) -> Any:
    if type(value) is list:
        return [_on_device(item, device) for item in value]
    return value.to(device) if isinstance(value, Tensor) else value


def _plain(value: Any) -> Any:
    if type(value) is tuple:
        return tuple([_plain(item) for item in value])
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
