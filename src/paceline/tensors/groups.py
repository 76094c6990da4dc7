"""The optimizers' parameter groups: which tensors each has, and its hyper-parameters."""

from array import array
from collections.abc import Sequence
from typing import Any

from torch import Tensor, optim

from paceline.errors import MismatchError, UsageError
from paceline.tensors import tree
from paceline.tensors.inventory import Inventory
from paceline.tensors.own_state import OwnState, options_of, set_options
from paceline.tensors.tables import updates

Groups = list[list[dict[str, Any]]]
"""For each optimizer, its parameter groups: their options, and under "params" their parameters."""


def decode_rates(rates: bytes) -> Groups:
    """The groups that `ParameterGroups.rates` encoded, with parameters as indices into the inventory."""
    return [
        [group | {"params": array("I", group["params"]).tolist()} for group in groups] for groups in tree.loads(rates)
    ]


class ParameterGroups:
    """A `Replica`'s. It reads the optimizers' own groups whenever it is asked, since the script may change them."""

    def __init__(self, inventory: Inventory, optimizers: list[optim.Optimizer], own_states: list[OwnState]) -> None:
        self._inventory = inventory
        self._optimizers = optimizers
        self._own_states = own_states
        self._scopes: list[list[list[int]]] = []
        self._parameter_ids: list[list[list[int]]] = []
        self._table_scopes: list[list[list[int]]] = []
        self._options: Groups = []
        self._rates = b""

    def rates(self) -> bytes:
        """The optimizers' present groups and hyper-parameters, encoded. It is cheap while they stay the same."""
        parameter_ids = [[list(map(id, group["params"])) for group in o.param_groups] for o in self._optimizers]
        options = [[options_of(group) for group in o.param_groups] for o in self._optimizers]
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

    def by_name(self) -> Groups:
        """The optimizers' groups, with parameters by name, for a checkpoint."""
        entries = self._inventory.entries
        return [
            [g | {"params": [entries[i].name for i in g["params"]]} for g in gs] for gs in decode_rates(self.rates())
        ]

    def set(self, saved: Groups, add_missing: bool) -> None:
        """Takes over hyper-parameters from `by_name` or `decode_rates`. Groups that only the script has stay."""
        names = self._inventory.names
        for optimizer, own_state, groups in zip(self._optimizers, self._own_states, saved, strict=True):
            for number, group in enumerate(groups):
                if any(isinstance(key, str) and key not in names for key in group["params"]):
                    add_missing = False  # The script has yet to make them.
                keys = [names.get(key, key) for key in group["params"]]
                parameters = [self._inventory.parameters[key] for key in keys if not isinstance(key, str)]
                parameters += [self._inventory.tables[table].weight for table in group.get("tables", ())]
                if number >= len(optimizer.param_groups):
                    grouped = {id(parameter) for own in optimizer.param_groups for parameter in own["params"]}
                    add_missing &= grouped.isdisjoint(map(id, parameters))  # Or it has yet to replace them.
                    if add_missing:
                        optimizer.add_param_group(options_of(group) | {"params": parameters})
                    continue
                own = optimizer.param_groups[number]
                if not set(map(id, own["params"])) & set(map(id, parameters)) and parameters:
                    raise MismatchError(
                        f"Group {number} of {type(optimizer).__name__} has other parameters than in the job so far. "
                        "Build the groups in the same order, or use a new directory."
                    )
                set_options(own, own_state.scripts_options(number, options_of(group)))

    def tables_of(self, optimizers: Sequence[int]) -> list[int]:
        """The numbers of these optimizers' tables, as of the last call of `rates`."""
        return [table for number in optimizers for group in self._table_scopes[number] for table in group]

    def renumber(self) -> None:
        """The inventory has numbered its parameters anew."""
        self._parameter_ids = []

    def update_table(self, number: int, gradient: Tensor) -> None:
        """By the rule and the options of the group that has it."""
        for optimizer, scopes in zip(self._optimizers, self._table_scopes, strict=True):
            for group, scope in zip(optimizer.param_groups, scopes, strict=True):
                if number in scope:
                    table = self._inventory.tables[number]
                    examples = None if (counts := table.examples()) is None else counts.values()[:, 0]
                    table.store.update(gradient.coalesce(), type(optimizer), options_of(group), examples)

    def _with_tables(self, options: Groups) -> Groups:
        """Checks that each table's optimizer suits it, and lists a group's tables in it by number."""
        for optimizer, groups, scopes in zip(self._optimizers, options, self._table_scopes, strict=True):
            for group, scope in zip(groups, scopes, strict=True):
                for number in scope:
                    updates.check(self._inventory.tables[number].name, type(optimizer), group)
        return [
            [group | {"tables": scope} if scope else group for group, scope in zip(*pair, strict=True)]
            for pair in zip(options, self._table_scopes, strict=True)
        ]

    def _find_scopes(self) -> list[list[list[int]]]:
        owners: dict[int, int] = {}
        tables = {id(table.weight): number for number, table in enumerate(self._inventory.tables)}
        names = [entry.name for entry in self._inventory.entries] + [table.name for table in self._inventory.tables]
        self._table_scopes = [
            [[tables[id(p)] for p in g["params"] if id(p) in tables] for g in o.param_groups] for o in self._optimizers
        ]
        for number, optimizer in enumerate(self._optimizers):
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                index = self._inventory.index_of.get(id(parameter))
                if id(parameter) in tables:
                    index = len(self._inventory.entries) + tables[id(parameter)]
                if index is None and (id(parameter) in self._inventory.removed or self._inventory.refusal):
                    continue
                if index is None:
                    raise UsageError(
                        f"{type(optimizer).__name__} has a parameter of shape {list(parameter.shape)} that the model "
                        "does not have, so it has no name to be shared and saved under. "
                        "Put all that is trained into one module, such as an nn.ModuleDict."
                    )
                if owners.setdefault(index, number) != number:
                    raise UsageError(f"{names[index]} is in two optimizers. Give it to one.")
        index_of = self._inventory.index_of
        return [
            [list(dict.fromkeys(index_of[id(p)] for p in g["params"] if id(p) in index_of)) for g in o.param_groups]
            for o in self._optimizers
        ]
