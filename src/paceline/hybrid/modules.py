"""Finds the modules that a layout names, and changes what their calls do until that is undone."""

import difflib
from collections.abc import Callable, Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial, update_wrapper
from typing import Any, NoReturn

from torch import nn

from paceline.errors import UsageError
from paceline.hybrid.compiled import is_compiled, outside_graphs, uncompiled, untraced
from paceline.tensors.naming import own_name

Named = dict[str, nn.Module]
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def label(pattern: object) -> str:
    """A pattern of module names or classes, as messages show it."""
    return pattern if isinstance(pattern, str) else getattr(pattern, "__name__", type(pattern).__name__)


def matching(model: nn.Module, patterns: Sequence[object], option: str) -> Named:
    """The outermost modules that match, in the model's order."""
    everything = {name: module for name, module in model.named_modules() if not name.endswith("_orig_mod")}
    found: set[str] = set()
    for pattern in patterns:
        names = {name for name, module in everything.items() if name and _matches(pattern, name, module)}
        if not names:
            known = [*filter(None, everything), *sorted({type(module).__name__ for module in everything.values()})]
            ending = [name for name in everything if name.lower().endswith(f".{label(pattern).lower()}")]
            near = ending or difflib.get_close_matches(label(pattern), known, cutoff=0.5) or list(blocks(model))
            raise UsageError(
                f"{option} has {label(pattern)!r}, which matches no module inside the model. Use names from "
                f"model.named_modules(), where * stands for any text, or class names: {', '.join(near[:6])}."
            )
        found |= names
    return {name: module for name, module in everything.items() if name in found and not found & set(parents(name))}


def _matches(pattern: object, name: str, module: nn.Module) -> bool:
    if isinstance(pattern, str):
        return fnmatchcase(own_name(name), own_name(pattern)) or pattern == type(uncompiled(module)).__name__
    return (
        isinstance(uncompiled(module), pattern)
        if isinstance(pattern, type)
        else pattern in (module, uncompiled(module))
    )


def compiled_parts(model: nn.Module) -> Named:
    """The outermost compiled modules inside the model. Each is a block, or a part of one."""
    outermost = {inner for child in model.children() for inner in outside_graphs(child) if is_compiled(inner)}
    return {name: module for name, module in model.named_modules() if module in outermost and is_called(module)}


def widened(named: Named, compiled: Named) -> Named:
    """With each module that is inside a compiled one replaced by that, so that its graph stays in one piece."""
    names = (next((parent for parent in parents(name) if parent in compiled), name) for name in named)
    return {name: (named | compiled)[name] for name in names}


def parents(name: str) -> list[str]:
    """The names of the modules around this one, outermost first, without the model itself."""
    return [name[:end] for end, letter in enumerate(name) if letter == "."]


def is_called(module: nn.Module) -> bool:
    """Whether it has a forward pass, which a list of modules does not."""
    return type(uncompiled(module)).forward is not nn.Module.forward


def callable_parts(named: Named) -> Named:
    """With each list of modules replaced by its items."""
    parts: Named = {}
    for name, module in named.items():
        parts |= {name: module} if is_called(module) else callable_parts(dict(_children(name, module)))
    return parts


def blocks(model: nn.Module, whole: Collection[str] = (), opened: Collection[str] = ()) -> Named:
    """The model as a flat list of parts: each layer of a stack, and the modules around the stacks.

    The modules in `whole` are not taken apart, and those in `opened` are.
    """
    found: dict[nn.Module, str] = {}

    def visit(path: str, parent: nn.Module) -> None:
        kinds = [type(uncompiled(child)) for child in parent.children()]
        for name, child in _children(path, parent):
            is_layer = isinstance(parent, CONTAINERS) and kinds.count(type(uncompiled(child))) > 1
            is_made_of_blocks = _is_wrapper(child) or (_has_stack(child) and not is_layer)
            # Its backward pass calls what is inside it again, which a stage could not tell from a new pass.
            is_checkpointed = type(child).__name__ == "CheckpointWrapper"
            if name not in whole and (name in opened or (is_made_of_blocks and not is_checkpointed)):
                visit(name, child)
            else:
                found.setdefault(child, name)

    visit("", model)
    return {name: module for module, name in found.items()}


def _children(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((f"{path}.{name}".lstrip("."), child) for name, child in module.named_children())


def _is_wrapper(module: nn.Module) -> bool:
    children = list(module.children())
    only_a_stack = len(children) == 1 and isinstance(children[0], CONTAINERS)
    return isinstance(module, CONTAINERS) or only_a_stack or (bool(children) and not is_called(module))


def _has_stack(module: nn.Module) -> bool:
    return any(isinstance(inner, CONTAINERS) for inner in module.modules())


def has_weights(module: nn.Module) -> bool:
    """Whether it or any module inside it has a parameter."""
    return next(module.parameters(), None) is not None


class Uncopyable:
    """A base for the objects that a cut model's modules refer to, so that copying the model raises UsageError."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise UsageError("The model is cut across workers, so it cannot be copied or pickled. Use its state_dict().")


class Overrides:
    """Temporary attributes of module instances, and what they hide. Classes, parameters and hooks stay as they are."""

    def __init__(self) -> None:
        self._hidden: list[tuple[nn.Module, str, list[Any]]] = []

    def set(self, module: nn.Module, attribute: str, value: Any) -> None:
        """Hides the module's attribute, even a parameter, until `undo`."""
        self._hidden.append((module, attribute, [vars(module)[attribute]] if attribute in vars(module) else []))
        vars(module)[attribute] = value

    def wrap(self, module: nn.Module, around: Callable[..., Any], may_be_traced: bool = False) -> None:
        """Replaces the module's `forward` by `around`, which gets the previous one and then the call's arguments.

        If the module is compiled, `around` runs outside its graph.
        """
        forward = self.forward_of(module)
        self.set(module, "forward", _like(forward, partial(around if may_be_traced else untraced(around), forward)))

    def replace(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        """Gives the module another `forward`, which is never compiled."""
        self.wrap(module, lambda _, /, *args, **kwargs: forward(*args, **kwargs))

    def forward_of(self, module: nn.Module) -> Callable[..., Any]:
        """Its `forward`, compiled if the module is. `compile()` applies to the whole call, so it is moved inward."""
        if call := vars(module).get("_compiled_call_impl"):
            self.set(module, "_compiled_call_impl", None)
            self.set(module, "forward", _like(module.forward, partial(untraced(_only), module, module.forward, call)))
        return module.forward

    def undo(self) -> None:
        """Restores every attribute, the latest first."""
        while self._hidden:
            module, attribute, before = self._hidden.pop()
            del vars(module)[attribute]
            if before:
                vars(module)[attribute] = before[0]


def _like(forward: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Transformers reads the signature of `forward`. By its attributes, the compiler would go around the wrapper."""
    return update_wrapper(wrapper, forward, updated=())


def _only(
    module: nn.Module, forward: Callable[..., Any], call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Makes the module's compiled call run nothing but `forward`. The call around this one has the hooks."""
    bare = Overrides()
    bare.set(module, "forward", forward)
    for hooks in _HOOKS:
        bare.set(module, hooks, {})
    try:
        return call(*args, **kwargs)
    finally:
        bare.undo()
