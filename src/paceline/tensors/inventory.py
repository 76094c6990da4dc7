"""Numbers every tensor of a model that training may change, and follows the script's changes to the model."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal
from weakref import WeakValueDictionary

import torch
import xxhash
from msgspec import structs
from torch import Tensor, nn

from paceline.errors import UsageError
from paceline.tensors import tree
from paceline.tensors.entry import Entry, Kind, dtype_name
from paceline.tensors.naming import EXTRA_STATE, Owner, Registered, Survey, own_name, survey
from paceline.tensors.tables.stand_in import StandIn
from paceline.tensors.tables.table import Table

Follows = Literal["nothing", "buffers", "everything"]
"""The changes to a model that a strategy can take over. New names for the same tensors count with the buffers."""


class Inventory:
    """A model's tensors, named and numbered alike on every worker. Each `Replica` has one.

    Parameters come first, then persistent buffers. An index into `entries` stands for a tensor everywhere.
    A buffer that is registered or resized later is *late*, and goes by its name alone.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model: nn.Module | None = model
        self.found = found = survey(model)
        self.tables: list[Table] = []
        """Their indices follow those of `entries`."""
        self.table_names: dict[str, Table] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            if isinstance(module, Table):
                path = own_name(f"{path}.weight").lstrip(".")
                self.table_names[found.paths.get(path, path)] = module
                self.tables += [module] * (module not in self.tables)
        self.entries: list[Entry] = []
        self.names: dict[str, int] = {}
        """The index for every name, those of tied tensors too."""
        self.parameters: list[nn.Parameter] = []
        self.index_of: dict[int, int] = {}
        """The index of each parameter, by its `id`."""
        self._number_parameters(self._dense_parameters(found))
        self._owners = [each.owner for each in self._add_entries(found.buffers, "buffer")]
        self.late: dict[str, Owner] = {}
        self.follows: Follows = "everything"
        self.refusal = ""
        """Why training cannot go on with the model as the script has changed it."""
        self.version = 0
        """Rises when the parameters are numbered anew."""
        self.new: set[str] = set()
        """The parameters that the script has made since the last update, which may differ between workers."""
        self.removed: WeakValueDictionary[int, nn.Parameter] = WeakValueDictionary()
        """By `id`: those that the model no longer has. An optimizer may still."""
        self.first_digest = self.digest
        self._first_numbers = self.names.copy()
        self._to_adopt = {each.path for each in found.unsaved}

    @property
    def buffers(self) -> range:
        """The indices of the buffers in `entries`."""
        return range(len(self.parameters), len(self.entries))

    @property
    def digest(self) -> str:
        """Of the parameters' names and shapes."""
        parameters = sorted((entry.name, entry.dtype, entry.shape) for entry in self.entries[: len(self.parameters)])
        return xxhash.xxh3_128_hexdigest(repr(parameters).encode())

    def tensor(self, index: int) -> Tensor:
        """The tensor at `index`. A buffer is looked up anew, since modules assign new tensors to their buffers."""
        if index < len(self.parameters):
            return self.parameters[index]
        module, attribute = self._owners[index - len(self.parameters)]
        tensor: Any = getattr(module, attribute, None)
        return tensor  # type: ignore[no-any-return]

    def late_tensors(self) -> dict[str, Tensor]:
        """The late buffers, by name."""
        if not self.late:  # Most models have none, and each step asks.
            return {}
        found = {name: getattr(module, attribute, None) for name, (module, attribute) in self.late.items()}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def late_among(self, weights: Mapping[str, Any]) -> dict[str, Tensor]:
        """Those of a state's tensors that are late buffers here, or will be once they are loaded."""
        numbered = {entry.name for entry in self.entries if entry.fits(weights.get(entry.name))}
        numbered |= {
            name for name, index in self.names.items() if index not in self.buffers or self.entries[index].name != name
        }
        return {
            name: value
            for name, value in weights.items()
            if isinstance(value, Tensor)
            and name not in self.table_names
            and name not in self.found.computed
            and not name.endswith(EXTRA_STATE)
            and (name in self.late or name not in numbered)
        }

    def set_late(self, name: str, value: Tensor) -> None:
        """Gives the model this buffer, whether it has none of that name, or one of any shape."""
        if name in self.names:
            index = self.names[name]
            self.late[name] = self._owners[index - len(self.parameters)]
            self._retire(index)
        elif name not in self.late:
            prefix, _, attribute = name.rpartition(".")
            module = None if self._model is None else self.found.modules.get(prefix)
            self.late[name] = module if module is not None else nn.Module(), attribute
        module, attribute = self.late[name]
        own = getattr(module, attribute, None)
        if isinstance(own, Tensor):
            own.data = value.to(own.device, copy=True)
            return
        vars(module).pop(attribute, None)  # It may stand there as None until the first pass.
        beside = next(module.parameters(), self.parameters[0] if self.parameters else value)
        module.register_buffer(attribute, value.to(beside.device, copy=True))

    def unsaved(self) -> dict[str, Tensor]:
        """The dense buffers that the state dict leaves out. Workers share only their first values."""
        found = {each.path: getattr(*each.owner, None) for each in self.found.unsaved}
        return {
            path: t for path, t in found.items() if type(t) is Tensor and t.layout == torch.strided and not t.is_meta
        }

    def adopt_unsaved(self, values: Mapping[str, Tensor]) -> None:
        """Starts from another worker's `unsaved`, once. A cache that has grown there keeps its size here."""
        for path, own in self.unsaved().items():
            value = values.get(path) if path in self._to_adopt else None
            if value is not None and own.shape == value.shape and not tree.same(own, value):
                own.data = value.to(own, copy=True)  # It may be an expanded view, which cannot be written.
        self._to_adopt.clear()

    def follow(self) -> None:
        """Takes over what the script has registered, replaced, resized or renamed. Otherwise it sets `refusal`."""
        if self._model is None or self.follows == "nothing":
            return
        found, count = survey(self._model), len(self.parameters)
        parameters = self._dense_parameters(found)
        indices = [self.index_of.get(id(each.tensor)) for each in parameters]
        changed = [
            each.name
            for each, index in zip(parameters, indices, strict=True)
            if index is None or not self.entries[index].fits(each.tensor)
        ]
        gone = set(range(count)).difference(indices)
        if (changed or gone) and self.follows != "everything":
            self.refusal = cannot_follow(changed[0] if changed else self.entries[min(gone)].name)
            return
        self.refusal = ""
        self.found = found
        self.new.update(changed)
        for parameter in (self.parameters[index] for index in gone):
            parameter.grad = None  # Nothing would clear it any more, and its successor may share its memory.
            self.removed[id(parameter)] = parameter
        buffers = self.entries[count:]
        if self.follows == "everything":  # The same order on all workers, by whichever steps they came to this model.
            parameters.sort(key=lambda each: self._first_numbers.get(each.name, math.inf))
            is_renamed = {each.name for each in parameters} != {n for n, index in self.names.items() if index < count}
            self.version += bool(changed or gone or is_renamed)
        else:  # Pruning moves a parameter to the end of its module's, and the servers go by numbers.
            parameters.sort(key=lambda each: self.index_of[id(each.tensor)])
        self._number_parameters(parameters)
        self.entries += buffers
        self._follow_buffers(found.buffers)

    def name_tables(self, seed: int) -> None:
        """Gives each table its first name in the model, which with `seed` decides its initial values."""
        for table in self.tables:
            table.name_as(next(name for name, named in self.table_names.items() if named is table), seed)

    def frozen(self) -> "Inventory":
        """With the names of this moment, for a thread that writes a checkpoint."""
        frozen = copy.copy(self)
        frozen.entries, frozen.names, frozen.parameters = self.entries[:], self.names.copy(), self.parameters[:]
        return frozen

    def only(self, indices: Sequence[int]) -> "Inventory":
        """Of these parameters alone, numbered anew."""
        some = copy.copy(self)
        some.entries, some.parameters = [self.entries[i] for i in indices], [self.parameters[i] for i in indices]
        some.names = {entry.name: index for index, entry in enumerate(some.entries)}
        some.index_of = {id(parameter): index for index, parameter in enumerate(some.parameters)}
        return some

    def twin(self) -> "Inventory":
        """An inventory of copies of these tensors, under the same names and numbers, that belong to no model."""
        twin = copy.copy(self)
        twin.detach_from_model()
        return twin

    def detach_from_model(self) -> None:
        """Replaces each parameter and buffer with a copy, and forgets the model."""
        self.parameters = [nn.Parameter(p.detach().clone(), p.requires_grad) for p in self.parameters]
        self.index_of = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self._owners = [_held(self.tensor(index).clone()) for index in self.buffers]
        self._model, self.late, self.new = None, {}, set()

    def extra_state(self) -> dict[str, object]:
        """What the state dict has beside the tensors, such as what modules keep through `get_extra_state`."""
        if self._model is None:
            return {}
        extra = {key: module.get_extra_state() for key, module in self.found.with_extra_state.items()}
        if self.found.computed and self.follows != "nothing":
            state = self._model.state_dict()
            extra |= {key: state[key] for key in self.found.computed if key in state}
        return extra

    def set_extra_state(self, state: Mapping[str, object]) -> None:
        """Gives the model what it has of `state`, which came from `extra_state`."""
        for key, module in self.found.with_extra_state.items():
            if key in state:
                module.set_extra_state(state[key])
        if self._model is not None and (computed := {key: state[key] for key in self.found.computed if key in state}):
            own = self._model.state_dict()
            if not all(tree.same(own.get(key), value) for key, value in computed.items()):
                own.update(computed)
                self._model.load_state_dict(own)

    def describe(self) -> dict[str, str]:
        """A text for each tensor and table, which workers compare to find that their models differ."""
        descriptions = {}
        for name, index in self.names.items():
            entry, tensor = self.entries[index], self.tensor(index)
            tie = f", tied to {entry.name}" if entry.name != name else ""
            layout = "" if tensor.is_contiguous() or not any(tensor.stride()) else f", strides {tensor.stride()}"
            descriptions[f"tensor {name}"] = f"{entry.dtype}{list(entry.shape)}{tie}{layout}"
        descriptions |= {f"table {name}": repr(table.spec) for name, table in self.table_names.items()}
        return descriptions | {"the order of tensors": str(hash(tuple(self.names[n] for n in sorted(self.names))))}

    def _dense_parameters(self, found: Survey) -> list[Registered]:
        return [each for each in found.parameters if each.name not in self.table_names]

    def _number_parameters(self, parameters: list[Registered]) -> None:
        """In place, since a twin shares the names."""
        self.entries.clear()
        self.names.clear()
        self.parameters[:] = [each.tensor for each in self._add_entries(parameters, "parameter")]  # type: ignore[misc]
        self.index_of.clear()
        self.index_of |= {id(parameter): index for index, parameter in enumerate(self.parameters)}

    def _add_entries(self, tensors: list[Registered], kind: Kind) -> list[Registered]:
        """Gives the first registration of each tensor."""
        seen: dict[int, int] = {}
        firsts = []
        for each in tensors:
            if id(each.tensor) not in seen:
                _check(each.name, each.tensor)
                seen[id(each.tensor)] = len(self.entries)
                is_counter = kind == "buffer" and each.name.endswith("num_batches_tracked")
                dtype, shape = dtype_name(each.tensor.dtype), tuple(each.tensor.shape)
                self.entries.append(Entry(each.name, "counter" if is_counter else kind, dtype, shape))
                firsts.append(each)
            self.names[each.name] = seen[id(each.tensor)]
        return firsts

    def _follow_buffers(self, buffers: list[Registered]) -> None:
        """A buffer keeps its number while its module or its name is the same, and its shape."""
        first = len(self.parameters)
        by_owner = {(id(module), name): first + number for number, (module, name) in enumerate(self._owners)}
        by_name = {self.entries[index].name: index for index in self.buffers}
        seen: dict[int, int] = {}
        taken: set[int] = set()
        late = {}
        for each in buffers:
            index = by_owner.get((id(each.owner[0]), each.owner[1]), by_name.get(each.name, -1))
            if id(each.tensor) in seen:
                self.names[each.name] = seen[id(each.tensor)]
            elif index < 0 or index in taken or each.name in self.late or not self.entries[index].fits(each.tensor):
                late[each.name] = each.owner
            else:
                self.names[each.name] = seen[id(each.tensor)] = index
                self.entries[index] = structs.replace(self.entries[index], name=each.name)
                self._owners[index - first] = each.owner
                taken.add(index)
        self.late = late
        for index in set(self.buffers) - taken:
            self._retire(index)

    def _retire(self, index: int) -> None:
        """Zeros take the place of a buffer that is late or gone, so that the others keep their numbers."""
        entry = self.entries[index]
        self._owners[index - len(self.parameters)] = _held(torch.zeros(entry.shape, dtype=entry.torch_dtype))
        for name in [name for name, named in self.names.items() if named == index]:
            del self.names[name]


def _held(tensor: Tensor) -> Owner:
    holder = nn.Module()
    holder.register_buffer("tensor", tensor)
    return holder, "tensor"


def cannot_follow(name: str) -> str:
    """The error's text for a change to the model that the strategy cannot take over."""
    return (
        f"The script has added, replaced, resized or removed {name} while the Session was open, which this strategy "
        "cannot follow. Use allreduce; or close the Session, change the model, and open another."
    )


def _check(name: str, tensor: Tensor) -> None:
    if isinstance(tensor, StandIn):
        raise UsageError(f"{name} is tied to a table, whose rows no worker has. Give it a weight of its own.")
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise UsageError(
            f"{name} has no values yet. Initialize the model, or run it once, before the Session. "
            "The strategy Hybrid initializes a model that is on the meta device."
        )
    if tensor.layout != torch.strided:
        raise UsageError(f"{name} is stored sparse. Store it dense, or register it with persistent=False.")
