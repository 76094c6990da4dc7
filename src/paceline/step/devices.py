"""Chooses a worker's device, and runs the model's forward pass in the session's precision."""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from paceline.cluster import Cluster
from paceline.data.nesting import map_leaves
from paceline.errors import UsageError

_PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(asked: torch.device | str | None, model: nn.Module, cluster: Cluster) -> torch.device:
    """This host's GPU by local rank, else the CPU. Workers share GPUs if there are more of them."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if asked is None:
        placed = next((p.device for p in model.parameters() if not p.is_cpu and not p.is_meta), None)
        asked = placed if placed and cluster.coordinator is None else "cuda" if gpus else "cpu"
    try:
        device = torch.device(asked.strip().lower() if isinstance(asked, str) else asked)
    except (RuntimeError, TypeError):
        raise UsageError(f'device is {asked!r}. Use "cpu", "cuda" or "cuda:1", or leave it out.') from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise UsageError(f'Paceline does not run on {device.type} devices. Use device="cpu" or "cuda".')
    if (device.index or 0) >= gpus:
        raise UsageError(
            f"The device {device} was asked for, but PyTorch sees {gpus} GPUs here. Check CUDA_VISIBLE_DEVICES "
            "and that PyTorch is a CUDA build, or leave `device` out."
        )
    device = torch.device("cuda", cluster.local_rank % gpus if device.index is None else device.index)
    torch.cuda.set_device(device)
    return device


def half_dtype(precision: str) -> torch.dtype | None:
    """The type that autocast computes in; None for full precision."""
    if (name := str(precision).strip().lower()) not in _PRECISIONS:
        raise UsageError(f"precision is {precision!r}. Use one of {', '.join(_PRECISIONS)}.")
    return _PRECISIONS[name]


def widen(outputs: Any, half: torch.dtype) -> Any:
    """So that the loss, which is computed outside autocast, is computed in full precision."""
    return map_leaves(lambda leaf: leaf.float() if isinstance(leaf, Tensor) and leaf.dtype == half else leaf, outputs)


# Hooks travel with a copy of the module, such as an average of its weights. Those look here, and do nothing.
_casting: WeakKeyDictionary[nn.Module, tuple[str, torch.dtype, list[torch.autocast]]] = WeakKeyDictionary()


def autocast_forward(model: nn.Module, device: torch.device, half: torch.dtype) -> list[RemovableHandle]:
    """By hooks, since a loop that calls `update` runs the forward pass itself."""
    if isinstance(model, torch.jit.ScriptModule):
        raise UsageError("A scripted model takes no hooks, which `precision` needs. Pass the plain or compiled model.")
    handles = []
    for module in _entry_points(model):
        _casting[module] = (device.type, half, [])
        handles += [
            module.register_forward_pre_hook(_enter),
            module.register_forward_hook(_leave, always_call=True),
        ]
    return handles


_awaited: WeakKeyDictionary[nn.Module, list[Callable[[], None]]] = WeakKeyDictionary()


def before_first_training_pass(model: nn.Module, callback: Callable[[], None]) -> list[RemovableHandle]:
    """Calls `callback` once, before the first forward pass that records gradients. Then the hooks go."""
    handles: list[RemovableHandle] = []
    due = [callback]
    for module in _entry_points(model):
        _awaited[module] = due
        handles.append(module.register_forward_pre_hook(_announce))
    due += [handle.remove for handle in handles]
    return handles


def _announce(module: nn.Module, inputs: object) -> None:
    if torch.compiler.is_compiling():  # A break in the graph would fail under `fullgraph`.
        return
    due = _awaited.get(module) if torch.is_grad_enabled() else None
    while due:
        due.pop()()


_observed: WeakKeyDictionary[nn.Module, Callable[[dict[str, Any]], None]] = WeakKeyDictionary()


def before_each_pass(model: nn.Module, callback: Callable[[dict[str, Any]], None]) -> list[RemovableHandle]:
    """Calls `callback` with the keyword arguments of each call of the model."""
    modules = list(_entry_points(model))
    _observed.update(dict.fromkeys(modules, callback))
    return [module.register_forward_pre_hook(_observe, with_kwargs=True) for module in modules]


def _observe(module: nn.Module, inputs: object, keywords: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling() and (callback := _observed.get(module)):
        callback(keywords)


def _entry_points(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
        return
    if type(module).forward is not nn.Module.forward or "forward" in vars(module):
        yield module
    else:
        for child in module.children():
            yield from _entry_points(child)


def _enter(module: nn.Module, inputs: object) -> None:
    if module in _casting:
        device, half, entered = _casting[module]
        entered.append(torch.autocast(device, half))
        entered[-1].__enter__()


def _leave(module: nn.Module, inputs: object, outputs: Any) -> Any:
    if module not in _casting or not _casting[module][2]:
        return outputs
    _, half, entered = _casting[module]
    entered.pop().__exit__(None, None, None)
    return widen(outputs, half)
