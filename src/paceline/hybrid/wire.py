"""Describes a batch or a module's outputs for another worker: a small header, and the tensors beside it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from paceline.data.nesting import children, leaves, map_leaves
from paceline.hybrid.logits import LogitSummary
from paceline.jagged import Jagged, assembled, parts_of
from paceline.tensors import tree

_PLAIN = (str, bytes, int, float, type(None), list, tuple, torch.dtype, torch.device)


class ShapeOnly(Struct):
    """A tensor of which only the shape travels. It is no dataclass, as those count as containers."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def shapes_only(value: Any) -> Any:
    """`value`, with a `ShapeOnly` for each tensor."""
    return map_leaves(
        lambda leaf: ShapeOnly(tuple(leaf.shape), leaf.dtype) if isinstance(leaf, Tensor) else leaf, value
    )


def is_data(value: Any) -> bool:
    """Whether it has only tensors and plain values, and so can be sent without loss."""
    return all(isinstance(leaf, (Tensor, Jagged, *_PLAIN)) for leaf in leaves(value))


class ValueCodec:
    """Takes nested values apart into a header and tensors, and rebuilds them, for `World`.

    A message names no code: a container keeps its class only where this process has seen that class itself.
    """

    def __init__(self) -> None:
        self._classes: dict[str, Any] = {}

    def describe(self, value: Any) -> tuple[bytes, list[Tensor]]:
        """The header and the tensors. What is not data, such as a cache of attention keys, becomes None."""
        tensors: list[Tensor] = []
        return tree.dumps(self._node(value, tensors)), tensors

    def build(self, header: bytes, device: torch.device) -> tuple[Any, list[Tensor]]:
        """The value, and its tensors, which are still to be filled."""
        tensors: list[Tensor] = []
        return self._value(tree.loads(header), device, tensors), tensors

    def _node(self, value: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
        if isinstance(value, ShapeOnly):
            return "shape", value.shape, value.dtype
        if isinstance(value, LogitSummary):
            return "summary", tuple(value.shape), value.dtype, value.top
        if isinstance(value, PackedSequence):
            return "packed", (
                "container",
                "",
                None,
                [self._node(value.data, tensors), *(("plain", v) for v in value[1:])],
            )
        if isinstance(value, Jagged):
            return "jagged", self._node(parts_of(value), tensors)
        if isinstance(value, Tensor):
            if value.layout != torch.strided:
                return "plain", value
            tensors.append(value)
            return "tensor", tuple(value.shape), value.dtype, value.requires_grad
        inside = children(value)
        if inside is None:
            return "plain", value if isinstance(value, _PLAIN) or hasattr(value, "__array__") else None
        kind = type(value)
        self._classes[name := f"{kind.__module__}.{kind.__qualname__}"] = kind
        keys = None
        if isinstance(value, Mapping):
            keys = list(value)
        elif dataclasses.is_dataclass(value):
            keys = [field.name for field in dataclasses.fields(value)]
        return "container", name, keys, [self._node(child, tensors) for child in inside]

    def _value(self, node: tuple[Any, ...], device: torch.device, tensors: list[Tensor]) -> Any:
        match node:
            case ("shape", shape, dtype):
                return ShapeOnly(shape, dtype)
            case ("summary", shape, dtype, top):
                return LogitSummary.of(shape, dtype, top.to(device))
            case ("packed", parts):
                return PackedSequence(*self._value(parts, device, tensors))
            case ("jagged", parts):
                return assembled(*self._value(parts, device, tensors))
            case ("tensor", shape, dtype, requires_grad):
                tensors.append(torch.empty(shape, dtype=dtype, device=device, requires_grad=requires_grad))
                return tensors[-1]
            case ("container", name, keys, inside):
                values = [self._value(child, device, tensors) for child in inside]
                kind = self._classes.get(name, dict if keys is not None else list if name == "builtins.list" else tuple)
                if keys is None:
                    return kind(*values) if hasattr(kind, "_fields") else kind(values)
                items = dict(zip(keys, values, strict=True))
                return kind(**items) if dataclasses.is_dataclass(kind) else kind(items)  # type: ignore[operator]
        return node[1]
