"""What every source of weights offers: the names of its tensors, and each of them on demand."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from paceline.tensors.naming import own_name
from paceline.tensors.tables.rows import Rows


@dataclass
class WeightSource:
    """An open file or checkpoint of any format, from which `WarmStart` reads tensors by name."""

    url: str
    keys: Mapping[str, str]
    """For each tensor's name, the key that `get` takes. Tied names may share a key."""
    get: Callable[[str], Tensor | Rows]
    has_kernels: bool = False
    """Whether its dense and convolution weights are known to be laid out as TensorFlow's are."""
    get_in_pieces: Callable[[str], Tensor | Rows] | None = None
    """Used for a table in place of `get`, if that would read the whole matrix into memory."""

    def read(self, name: str, in_pieces: bool = False) -> Tensor | Rows:
        """The tensor of this name. With `in_pieces`, a matrix may come as `Rows` that stay in the file."""
        return ((in_pieces and self.get_in_pieces) or self.get)(self.keys[name])

    def find(self, name: str) -> str | None:
        """The source's own name for `name`, if it has that tensor."""
        return name if name in self.keys else None


class StandsFor(nn.Module):
    """A module with the weights of another framework's model, whose own files have other names for them.

    `names_in` gives a source's name for each of this module's tensors that it can find there.
    """

    def __init__(self, names_in: Callable[[WeightSource], Mapping[str, str]]) -> None:
        super().__init__()
        self.names_in = names_in

    def forward(self) -> None:
        """Computes nothing. A call tells the module's hooks of a pass of the model that it stands for."""


def by_own_name(keys: Collection[str]) -> dict[str, str]:
    """Each key, by its name without the level that `torch.compile` adds."""
    return {own_name(key): key for key in keys}


def in_memory(url: str, state: Mapping[Any, Any]) -> WeightSource:
    """A source over a state dict. Nested mappings, as in `{"model": weights, "epoch": 3}`, give dotted names."""
    tensors: dict[str, Tensor | Rows] = {}

    def collect(prefix: str, mapping: Mapping[Any, Any]) -> None:
        for key, value in mapping.items():
            if isinstance(value, Tensor):
                tensors[f"{prefix}{key}"] = value.detach()
            elif isinstance(value, Rows):
                tensors[f"{prefix}{key}"] = value
            elif isinstance(value, Mapping):
                collect(f"{prefix}{key}.", value)

    collect("", state)
    return WeightSource(url, by_own_name(tensors), tensors.__getitem__)
