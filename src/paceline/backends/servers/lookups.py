"""Brings a step the rows that it uses from the servers, those of several tables in one round trip."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.backends.base import ModelState
from paceline.backends.servers.state import ServerState
from paceline.data import batch
from paceline.errors import DataError
from paceline.protocol.exceptions import Unavailable
from paceline.tensors.replica import SharedState
from paceline.tensors.tables.open_store import store_of
from paceline.tensors.tables.rows import RowBlock, Rows, RowsWithCounts
from paceline.tensors.tables.table import ID_TYPES, Found, Table


class _Use(NamedTuple):
    """A table is given this view of one of the batch's tensors, such as a column."""

    table: Table
    tensor: int
    offset: int
    stride: tuple[int, ...]
    shape: tuple[int, ...]


class Lookups:
    """A table needs its rows before the next is called, so the first asks for what the last batch's others used.

    That is a guess: it is used only if the ids turn out to be the same.
    """

    def __init__(self, state: ModelState, look: Callable[[], bool], snapshot: Callable[[], SharedState]) -> None:
        """`look` waits until the job has recovered, and gives False if the session has closed."""
        assert isinstance(state, ServerState)
        self._state = state
        self._job = state.context.job
        self._look = look
        self._snapshot = snapshot
        self._numbers = {table: number for number, table in enumerate(state.replica.inventory.tables)}
        self._tensors: list[Tensor] = []
        self._uses: dict[_Use, None] = {}
        self._guesses: list[_Use] = []
        self._fetched: dict[_Use | None, tuple[Tensor, Found]] = {}
        self._fetched_at = (0, 0)

    def expect(self, data: Any) -> None:
        """This batch is about to go through the model."""
        self._tensors = [each for each in batch.tensors(data) if each.dtype in ID_TYPES and not each.is_nested]
        self._guesses = list(self._uses) or self._guesses
        self._uses, self._fetched = {}, {}

    def find(self, table: Table, ids: Tensor, training: bool) -> Found:
        """The rows of these ids, for a forward pass."""
        use, now = self._use_of(table, ids), (self._job.view.history, self._job.view.step)
        if use:
            self._uses[use] = None
        if use in self._fetched and now == self._fetched_at and torch.equal(self._fetched[use][0], ids):
            return self._fetched[use][1]
        wanted = {use: (table, ids, *table.distinct(ids))}
        for guess in self._guesses:
            with suppress(IndexError, RuntimeError, DataError):  # This batch is not laid out as the last one.
                if guess != use:
                    view = self._view(guess)
                    wanted[guess] = (guess.table, view, *guess.table.distinct(view))
        found = self.read([(table, distinct) for table, _, distinct, _ in wanted.values()], training)
        self._guesses, self._fetched_at = [], now
        self._fetched |= {
            key: (view.clone(), Found(distinct, inverse, values))
            for (key, (_, view, distinct, inverse)), values in zip(wanted.items(), found, strict=True)
        }
        return self._fetched[use][1] if use else self._fetched.pop(use)[1]

    def read(self, wanted: list[tuple[Table, Tensor]], training: bool) -> list[Tensor]:
        """The rows of each table's distinct ids, in one round trip."""
        while True:
            try:
                return self._state.look_up([(self._numbers[table], ids) for table, ids in wanted], training)
            except Unavailable:
                if training:  # The script's forward pass must not raise. Its step will not be applied.
                    return [torch.zeros(len(ids), table.spec.width, dtype=torch.float32) for table, ids in wanted]
                if not self._look():
                    return [table.store.read(ids) for table, ids in wanted]

    def rows(self, table: Table) -> Rows:
        """The whole table, which is read from the servers on demand."""
        return _LiveRows(self, table)

    def frozen(self, table: Table) -> Rows:
        """All of a table's rows, as of one step."""
        while table.remote is not None:
            with suppress(Unavailable):
                rows = self._snapshot().weights[table.name]
                assert isinstance(rows, Rows)
                return rows
            if not self._look():
                break
        return table.rows.frozen()

    def _use_of(self, table: Table, ids: Tensor) -> _Use | None:
        for number, tensor in enumerate(self._tensors):
            if (
                tensor.untyped_storage().data_ptr() == ids.untyped_storage().data_ptr()
                and ids.shape[:1] == tensor.shape[:1]
            ):
                offset = int(ids.storage_offset() - tensor.storage_offset())
                return _Use(table, number, offset, ids.stride(), tuple(ids.shape[1:]))
        return None

    def _view(self, use: _Use) -> Tensor:
        tensor = self._tensors[use.tensor]
        return tensor.as_strided((len(tensor), *use.shape), use.stride, tensor.storage_offset() + use.offset)


class _LiveRows(RowsWithCounts):
    """A table's rows as the servers have them now."""

    def __init__(self, lookups: Lookups, table: Table) -> None:
        super().__init__(table.spec)
        self._lookups = lookups
        self._table = table

    def read(self, ids: Tensor) -> Tensor:
        if self._table.remote is None:  # The session has closed since.
            return self._table.rows.read(ids)
        return torch.cat(
            [self._lookups.read([(self._table, some)], False)[0] for some in ids.split(self.spec.piece_rows)]
        )

    def frozen(self) -> Rows:
        return self._lookups.frozen(self._table)

    def blocks(self) -> Iterator[RowBlock]:
        return self.frozen().blocks()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy has the rows themselves."""
        return store_of, (store_of(self),)
