"""A Keras model's weights as the torch module that a Session shares, saves and restores."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paceline.checkpoint.warm_start.source import StandsFor, WeightSource
from paceline.keras.backends.base import KerasBackend, Variable
from paceline.keras.embedding import tables_in

_AUTOMATIC = re.compile(r"variable(_\d+)?")


class Mirror:
    """A PyTorch tensor for each of a Keras model's variables, in a `module` that the Session trains.

    While Paceline runs, `tensors` hold the real weights. The variables get copies whenever the script's code runs.
    `saved_names` finds the variables in a warm start's source, by their `id`. The `Table` of each of `tables` is in
    the module too, and its layer's stand-in is not among `variables`.
    """

    def __init__(
        self, model: Any, backend: KerasBackend, custom_step: bool,
        saved_names: Callable[[WeightSource], Mapping[int, str]],
    ) -> None:  # fmt: skip
        def names_in(source: WeightSource) -> dict[str, str]:
            saved = saved_names(source)
            return {name: saved[key] for key, name in named.items() if key in saved}

        self._backend = backend
        self.module = StandsFor(names_in)
        self.variables: list[Variable] = []
        self.tensors: list[Tensor] = []
        self.names: list[str] = []
        self.buffers: list[int] = []
        """The positions of those that a step may change without a gradient."""
        trained = set(map(id, model.trainable_weights))
        self.tables = tables_in(model)
        tables = {id(layer.stand_in): layer.table for layer in self.tables}
        named: dict[int, str] = {}
        for path, variable, is_frozen in _walk(model, []):
            if id(variable) in named:
                continue
            is_trained = id(variable) in trained
            if table := tables.get(id(variable)):
                named[id(variable)] = ".".join([*path, "weight"])
                self._owner(path).add_module(path[-1], table.requires_grad_(is_trained))
            else:
                named[id(variable)] = ".".join(path)
                # Buffers are compared after every step, which a large frozen layer must be spared.
                self._add(path, variable, is_trained or (is_frozen and not custom_step), is_trained)
        self.position = {id(variable): position for position, variable in enumerate(self.variables)}

    def show(self, tensors: Sequence[Tensor]) -> None:
        """Copies `tensors` into the Keras variables."""
        for variable, tensor in zip(self.variables, tensors, strict=True):
            self._backend.assign(variable, tensor)

    def edited(self, shown: Sequence[Tensor]) -> list[Tensor] | None:
        """A copy of all the variables, if any of them is no longer as it was shown."""
        values = [self._backend.read(variable) for variable in self.variables]
        return None if all(map(same, values, shown)) else [value.clone() for value in values]

    def load(self, tensors: Sequence[Tensor]) -> None:
        """Copies `tensors` into the mirror's own."""
        for own, tensor in zip(self.tensors, tensors, strict=True):
            own.data.copy_(tensor)

    def module_with(self, tensors: Sequence[Tensor]) -> nn.Module:
        """A copy of `module` with other tensors, and the same tables."""
        module = copy.deepcopy(self.module, {id(layer.table): layer.table for layer in self.tables})
        module.load_state_dict(dict(zip(self.names, tensors, strict=True)), strict=False)
        return module

    def _owner(self, path: list[str]) -> nn.Module:
        owner: nn.Module = self.module
        for name in path[:-1]:
            if not hasattr(owner, name):
                owner.add_module(name, nn.Module())
            owner = getattr(owner, name)
        return owner

    def _add(self, path: list[str], variable: Variable, is_parameter: bool, is_trained: bool) -> None:
        owner = self._owner(path)
        tensor = self._backend.read(variable).clone(memory_format=torch.contiguous_format)
        if is_parameter:
            tensor = nn.Parameter(tensor, requires_grad=is_trained)
            owner.register_parameter(path[-1], tensor)
        else:
            owner.register_buffer(path[-1], tensor)
            self.buffers.append(len(self.variables))
        self.variables.append(variable)
        self.tensors.append(tensor)
        self.names.append(".".join(path))


def same(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are equal, with NaN equal to NaN."""
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def _walk(layer: Any, path: list[str]) -> Iterator[tuple[list[str], Variable, bool]]:
    """Names by position, such as layers.1.kernel: `dense_8` depends on what else the process has built."""
    children = [child for child in layer._flatten_layers(include_self=False, recursive=False) if child.weights]  # noqa: SLF001
    inherited = {id(variable) for child in children for variable in child.weights}
    own = [variable for variable in layer.weights if id(variable) not in inherited]
    names = [variable.name for variable in own]
    trainable = set(map(id, layer._trainable_variables))  # noqa: SLF001
    for number, (variable, name) in enumerate(zip(own, names, strict=True)):
        is_usable = name.isidentifier() and name != "layers" and not hasattr(nn.Module(), name)
        if not is_usable or names.count(name) > 1 or _AUTOMATIC.fullmatch(name):
            name = f"variable_{number}"
        yield [*path, name], variable, id(variable) in trainable
    for number, child in enumerate(children):
        yield from _walk(child, [*path, "layers", str(number)])
