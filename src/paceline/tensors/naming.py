"""Finds a model's tensors, and the names that its own state dict gives them."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from paceline.tensors import tree

EXTRA_STATE = "_extra_state"
Owner = tuple[nn.Module, str]
"""A module, and the attribute under which it has a tensor."""


@dataclass
class Registered:
    """One parameter or buffer of one module. A tied tensor has several."""

    name: str
    """In the state dict. One that is not there goes by its `path`."""
    path: str
    """Through the tree of modules, where wrappers add levels."""
    owner: Owner
    tensor: Tensor


@dataclass
class Survey:
    """What `survey` has found."""

    parameters: list[Registered]
    buffers: list[Registered]
    unsaved: list[Registered]
    """The buffers that the state dict leaves out."""
    with_extra_state: dict[str, nn.Module]
    """By the key of that state."""
    computed: list[str]
    """Keys that the model's own code has added to its state dict."""
    modules: dict[str, nn.Module]
    """By the part of a tensor's name before its last dot."""
    paths: dict[str, str]
    """For each path that is not a name, the name."""
    all_modules: list[nn.Module]


def own_name(name: str) -> str:
    """A tensor's name without the level that `torch.compile` adds."""
    return name.replace("_orig_mod.", "")


def survey(model: nn.Module) -> Survey:
    """Matches the state dict's keys with the modules' tensors: by path, else by identity, else without wrappers."""
    modules = [(own_name(f"{path}.").lstrip("."), m) for path, m in model.named_modules(remove_duplicate=False)]
    parameters = list(_registered(modules, "named_parameters"))
    buffers = list(_registered(modules, "named_buffers"))
    extra = {
        f"{prefix}{EXTRA_STATE}": module
        for prefix, module in modules
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }
    state = model.state_dict(keep_vars=True)
    keys = {own_name(key): key for key in state}
    tensors: dict[str, Any] = {each.path: each.tensor for each in parameters + buffers} | dict.fromkeys(extra)
    spare = {name: state[key] for name, key in keys.items() if name not in tensors}
    paths = _match({path: tensor for path, tensor in tensors.items() if path not in keys}, spare)
    for each in parameters + buffers:
        each.name = paths.get(each.path, each.path)
    is_all_there = all(each.name in keys for each in parameters)
    by_prefix = {_unwrapped(prefix).rstrip("."): module for prefix, module in modules}
    by_prefix |= {prefix.rstrip("."): module for prefix, module in modules if _unwrapped(prefix) != prefix}
    by_prefix |= {each.name.rpartition(".")[0]: each.owner[0] for each in parameters + buffers}
    return Survey(
        parameters,
        [each for each in buffers if each.name in keys],
        [each for each in buffers if each.name not in keys],
        {paths.get(path, path): module for path, module in extra.items()},
        [keys[name] for name in spare] if is_all_there else [],  # Otherwise they may be converted parameters.
        by_prefix,
        paths,
        [module for _, module in modules],
    )


def _registered(modules: list[tuple[str, nn.Module]], lister: str) -> Iterator[Registered]:
    for prefix, module in modules:
        for attribute, tensor in getattr(module, lister)(recurse=False, remove_duplicate=False):
            yield Registered(prefix + attribute, prefix + attribute, (module, attribute), tensor)


def _match(unnamed: dict[str, Any], spare: dict[str, Any]) -> dict[str, str]:
    """A name for as many paths as possible. It takes those names out of `spare`."""
    by_identity: dict[Hashable, list[str]] = {}
    for name, value in spare.items():
        by_identity.setdefault(_identity(value), []).append(name)
    names = {}
    for path, tensor in unnamed.items():
        same = [name for name in by_identity.get(_identity(tensor), ()) if name in spare and tensor is not None]
        if name := _unwrapped(path) if _unwrapped(path) in spare else next(iter(same), ""):
            names[path] = name
            del spare[name]
    return names


def _identity(value: Any) -> Hashable:
    is_dense = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_meta
    return tree.identity(value) if is_dense else id(value)


def _unwrapped(path: str) -> str:
    """Wrappers keep their module under a private name."""
    *levels, last = path.split(".")
    return ".".join([*(level for level in levels if not level.startswith("_")), last])
