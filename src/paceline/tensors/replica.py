"""A worker's own model and optimizers, as backends see them: numbered tensors, gradients and hyper-parameters."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn, optim

from paceline.errors import MismatchError, UsageError
from paceline.tensors import rules, tree
from paceline.tensors.buffers import Buffers
from paceline.tensors.inventory import Inventory
from paceline.tensors.optimizers import check_needs_no_closure, options_of
from paceline.tensors.spare import Spare
from paceline.tensors.tables import updates

Groups = list[list[dict[str, Any]]]
"""For each optimizer, its parameter groups: their options, and under "params" their parameters."""


@dataclass
class SharedState:
    """A private copy, on the CPU, of what all workers train together."""

    weights: dict[str, Any]
    """By each tensor's first name. A table is `Rows`, with its optimizer's state, and only if that was asked for."""
    optimizers: list[dict[str, Any]]
    """For each optimizer, its state by parameter name. Empty if it was not asked for."""
    strategy: dict[str, Any] = field(default_factory=dict)
    """What belongs to a strategy, under its name."""


def decode_rates(rates: bytes) -> Groups:
    """The groups that `Replica.rates` encoded, with parameters as indices into the inventory."""
    return [
        [group | {"params": array("I", group["params"]).tolist()} for group in groups] for groups in tree.loads(rates)
    ]


class Replica:
    """One worker's model and optimizers. Backends take its gradients, apply updates, and copy its state in and out.

    Its methods name tensors by their indices in `inventory`, and optimizers by their positions in `optimizers`.
    """

    def __init__(self, model: nn.Module | Inventory, optimizers: Sequence[optim.Optimizer]) -> None:
        self.inventory = model if isinstance(model, Inventory) else Inventory(model)
        self.buffers = Buffers(self.inventory)
        self.optimizers = list(optimizers)
        self._spare = Spare()
        self._applying = False
        self._scopes: list[list[list[int]]] = []
        self._parameter_ids: list[list[list[int]]] = []
        self._table_scopes: list[list[list[int]]] = []
        self._options: Groups = []
        self._rates = b""
        for optimizer in optimizers:
            check_needs_no_closure(optimizer)
        self.rates()
        self._guards: list[torch.utils.hooks.RemovableHandle] = []

    def guard(self) -> None:
        """Until `release`, tables collect gradients, and a call of an optimizer's `step` by the user raises."""

        def refuse(*_: object) -> None:
            if not self._applying:
                raise UsageError(
                    "optimizer.step() was called while a Session is open, which would change this worker alone. "
                    "Replace zero_grad, backward and step with session.update(loss)."
                )

        for table in self.inventory.tables:
            table.reset_gradients(collect=True)
        self._guards = [optimizer.register_step_pre_hook(refuse) for optimizer in self.optimizers]

    def release(self) -> None:
        """Undoes `guard`, disconnects the tables from the servers, and frees what `expect_export` allocated."""
        self._spare.drop()
        for guard in self._guards:
            guard.remove()
        for table in self.inventory.tables:
            table.reset_gradients(collect=False)
            table.connect(None)

    def expect(self, data: Any) -> None:
        """Tells the tables which batch is about to go through the model."""
        if self.inventory.tables and (remote := self.inventory.tables[0].remote):
            remote.expect(data)

    def rates(self) -> bytes:
        """The optimizers' present groups and hyper-parameters, encoded. It is cheap while they stay the same."""
        parameter_ids = [[list(map(id, group["params"])) for group in o.param_groups] for o in self.optimizers]
        options = [[options_of(group) for group in o.param_groups] for o in self.optimizers]
        if parameter_ids != self._parameter_ids:
            self._scopes = self._find_scopes()
            self._parameter_ids = parameter_ids
            self._options = []
        if options != self._options or not self._rates:
            self._options = options
            options = self._with_tables(options)
            self._rates = tree.dumps(
                [
                    [
                        dict(sorted(group.items())) | {"params": array("I", scope).tobytes()}
                        for group, scope in zip(*pair, strict=True)
                    ]
                    for pair in zip(options, self._scopes, strict=True)
                ]
            )
        return self._rates

    def scope(self, optimizers: Sequence[int]) -> list[int]:
        """The indices of these optimizers' parameters, as of the last call of `rates`."""
        return [index for number in optimizers for group in self._scopes[number] for index in group]

    def groups(self) -> Groups:
        """The optimizers' groups, with parameters by name, for a checkpoint."""
        entries = self.inventory.entries
        return [
            [g | {"params": [entries[i].name for i in g["params"]]} for g in gs] for gs in decode_rates(self.rates())
        ]

    def set_groups(self, saved: Groups, add_missing: bool) -> None:
        """Takes over hyper-parameters from `groups` or `decode_rates`. Groups that only the script has stay."""
        names = self.inventory.names
        for optimizer, groups in zip(self.optimizers, saved, strict=True):
            for number, group in enumerate(groups):
                parameters = [self.inventory.parameters[names.get(key, key)] for key in group["params"]]
                parameters += [self.inventory.tables[table].weight for table in group.get("tables", ())]
                if number >= len(optimizer.param_groups):
                    if add_missing:
                        optimizer.add_param_group(options_of(group) | {"params": parameters})
                    continue
                own = optimizer.param_groups[number]
                if not set(map(id, own["params"])) & set(map(id, parameters)) and parameters:
                    raise MismatchError(
                        f"Group {number} of {type(optimizer).__name__} has other parameters than in the job so far. "
                        "Build the groups in the same order, or use a new directory."
                    )
                for key, value in options_of(group).items():
                    if isinstance(own.get(key), Tensor):
                        own[key].copy_(torch.as_tensor(value, dtype=own[key].dtype))
                    elif key not in ("fused", "foreach", "capturable"):  # These belong to the device.
                        own[key] = value

    def trainable(self) -> dict[str, bool]:
        """Whether each parameter requires a gradient, by name."""
        inventory = self.inventory
        return {e.name: p.requires_grad for e, p in zip(inventory.entries, inventory.parameters, strict=False)}

    def set_trainable(self, trainable: dict[str, bool]) -> None:
        """The reverse of `trainable`."""
        for name, is_trained in trainable.items():
            self.inventory.parameters[self.inventory.names[name]].requires_grad_(is_trained)

    def clear_gradients(self) -> None:
        """Forgets the gradient of every parameter and table."""
        for parameter in self.inventory.parameters:
            parameter.grad = None
        for table in self.inventory.tables:
            table.reset_gradients(collect=table.gradients is not None)

    def scale_gradients(self, factor: float) -> None:
        """Multiplies the gradient of every parameter and table that has one."""
        for parameter in self.inventory.parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(factor)
        for table in self.inventory.tables:
            table.scale_gradient(factor)

    def trained_by(self, optimizers: Sequence[int]) -> list[Tensor]:
        """The parameters of these optimizers that require a gradient."""
        groups = (group for number in optimizers for group in self.optimizers[number].param_groups)
        return [parameter for group in groups for parameter in group["params"] if parameter.requires_grad]

    def gradients(self, optimizers: Sequence[int]) -> dict[int, Tensor]:
        """These optimizers' gradients, by index. A missing one is not a zero: it leaves momentum and decay alone."""
        gradients = {}
        for index in self.scope(optimizers):
            parameter = self.inventory.parameters[index]
            if (gradient := parameter.grad) is not None:
                if gradient.is_sparse:
                    gradient = parameter.grad = gradient.coalesce()
                gradients[index] = gradient
        for number in (table for optimizer in optimizers for group in self._table_scopes[optimizer] for table in group):
            if (gradient := self.inventory.tables[number].gradient()) is not None:
                gradients[len(self.inventory.entries) + number] = gradient
        return gradients

    def apply(self, optimizers: Sequence[int], gradients: dict[int, Tensor], scale: float = 1.0) -> None:
        """Steps these optimizers with `gradients` times `scale`. It scales the parameters' gradients in place."""
        parameters, first_table = self.inventory.parameters, len(self.inventory.entries)
        for index, gradient in gradients.items():
            if index >= first_table:
                self._update_table(index - first_table, gradient if scale == 1 else gradient * scale)
            elif scale != 1 or parameters[index].grad is not gradient:
                parameters[index].grad = gradient if scale == 1 else gradient.mul_(scale)
        self._applying = True
        try:
            for number in optimizers:
                self.optimizers[number].step()
        finally:
            self._applying = False

    def merge_buffers(self, changes: dict[int, list[rules.BufferTerm]]) -> None:
        """Undoes this worker's changes to its buffers, and then applies the merged changes of all workers."""
        self.buffers.revert()
        for index, terms in changes.items():
            is_counter = self.inventory.entries[index].kind == "counter"
            rules.merge_buffer(self.inventory.tensor(index).data, terms, is_counter)

    def expect_export(self) -> None:
        """Starts to allocate, on a thread, the memory for an `export` with the optimizers' state."""
        states = (state for o in self.optimizers for state in o.state.values() if isinstance(state, dict))
        self._spare.prepare([*self.inventory.parameters, *(value for state in states for value in state.values())])

    def export(self, with_optimizers: bool, copy: bool = True) -> SharedState:
        """The weights, and with `with_optimizers` the optimizers' state and the tables too.

        With `copy` it is a snapshot on the CPU. Without, it holds the live tensors.
        """
        entries, index_of = self.inventory.entries, self.inventory.index_of
        weights = {entry.name: self.inventory.tensor(index).detach() for index, entry in enumerate(entries)}
        states = [
            # A key that is no parameter is kept in a tuple, which no name can equal.
            {
                entries[index_of[id(key)]].name if isinstance(key, Tensor) else (key,): state
                for key, state in o.state.items()
                if not (isinstance(key, Tensor) and key.is_meta)
            }
            for o in (self.optimizers if with_optimizers else ())
        ]
        state = SharedState(
            *(tree.detach((weights, states), self._spare if with_optimizers else None) if copy else (weights, states))
        )
        for table in self.inventory.tables if with_optimizers else ():
            state.weights[table.name] = table.rows.frozen() if copy and not table.remote else table.rows
        return state

    def load(self, state: SharedState) -> None:
        """Copies the weights into the user's own tensors. The optimizers may keep `state`'s tensors, uncopied."""
        for index, entry in enumerate(self.inventory.entries):
            self.inventory.tensor(index).data.copy_(state.weights[entry.name])
        self.buffers.remember()
        for table in self.inventory.tables:
            if state.weights.get(table.name, table.rows) is not table.rows:
                table.adopt(state.weights[table.name])
        self.load_optimizers(state.optimizers)

    def load_optimizers(self, saved: list[dict[str, Any]]) -> None:
        """Replaces the optimizers' state with `saved`, moved to each parameter's device."""
        for optimizer, states in zip(self.optimizers, saved, strict=False):
            on_device = {
                id(p) for g in optimizer.param_groups if g.get("fused") or g.get("capturable") for p in g["params"]
            }
            optimizer.state.clear()
            for name, values in states.items():
                if isinstance(name, tuple):
                    optimizer.state[name[0]] = values
                    continue
                if name in self.inventory.table_names:
                    raise MismatchError(
                        f"{name} was trained as an ordinary tensor, and is a table now. Start from it with "
                        "warm_start, in a new directory."
                    )
                parameter = self.inventory.parameters[self.inventory.names[name]]
                counts = () if id(parameter) in on_device else ("step", "mu_product")  # torch keeps these on the CPU
                optimizer.state[parameter] = {k: v if k in counts else _like(parameter, v) for k, v in values.items()}

    def _with_tables(self, options: Groups) -> Groups:
        """Checks that each table's optimizer suits it, and lists a group's tables in it by number."""
        for optimizer, groups, scopes in zip(self.optimizers, options, self._table_scopes, strict=True):
            for group, scope in zip(groups, scopes, strict=True):
                for number in scope:
                    updates.check(self.inventory.tables[number].name, type(optimizer), group)
        return [
            [group | {"tables": scope} if scope else group for group, scope in zip(*pair, strict=True)]
            for pair in zip(options, self._table_scopes, strict=True)
        ]

    def _update_table(self, number: int, gradient: Tensor) -> None:
        for optimizer, scopes in zip(self.optimizers, self._table_scopes, strict=True):
            for group, scope in zip(optimizer.param_groups, scopes, strict=True):
                if number in scope:
                    self.inventory.tables[number].store.update(gradient.coalesce(), type(optimizer), options_of(group))

    def _find_scopes(self) -> list[list[list[int]]]:
        owners: dict[int, int] = {}
        tables = {id(table.weight): number for number, table in enumerate(self.inventory.tables)}
        names = [entry.name for entry in self.inventory.entries] + [table.name for table in self.inventory.tables]
        self._table_scopes = [
            [[tables[id(p)] for p in g["params"] if id(p) in tables] for g in o.param_groups] for o in self.optimizers
        ]
        for number, optimizer in enumerate(self.optimizers):
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                index = self.inventory.index_of.get(id(parameter))
                if id(parameter) in tables:
                    index = len(self.inventory.entries) + tables[id(parameter)]
                if index is None:
                    raise UsageError(
                        f"{type(optimizer).__name__} has a parameter of shape {list(parameter.shape)} that the model "
                        "did not have when the Session opened, so it has no name to be shared and saved under. "
                        "Put all that is trained into one module first, such as an nn.ModuleDict."
                    )
                if owners.setdefault(index, number) != number:
                    raise UsageError(f"{names[index]} is in two optimizers. Give it to one.")
        index_of = self.inventory.index_of
        return [
            [list(dict.fromkeys(index_of[id(p)] for p in g["params"] if id(p) in index_of)) for g in o.param_groups]
            for o in self.optimizers
        ]


def _like(parameter: Tensor, value: Any) -> Any:
    """On the parameter's device, and with its strides, which fused kernels count on."""
    if not isinstance(value, Tensor):
        return value
    if value.shape != parameter.shape or value.is_sparse or parameter.is_contiguous():
        return value.to(parameter.device)
    return torch.empty_like(parameter, dtype=value.dtype, requires_grad=False).copy_(value)
