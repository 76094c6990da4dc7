"""An optimizer's state by parameter name, which is how it is saved and sent."""

from itertools import count
from typing import Any

import torch
from torch import Tensor, optim

from paceline.errors import MismatchError
from paceline.tensors.inventory import Inventory
from paceline.tensors.own_state import OWN, OwnState


def state_by_name(optimizer: optim.Optimizer, own: OwnState, inventory: Inventory) -> dict[Any, Any]:
    """It holds the live tensors. A key that is no parameter is kept in a tuple, which no name can equal."""
    entries, index_of = inventory.entries, inventory.index_of
    states = {
        entries[index_of[id(key)]].name if isinstance(key, Tensor) else (key,): state
        for key, state in getattr(optimizer, "state", {}).items()
        if not isinstance(key, Tensor) or (id(key) in index_of and not key.is_meta)
    }
    return states | {OWN: saved} if (saved := own.save()) else states


def as_state_dict(optimizer: optim.Optimizer, inventory: Inventory, states: dict[Any, Any]) -> dict[str, Any]:
    """`states`, by name, in the form that PyTorch's `load_state_dict` takes."""
    numbers, groups = count(), []
    state: dict[int, Any] = {}
    for group in optimizer.param_groups:
        names = {next(numbers): inventory.entries[inventory.index_of[id(p)]].name for p in group["params"]}
        state |= {number: states[name] for number, name in names.items() if name in states}
        groups.append(group | {"params": list(names)})
    return {"state": state, "param_groups": groups}


def load_by_name(optimizer: optim.Optimizer, own: OwnState, inventory: Inventory, states: dict[Any, Any]) -> None:
    """Replaces the optimizer's state with `states`, moved to each parameter's device."""
    groups, live = optimizer.param_groups, getattr(optimizer, "state", {})
    on_device = {id(p) for group in groups if group.get("fused") or group.get("capturable") for p in group["params"]}
    live.clear()
    for name, values in states.items():
        if name in inventory.table_names:
            raise MismatchError(
                f"{name} was trained as an ordinary tensor, and is a table now. Start from it with "
                "warm_start, in a new directory."
            )
        if isinstance(name, str):
            parameter = inventory.parameters[inventory.names[name]]
            counts = () if id(parameter) in on_device else ("step", "mu_product")  # torch keeps these on the CPU
            live[parameter] = {k: v if k in counts else _like(parameter, v) for k, v in values.items()}
        elif name != OWN:
            live[name[0]] = values
    own.load(states.get(OWN, {}))


def _like(parameter: Tensor, value: Any) -> Any:
    """On the parameter's device, and with its strides, which fused kernels count on."""
    if not isinstance(value, Tensor):
        return value
    if value.shape != parameter.shape or value.is_sparse or parameter.is_contiguous():
        return value.to(parameter.device)
    return torch.empty_like(parameter, dtype=value.dtype, requires_grad=False).copy_(value)
