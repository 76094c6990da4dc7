"""Describes a model's modules by class and settings, without what may differ between healthy workers.

It reads attributes, and neither a `repr`, which may hold addresses, nor any tensor.
"""

import inspect
import numbers
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType
from typing import Any
from weakref import WeakValueDictionary

from torch import nn

from paceline.protocol.program import ModuleSettings

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
"""How `torch.compile` and `checkpoint_wrapper` hold a module, whose result they do not change."""
_LIBRARIES = ("torch.nn.", "keras.")
_ACTIVATIONS = re.compile(r"torch|torch\.nn\.functional|torch\._C\._nn|keras\.src\.activations\..*")
_NO_SETTINGS = {"self", "inplace", "name", "seed", "device", "bin_boundaries", "salt", "scale", "offset"}
"""The last four are Keras's preprocessing, which has a check of its own."""
_OF_ONE_WORKER = re.compile(
    r"rank|world|worker|chief|master|device|gpu|cuda|seed|host|path|folder|verbose|debug|checkpoint|compile|eager"
    r"|(^|_)(index|id|pid|port|dir|file|name|time|main|log|training|built|inplace|function)($|_)",
    re.IGNORECASE,
)
_WORD = re.compile(r"(?!(cpu|cuda|mps|xpu)$)[\w-]{0,40}", re.ASCII)
_LONGEST_LIST = 8
_trained: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""By `id`, the modules that a session of this process has trained."""


def named_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, Any]]:
    """As the method, but without the wrappers that one worker may have and another lack."""
    for path, each in module.named_modules(prefix=name):
        if not any(child in _WRAPPED for child, _ in each.named_children()):
            yield ".".join(part for part in path.split(".") if part not in _WRAPPED), each


def describe(modules: Iterable[tuple[str, Any]], trains: bool) -> tuple[dict[str, ModuleSettings], bool]:
    """Also says whether an earlier session has trained any. Their attributes may be counters then, and are left out."""
    named = dict(modules)
    has_trained = any(id(module) in _trained for module in named.values())
    described = {name: _describe(module, not has_trained) for name, module in named.items()}
    if len(named) > 1 and (top := described.get("")):  # Two scripts may have two names for one model.
        described[""] = ModuleSettings("model", top.settings, top.attributes)
    if trains:
        _trained.update({id(module): module for module in named.values()})
    return described, has_trained


def _describe(module: Any, with_attributes: bool) -> ModuleSettings:
    kind: type = type(module)
    arguments = _library_arguments(kind)
    is_users = not kind.__module__.startswith((*_LIBRARIES, "paceline."))
    settings, attributes = {}, {}
    for name, value in vars(module).items():
        if name[0] == "_":
            continue
        if name in arguments:
            if text := _plain(value):
                settings[name] = text
        elif is_users and value is not None and _may_matter(kind, name) and (text := _plain(value)):
            if callable(value) and _ACTIVATIONS.fullmatch(value.__module__ or ""):
                settings[name] = text
            if with_attributes:
                attributes[name] = text
    return ModuleSettings(kind.__name__, settings, attributes)


@lru_cache(1024)
def _library_arguments(kind: type) -> frozenset[str]:
    """PyTorch and Keras keep a constructor's arguments in attributes of the same names."""
    bases = (base for base in kind.__mro__ if base.__module__.startswith(_LIBRARIES) and "__init__" in vars(base))
    names = {name for base in bases for name in inspect.signature(vars(base)["__init__"]).parameters}
    return frozenset(names - _NO_SETTINGS)


@lru_cache(4096)
def _may_matter(kind: type, name: str) -> bool:
    """A replaced method does not, as when `forward` is compiled."""
    return not (_OF_ONE_WORKER.search(name) or callable(getattr(kind, name, None)))


def _plain(value: object, may_nest: bool = True) -> str:
    """Empty unless it is None, a number, a word, a function, or a short list of those."""
    if value is None or isinstance(value, bool):
        return str(value)
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real):
        return f"{float(value):.12g}"
    if isinstance(value, str):
        return f"'{value}'" if _WORD.fullmatch(value) else ""
    if isinstance(value, FunctionType | BuiltinFunctionType):
        return value.__name__
    if may_nest and isinstance(value, tuple | list) and len(value) <= _LONGEST_LIST:
        items = [_plain(item, may_nest=False) for item in value]
        return f"({', '.join(items)})" if all(items) else ""
    return ""
