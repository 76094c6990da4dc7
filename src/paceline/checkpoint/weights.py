"""Lays a state dict out as one safetensors file that other tools can open, and restores it."""

import base64
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from paceline.tensors import tree

_LAYOUT = "paceline.layout"
_PART = "paceline.part."


@dataclass
class FileLayout:
    """A state dict as it is stored: the weights file's tensors and header, and the manifest's aliases."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    aliases: dict[str, str]


def lay_out(weights: Mapping[str, Any]) -> FileLayout:
    """Stores each tensor once, under its first name.

    The header keeps the order of the names, and describes what safetensors has no form for: sparse
    buffers, complex128, a module's extra state.
    """
    first: dict[Hashable, str] = {}
    tensors: dict[str, Tensor] = {}
    aliases: dict[str, str] = {}
    others = dict.fromkeys(weights)
    for name, value in weights.items():
        if not tree.is_flat(value):
            others[name] = value
        elif (stored := first.setdefault(tree.identity(value), name)) == name:
            tensors[name] = tree.packed(value)
        else:
            aliases[name] = stored
    structure, parts = tree.flatten(others)
    tensors |= {_PART + key: part for key, part in parts.items()}
    metadata = {"format": "pt", _LAYOUT: base64.b64encode(structure).decode()}
    return FileLayout(tree.disjoint(tensors), metadata, aliases)


def restore(layout: FileLayout) -> dict[str, Tensor]:
    """The state dict that `lay_out` was given, in its order and with its ties."""
    tensors = layout.tensors
    parts = {key.removeprefix(_PART): part for key, part in tensors.items() if key.startswith(_PART)}
    others = tree.unflatten(base64.b64decode(layout.metadata[_LAYOUT]), parts)
    tensors = tensors | {alias: tensors[stored] for alias, stored in layout.aliases.items()}
    return {name: tensors.get(name, other) for name, other in others.items()}
