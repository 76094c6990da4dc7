"""Names every tensor of a model that training may change, once, under the user's own name."""

import copy
from collections.abc import Mapping
from typing import Literal

import torch
from msgspec import Struct
from torch import Tensor, nn

from paceline.errors import MismatchError, UsageError
from paceline.tensors.tables.rows import Rows
from paceline.tensors.tables.stand_in import StandIn
from paceline.tensors.tables.table import Table

Kind = Literal["parameter", "buffer", "counter", "table"]


class Entry(Struct, frozen=True, array_like=True):
    """One tensor of a model without its values: enough for a server or a peer to allocate it."""

    name: str
    kind: Kind
    """A counter is a buffer whose increments add up, as BatchNorm's count of batches does."""
    dtype: str
    shape: tuple[int, ...]

    @property
    def torch_dtype(self) -> torch.dtype:
        """The dtype that `dtype` names."""
        return dtype_named(self.dtype)

    @property
    def nbytes(self) -> int:
        """The size of its values, when dense."""
        return torch.Size(self.shape).numel() * self.torch_dtype.itemsize


def dtype_name(dtype: torch.dtype) -> str:
    """A dtype as messages spell it, such as "float32"."""
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    """The dtype that `dtype_name` gave this name. Raises UsageError for any other name."""
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"{name!r} is not a dtype of this PyTorch. Install the same version everywhere.")
    return dtype


def own_name(name: str) -> str:
    """A tensor's name without the level that `torch.compile` adds."""
    return name.replace("_orig_mod.", "")


def _dtype_and_shape(tensor: Tensor | Rows) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


class Inventory:
    """A model's tensors, named and numbered alike on every worker. Each `Replica` has one.

    Parameters come first, then persistent buffers. An index into `entries` stands for a tensor everywhere.
    """

    def __init__(self, model: nn.Module) -> None:
        self.entries: list[Entry] = []
        self.names: dict[str, int] = {}
        """The index for every name, those of tied tensors too."""
        self.parameters: list[nn.Parameter] = []
        self.index_of: dict[int, int] = {}
        """The index of each parameter, by its `id`."""
        self.tables: list[Table] = []
        """Their indices follow those of `entries`."""
        self.table_names: dict[str, Table] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            if isinstance(module, Table):
                self.table_names[own_name(f"{path}.weight").lstrip(".")] = module
                self.tables += [module] * (module not in self.tables)
        self._owners: list[tuple[nn.Module, str]] = []
        self._modules = {own_name(f"{path}."): module for path, module in model.named_modules()}

        for name, parameter in model.named_parameters(remove_duplicate=False):
            name = own_name(name)
            if name not in self.table_names and self._add(name, parameter, self.index_of, "parameter"):
                self.parameters.append(parameter)
        persistent = {own_name(name) for name in model.state_dict(keep_vars=True)}
        buffers: dict[int, int] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            for attribute, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                name = own_name(f"{path}.{attribute}" if path else attribute)
                if name in persistent and self._add(name, buffer, buffers, "buffer"):
                    self._owners.append((module, attribute))

    @property
    def buffers(self) -> range:
        """The indices of the buffers in `entries`."""
        return range(len(self.parameters), len(self.entries))

    def tensor(self, index: int) -> Tensor:
        """The tensor at `index`. A buffer is looked up anew, since modules assign new tensors to their buffers."""
        if index < len(self.parameters):
            return self.parameters[index]
        tensor: Tensor = getattr(*self._owners[index - len(self.parameters)])
        return tensor

    def name_tables(self, seed: int) -> None:
        """Gives each table its first name in the model, which with `seed` decides its initial values."""
        for table in self.tables:
            table.name_as(next(name for name, named in self.table_names.items() if named is table), seed)

    def twin(self) -> "Inventory":
        """An inventory of copies of these tensors, under the same names and numbers, that belong to no model."""
        twin = copy.copy(self)
        twin.detach_from_model()
        return twin

    def detach_from_model(self) -> None:
        """Replaces each parameter and buffer with a copy, and forgets the model's modules."""
        self.parameters = [nn.Parameter(p.detach().clone(), p.requires_grad) for p in self.parameters]
        self.index_of = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        holder = nn.Module()
        for index in self.buffers:
            holder.register_buffer(f"buffer{index}", self.tensor(index).clone())
        self._owners = [(holder, f"buffer{index}") for index in self.buffers]
        self._modules = {}

    def extra_state(self) -> dict[str, object]:
        """What modules keep through `get_extra_state`, under the keys that a state dict gives it."""
        return {key: module.get_extra_state() for key, module in self._with_extra_state().items()}

    def set_extra_state(self, state: Mapping[str, object]) -> None:
        """Gives each module its entry of `state`, which came from `extra_state`, if it has one."""
        for key, module in self._with_extra_state().items():
            if key in state:
                module.set_extra_state(state[key])

    def describe(self) -> dict[str, str]:
        """A text for each tensor and table, which workers compare to find that their models differ."""
        descriptions = {}
        for name, index in self.names.items():
            entry, tensor = self.entries[index], self.tensor(index)
            tie = f", tied to {entry.name}" if entry.name != name else ""
            layout = "" if tensor.is_contiguous() or not any(tensor.stride()) else f", strides {tensor.stride()}"
            descriptions[f"tensor {name}"] = f"{_dtype_and_shape(tensor)}{tie}{layout}"
        descriptions |= {f"table {name}": repr(table.spec) for name, table in self.table_names.items()}
        return descriptions | {"the order of tensors": str(hash(tuple(self.names[n] for n in sorted(self.names))))}

    def check(self, weights: Mapping[str, Tensor | Rows], source: str) -> None:
        """Raises unless `weights` are of this model."""
        ours = {name: _dtype_and_shape(self.tensor(index)) for name, index in self.names.items()}
        ours |= {name: _dtype_and_shape(table.weight) for name, table in self.table_names.items()}
        theirs = {name: _dtype_and_shape(t) for name, t in weights.items() if not name.endswith("_extra_state")}
        differences = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        if differences:
            name = differences[0]
            more = f" ({len(differences)} tensors differ in all)" * (len(differences) > 1)
            raise MismatchError(
                f"{source} is of another model: for {name} it has {theirs.get(name, 'nothing')}, and this model "
                f"has {ours.get(name, 'nothing')}{more}. Use a new directory, or build the model that wrote it."
            )

    def _with_extra_state(self) -> dict[str, nn.Module]:
        return {
            f"{path}_extra_state".lstrip("."): module
            for path, module in self._modules.items()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }

    def _add(self, name: str, tensor: Tensor, seen: dict[int, int], kind: Kind) -> bool:
        if isinstance(tensor, StandIn):
            raise UsageError(f"{name} is tied to a table, whose rows no worker has. Give it a weight of its own.")
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise UsageError(
                f"{name} has no values yet. Initialize the model, or run it once, before the Session. "
                "The strategy Hybrid initializes a model that is on the meta device."
            )
        if tensor.layout != torch.strided:
            raise UsageError(f"{name} is stored sparse. Store it dense, or register it with persistent=False.")
        is_new = id(tensor) not in seen
        if is_new:
            seen[id(tensor)] = len(self.entries)
            kind = "counter" if kind == "buffer" and name.endswith("num_batches_tracked") else kind
            self.entries.append(Entry(name, kind, dtype_name(tensor.dtype), tuple(tensor.shape)))
        self.names[name] = seen[id(tensor)]
        return is_new
