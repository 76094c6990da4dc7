"""Gives a model's passes the rows of its tables, and takes the gradients of those rows.

A graph cannot wait for the servers. So a smaller one computes only the ids, and the rows enter the real one as inputs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

import keras
from keras import ops
from paceline.errors import UsageError
from paceline.keras.backends.base import Function, KerasBackend, Native, VariableRoles
from paceline.keras.embedding import Embedding, has_large_table, row_sources
from paceline.keras.id_types import InputCheck, check_unsigned

Purpose = Literal["infer", "measure", "train"]
"""To "measure" is a part of a training step that takes no gradient."""
ByCall = list[list[Any]]
"""For each table, an item for each of its calls in a pass."""
RowGradient = tuple[Tensor, Tensor]
"""The rows as a table returned them, and their gradient: the arguments of a backward pass that hands it over."""

_EAGERLY = "Compute the ids in the data, or compile the model with run_eagerly=True."


class TableLookups:
    """Compiles a model's functions, for `Steps` and `predictor`. Without tables it adds nothing to them."""

    def __init__(self, model: Any, tables: Sequence[Embedding], backend: KerasBackend) -> None:
        self._model = model
        self._tables = tables
        self._backend = backend
        self._input_check = InputCheck(model, has_large_table)

    def inputs(self, batch: Any) -> Any:
        """As `KerasBackend.inputs`, for a batch whose ids can reach the tables whole."""
        if self._tables:
            check_unsigned(batch)
            self._input_check.check(batch)
        return self._backend.inputs(batch)

    def function(self, body: Function, roles: VariableRoles, purpose: Purpose = "infer") -> Function:
        """As `KerasBackend.function`."""
        if not self._tables:
            return self._compile(body, roles)
        compiled = self._with_rows(body, body, roles, purpose)
        return lambda *arguments: compiled(*arguments)[0]

    def training_function(self, body: Function, forward: Function, roles: VariableRoles) -> Function:
        """As `function`, with a list of `RowGradient` after the result. `forward` calls the tables as `body` does."""
        if not self._tables:
            compiled = self._compile(body, roles)
            return lambda *arguments: (compiled(*arguments), [])
        with_rows = self._with_rows(body, forward, roles, "train")

        def call(*arguments: Any) -> tuple[Any, list[RowGradient]]:
            result, rows, gradients = with_rows(*arguments)
            pairs = zip(_flat(rows), _flat(gradients), strict=True)
            return result, [(some, self._backend.tensor(g).to(some.device)) for some, g in pairs if g is not None]

        return call

    def _compile(self, body: Function, roles: VariableRoles) -> Function:
        return self._backend.function(body, roles, self._backend.mode(self._model))

    def _with_rows(self, body: Function, forward: Function, roles: VariableRoles, purpose: Purpose) -> Function:
        """The function gives the result, the rows and their gradients."""
        if self._backend.traces(self._backend.mode(self._model)):
            return self._in_two_passes(body, forward, roles, purpose)

        def run(*arguments: Any) -> tuple[Any, ByCall, ByCall]:
            rows: ByCall = [[] for _ in self._tables]

            def fetch(table: int, _: int, ids: Native) -> Native:
                rows[table].append(self._look_up(table, self._backend.tensor(ids), purpose))
                return ops.convert_to_tensor(self._backend.inputs(rows[table][-1].detach()))

            with self._serving(fetch, purpose) as (_, gradients):
                return body(*arguments), rows, gradients

        return self._compile(run, roles)

    def _in_two_passes(self, body: Function, forward: Function, roles: VariableRoles, purpose: Purpose) -> Function:
        backend = self._backend

        def run(rows: ByCall, *arguments: Any) -> tuple[Any, ByCall, ByCall]:
            def given(table: int, call: int, _: Native) -> Native:
                return rows[table][call] if call < len(rows[table]) else self._refuse_other_ids(table)

            with self._serving(given, purpose) as (ids, gradients):
                return body(*arguments), ids, gradients

        first = self._compile(partial(self._ids_of, forward), VariableRoles(roles.weights, (), roles.state))
        second = self._compile(run, roles)

        def call(tensors: Sequence[Tensor], *arguments: Any) -> tuple[Any, ByCall, ByCall]:
            ids = [
                [backend.tensor(one).to(torch.int64, copy=True) for one in own] for own in first(tensors, *arguments)
            ]
            if remote := self._tables[0].table.remote:
                remote.expect([one for one in _flat(ids) if one.ndim])
            rows = [[self._look_up(table, one, purpose) for one in own] for table, own in enumerate(ids)]
            natives = [[backend.inputs(some.detach()) for some in own] for own in rows]
            result, used, gradients = second(tensors, natives, *arguments)
            for table, (ours, theirs) in enumerate(zip(ids, used, strict=True)):
                if len(ours) != len(theirs) or not all(map(torch.equal, ours, map(self._as_ids, theirs))):
                    self._refuse_other_ids(table)
            return result, rows, gradients

        return call

    def _ids_of(self, forward: Function, *arguments: Any) -> ByCall:
        """The compiler drops all of the pass that the ids do not depend on."""
        graph = self._backend.graph()

        def zeros(table: int, _: int, ids: Native) -> Native:
            if self._backend.graph() != graph:
                raise UsageError(
                    f"The table {self._tables[table].name} is called inside a loop, a branch or a function that is "
                    "compiled apart, which its rows cannot enter. Call it before that, and pass its output in."
                )
            return self._tables[table].zeros_for(ids)

        present = [(variable, variable.value) for variable in self._model.variables]
        without_effects = keras.StatelessScope(present, collect_losses=True, initialize_variables=False)
        with self._serving(zeros, "infer") as (ids, _), without_effects:
            forward(*arguments)
        return ids

    @contextmanager
    def _serving(
        self, fetch: Callable[[int, int, Native], Native], purpose: Purpose
    ) -> Iterator[tuple[ByCall, ByCall]]:
        """Within it, a table's call gives `fetch(table, call, ids)`. The two lists gain its ids and its gradient."""
        ids: ByCall = [[] for _ in self._tables]
        gradients: ByCall = [[] for _ in self._tables]

        def receive(table: int, call: int, gradient: Native) -> None:
            if gradients[table][call] is not None:
                raise UsageError(
                    f"The step takes two gradients through the table {self._tables[table].name}, and only that of "
                    "the loss may train it. Take the other with respect to the table's output."
                )
            gradients[table][call] = gradient

        def serve(table: int, given: Native) -> Native:
            layer, call = self._tables[table], len(ids[table])
            ids[table].append(given)
            gradients[table].append(None)
            rows = fetch(table, call, given)
            if purpose != "train" or not layer.table.weight.requires_grad:
                return rows
            return self._backend.watch(layer.stand_in, rows, partial(receive, table, call))

        token = row_sources.set({id(layer): partial(serve, table) for table, layer in enumerate(self._tables)})
        try:
            yield ids, gradients
        finally:
            row_sources.reset(token)

    def _look_up(self, table: int, ids: Tensor, purpose: Purpose) -> Tensor:
        with torch.set_grad_enabled(purpose != "infer"):  # By this a table knows that it is in a step.
            return self._tables[table].look_up(ids)

    def _as_ids(self, native: Native) -> Tensor:
        return self._backend.tensor(native).long()

    def _refuse_other_ids(self, table: int) -> NoReturn:
        raise UsageError(
            f"The ids of the table {self._tables[table].name} came out otherwise the second time that they were "
            f"computed. They depend on a table's rows, or on random numbers that have no Keras seed. {_EAGERLY}"
        )


def _flat(items: ByCall) -> list[Any]:
    return [item for own in items for item in own]
