"""Finds, among the script's own variables, state that its Session was not given."""

import inspect
import random
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from paceline.data import batch

_LIBRARIES = (str(Path(__file__).parents[1]), *(sysconfig.get_path(name) for name in ("stdlib", "purelib")), "<frozen")


def scripts_variables() -> dict[str, Any]:
    """Those of the script's functions that have led to this call, and the attributes of its own objects."""
    found: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            found = {**frame.f_globals, **frame.f_locals, **found}
    for name, value in list(found.items()):
        if type(value).__module__ == "__main__" and not isinstance(value, nn.Module):
            found |= {f"{name}.{key}": item for key, item in getattr(value, "__dict__", {}).items()}
    return {name: value for name, value in found.items() if not name.startswith("__")}


def generator_states(variables: Mapping[str, Any]) -> dict[str, str]:
    """A digest for each random generator."""
    states: dict[str, Any] = {}
    for name, value in variables.items():
        if isinstance(value, torch.Generator | np.random.RandomState):
            states[name] = value.get_state()
        elif isinstance(value, np.random.Generator):
            states[name] = repr(value.bit_generator.state)
        elif type(value) is random.Random:
            states[name] = value.getstate()
    return {name: batch.digest(state) for name, state in states.items()}


def described(variables: Mapping[str, Any]) -> dict[str, str]:
    """Counters, schedulers and generators, in a form that can be compared between runs."""
    counters = {name: str(value) for name, value in variables.items() if type(value) in (int, bool)}
    schedulers = {name: str(value.last_epoch) for name, value in variables.items() if isinstance(value, LRScheduler)}
    return schedulers | generator_states(variables) | counters


def copies_of_the_model(variables: Mapping[str, Any], model: nn.Module, saved: list[Tensor]) -> dict[str, Any]:
    """Such as an average of its weights, which would be lost without changing the weights. `saved` are in `state`."""
    own = set(map(id, model.parameters()))
    known = {tensor.data_ptr() for tensor in (*saved, *model.parameters()) if type(tensor) in (Tensor, nn.Parameter)}
    shapes = {parameter.shape for parameter in model.parameters() if parameter.requires_grad}
    copies = {}
    for name, value in variables.items():
        tensors = {key: t for key, t in _tensors_of(value) if id(t) not in own and t.data_ptr() not in known}
        if len(tensors) > 1 and shapes <= {tensor.shape for tensor in tensors.values()}:
            copies[name] = tensors
    return copies


def _tensors_of(value: Any) -> Iterator[tuple[Any, Tensor]]:
    items: Any = ()
    if isinstance(value, nn.Module):
        items = value.named_parameters()
    elif isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
    return ((key, item) for key, item in items if type(item) in (Tensor, nn.Parameter) and not item.is_sparse)
