"""Finds the modules that `torch.compile` has been applied to, and keeps a layout's own code out of their graphs."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from paceline.errors import UsageError

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Tensor = TypeVar("_Tensor", bound=Tensor)
_REASON = "Hybrid communicates here, which no graph can hold"


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile(module)` has wrapped; any other as it is."""
    return dict(module.named_children()).get("_orig_mod", module)


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile` of it or of its `forward`, or by its `compile()`. Wrapping it does not change the answer."""

    def compiles(function: object) -> bool:
        return hasattr(function, "get_compiler_config")

    return "_compiled_call_impl" in vars(module) or compiles(inspect.unwrap(module.forward, stop=compiles))


def outside_graphs(module: nn.Module) -> Iterator[nn.Module]:
    """It and the modules in it, but for those inside a compiled one."""
    yield module
    for child in () if is_compiled(module) else module.children():
        yield from outside_graphs(child)


def untraced(function: _Function) -> _Function:
    """The function, such that the compiler ends its graph at a call. A compiled module inside is compiled again."""
    return cast(_Function, torch.compiler.disable(function, reason=_REASON))


def never_trace(kind: type[_Tensor]) -> type[_Tensor]:
    """Has the compiler end its graph at any use of such a tensor, which may communicate."""
    handler = untraced(kind.__torch_function__.__func__)  # type: ignore[attr-defined]
    kind.__torch_function__ = classmethod(handler)  # type: ignore[assignment, method-assign]
    torch._dynamo.config.nontraceable_tensor_subclasses.add(kind)  # noqa: SLF001
    return kind


def keep_order_of_graphs() -> None:
    """For the rest of the process, of the graphs that fit a call the oldest runs, and not the last one used.

    A recomputation needs the graph of its forward pass, though another shape has brought a more general one since.
    """
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]  # noqa: SLF001


def refusing_fullgraph(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Around a compiled module that has split layers. Only its first call shows whether it allows several graphs."""
    try:
        return forward(*args, **kwargs)
    except RuntimeError as error:
        if _REASON not in str(error) and "found no compiled frames" not in str(error):
            raise
        raise UsageError(
            f"{name} is compiled with fullgraph=True, but its split layers communicate, which ends a graph. "
            "Compile it without `fullgraph`, or use `shard` in place of `split`."
        ) from None
