"""One shard of the model with its optimizers. It applies the log's records, and does no I/O."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, optim

from paceline.errors import DataError
from paceline.protocol.messages import Commit, CommitPart
from paceline.server.messages import OWN_STATE, Install, Pull, ShardLayout, StageGradient
from paceline.server.shard_copy import ShardCopy
from paceline.server.staging import Staging
from paceline.tensors import codec, compression, merging, optimizers, rules, tree
from paceline.tensors.entry import Entry
from paceline.tensors.groups import decode_rates
from paceline.tensors.own_state import OwnState
from paceline.tensors.spare import Spare
from paceline.tensors.tables.open_store import store_for


@dataclass
class Staged:
    """A gradient as it arrived. It is read only if it is committed."""

    stage: StageGradient
    frames: Sequence[Any]
    memory: Staging | None
    pull: Pull | None = None
    """To be answered in the worker's shared memory, as soon as the gradient is applied."""


class Shard:
    """Pieces of tensors, rows of tables, and the optimizers that update them. `ShardStore` calls it."""

    def __init__(self, install: Install, frames: Iterable[Any], index: int) -> None:
        self.layout: ShardLayout = install.layout
        self.entries = [piece.entry for piece in self.layout.pieces]
        self.tables = [store_for(spec, steps) for spec, steps, _ in install.tables]
        examples = [Entry(table.name, "examples", "float32", (0, 1)) for table in self.layout.tables]
        self._all_entries = self.entries + self.layout.tables + examples
        self._table_rules: dict[int, tuple[type[optim.Optimizer], dict[str, Any]]] = {}
        self.values: list[Tensor]
        self.late: dict[str, Tensor]
        self.values, states, self.late, self._unsaved = codec.unpack(install.state, frames)
        self._late_changed = dict.fromkeys(self.late, index)
        self.changed = [index] * len(self.values)
        """For each piece, the log index of its latest change."""
        self._row_changes: dict[int, tuple[int, Tensor]] = {}
        """For pieces of which only some rows have changed since an index: that, and each row's latest change."""
        self.squares: dict[str, float] = {}
        self._positions = {piece.index: position for position, piece in enumerate(self.layout.pieces)}
        self._kinds = [optimizers.find(recipe) for recipe in self.layout.recipes]
        self._states: list[dict[int, dict[str, Any]]] = states
        self._optimizers: list[optim.Optimizer | None] = [None] * len(self._kinds)
        self._own_states: list[OwnState | None] = [None] * len(self._kinds)
        self._scopes: list[list[list[int]]] = [[] for _ in self._kinds]
        self._rates = b""
        self._spare = Spare()
        self._moved_by_rows: set[int] = set()
        self._measured: tuple[list[CommitPart], dict[int, Tensor]] | None = None
        self._receive_buffers: list[tuple[list[Tensor], list[list[memoryview]]]] = []
        self._set_rates(install.rates)

    @cached_property
    def chunks(self) -> list[list[memoryview]]:
        """Each piece's memory, as frames to send."""
        return [codec.chunks(value) for value in self.values]

    def expect_export(self) -> None:
        """Gets the memory for the next `export` ready."""
        states = (state for number in range(len(self._kinds)) for state in self._state_of(number).values())
        self._spare.prepare([*self.values, *(value for state in states for value in state.values())])

    def export(self, with_optimizers: bool) -> ShardCopy:
        """A copy, which later commits leave alone."""
        states = [self._state_of(number) for number in range(len(self._kinds))] if with_optimizers else []
        whole = (self.values, states, self.late, self._unsaved)
        state = tree.detach(whole, self._spare if with_optimizers else None)
        tables = [(table.spec, table.steps, table.touched) for table in self.tables]
        return ShardCopy(self.layout, state, self._rates, tables)

    def checked_ids(self, table: int, ids: Tensor) -> Tensor:
        """Raises unless the table has all `ids`. They come from another process, which must not spoil it."""
        is_any_valid = self.tables[table].spec.is_open or not len(ids)
        if ids.dtype != torch.int64 or (
            not is_any_valid and not 0 <= ids.numpy().min() <= ids.numpy().max() < len(self.tables[table])
        ):
            raise DataError(f"A server was given an id that the table {self.layout.tables[table].name} does not have.")
        return ids

    def measure(self, parts: list[CommitPart], staged: list[Staged]) -> float:
        """The squared norm of the gradients' weighted mean, which is kept for the commit that follows."""
        gradients = self._combine(parts, staged)
        self._measured = (parts, gradients)
        return self._squares_of(gradients)

    def commit(self, record: Commit, staged: list[Staged], index: int) -> None:
        """Applies the update that is record `index` of the log."""
        measured, self._measured = self._measured, None
        if measured and measured[0] == record.parts:
            gradients = measured[1]
        else:
            gradients = self._combine(record.parts, staged)
            if len(record.parts) > 1:
                self.squares |= dict.fromkeys([part.worker for part in record.parts], self._squares_of(gradients))
        self._set_rates(record.rates)
        for number, table in enumerate(self.tables):
            if (rows := gradients.pop(len(self.entries) + number, None)) is not None:
                rows = (
                    rows
                    if record.scale == 1
                    else rules.sparse(rows.indices(), rows.values() * record.scale, rows.shape)
                )
                examples = gradients.pop(len(self.entries) + len(self.tables) + number, None)
                table.update(rows, *self._table_rules[number], None if examples is None else examples.values()[:, 0])
        if any(each.stage.writes for each in staged):
            self._write(merging.joined(map(_writes_in, staged)), index)
        for position, gradient in gradients.items():
            self._note_change(position, gradient, index)
            if self.entries[position].kind == "parameter":
                self.values[position].grad = gradient if record.scale == 1 else gradient.mul_(record.scale)
            else:
                self.values[position].copy_(gradient)
        for number in record.optimizers:
            if (optimizer := self._optimizers[number]) and (own := self._own_states[number]):
                if not optimizers.is_elementwise(optimizer):
                    self._detach_gradients(number, index)
                own.step()
        for position in gradients:
            self.values[position].grad = None

    def changed_rows(self, position: int, since: int) -> Tensor | None:
        """As a sparse tensor; None if that would be no less than the whole."""
        first, changes = self._row_changes.get(position, (None, None))
        if first is None or changes is None or since < first:
            return None
        rows = (changes > since).nonzero().T
        value = self.values[position]
        return rules.sparse(rows, value[rows[0]], value.shape) if rows.shape[1] < 0.75 * len(value) else None

    def named_since(self, index: int) -> bytes:
        """For a worker that has pulled as of `index`: the late buffers and the unsaved ones that it lacks, if any."""
        late = {name: self.late[name] for name, changed in self._late_changed.items() if changed > index}
        unsaved = self._unsaved if index < 0 else {}
        return tree.dumps((late, unsaved)) if late or unsaved else b""

    def _write(self, writes: dict[Any, list[merging.Write]], index: int) -> None:
        for key, some in writes.items():
            if isinstance(key, str):
                self.late[key], self._late_changed[key] = merging.merged_whole(some), index
            else:
                exact = [w if w.is_exact else merging.difference(self.values[key], w.values, w.weight) for w in some]
                merging.merge_into(self.values[key], list(filter(None, exact)) or some)
                self._row_changes.pop(key, None)
                self.changed[key] = index

    def _note_change(self, position: int, gradient: Tensor, index: int) -> None:
        if gradient.is_sparse and position in self._moved_by_rows and self.changed[position] != index:
            if position not in self._row_changes:
                self._row_changes[position] = (self.changed[position], torch.zeros(len(gradient), dtype=torch.int64))
            self._row_changes[position][1][gradient.indices()[0]] = index
        else:
            self._row_changes.pop(position, None)
        self.changed[position] = index

    def _detach_gradients(self, number: int, index: int) -> None:
        """An optimizer that we do not know may keep a gradient, or move a parameter that has none."""
        for position in (position for scope in self._scopes[number] for position in scope):
            self.changed[position] = index
            if (gradient := self.values[position].grad) is not None:
                self.values[position].grad = gradient.clone()

    def _squares_of(self, gradients: dict[int, Tensor]) -> float:
        return rules.squared_norm(g for position, g in gradients.items() if self._is_trained(position))

    def _is_trained(self, position: int) -> bool:
        return self._all_entries[position].kind in ("parameter", "table")

    def _combine(self, parts: list[CommitPart], staged: list[Staged]) -> dict[int, Tensor]:
        """The update's gradient for each parameter, and the new value of each buffer. `staged` stays as it is."""
        self._measured = None
        total = sum(part.weight for part in parts)
        workers = [
            (self._read(gradient, slot), part.weight / total)
            for slot, (part, gradient) in enumerate(zip(parts, staged, strict=True))
            if part.weight
        ]
        terms: dict[int, list[rules.Term]] = {}
        for tensors, share in workers:
            for position, tensor in tensors.items():
                terms.setdefault(position, []).append((tensor, share))
        combined = {}
        for position, some in terms.items():
            if self._all_entries[position].kind == "examples":
                combined[position] = rules.combine_gradients([(examples, 1.0) for examples, _ in some])
            elif not self._is_trained(position):
                combined[position] = self.values[position].clone()
                changes = [(tensors.get(position), share) for tensors, share in workers]
                rules.merge_buffer(combined[position], changes, self.entries[position].kind == "counter")
            elif some[0][1] == 1:
                combined[position] = some[0][0]
            else:
                scratch = self._sums[position] if position < len(self.entries) else None
                combined[position] = rules.combine_gradients(some, self.layout.by_row, scratch)
        return combined

    @cached_property
    def _sums(self) -> list[Tensor]:
        return [torch.empty_like(value) for value in self.values]

    def _read(self, staged: Staged, slot: int) -> dict[int, Tensor]:
        frames = iter(staged.frames)
        dense = staged.memory.tensors if staged.memory else None
        if dense is None:
            while len(self._receive_buffers) <= slot:
                tensors = [torch.empty_like(value) for value in self.values]
                self._receive_buffers.append((tensors, [codec.chunks(tensor) for tensor in tensors]))
            dense, chunks = self._receive_buffers[slot]
            for position in staged.stage.dense:
                codec.fill(chunks[position], frames)
        received = {position: dense[position] for position in staged.stage.dense}
        received |= self._read_rows(staged, frames) if staged.stage.rows else {}
        for position, length in staged.stage.packed:
            entry = self._all_entries[position]
            data, has_open_ids = codec.take_bytes(frames, length), position >= len(self.entries) and not entry.shape[0]
            received[position] = compression.unpack(data, entry.torch_dtype, entry.shape, has_open_ids)
        return received

    def _read_rows(self, staged: Staged, frames: Iterator[Any]) -> dict[int, Tensor]:
        shapes = [(count, self._all_entries[position].shape[1]) for position, count in staged.stage.rows]
        parts = staged.memory.row_gradients.rows(shapes, with_ids=True) if staged.memory else None
        if parts is None:
            parts = []
            for shape in shapes:
                parts += [codec.receive(torch.int64, shape[:1], frames), codec.receive(torch.float32, shape, frames)]
        received = {}
        for (position, _), ids, values in zip(staged.stage.rows, parts[::2], parts[1::2], strict=True):
            entry, table = self._all_entries[position], (position - len(self.entries)) % len(self.tables)
            if (ids.numpy()[1:] <= ids.numpy()[:-1]).any():
                raise DataError(f"A server was given ids of the table {entry.name} that do not rise.")
            received[position] = rules.sparse(self.checked_ids(table, ids)[None], values, entry.shape)
        return received

    def _state_of(self, number: int) -> dict[int, dict[str, Any]]:
        optimizer = self._optimizers[number]
        live = optimizer.state if optimizer else {}
        states = {position: live[value] for position, value in enumerate(self.values) if value in live}
        if (own := self._own_states[number]) and (saved := own.save()):
            states[OWN_STATE] = saved
        return self._states[number] | states

    def _set_rates(self, rates: bytes) -> None:
        """Builds an optimizer anew, with its state, when its groups have gained parameters of this shard."""
        if rates == self._rates:
            return
        self._rates = rates
        self._moved_by_rows = set()
        for number, groups in enumerate(decode_rates(rates)):
            scopes = [[self._positions[i] for i in group.pop("params") if i in self._positions] for group in groups]
            for group, scope in zip(groups, scopes, strict=True):
                self._table_rules |= dict.fromkeys(group.pop("tables", ()), (self._kinds[number], group.copy()))
                if optimizers.moves_only_given_rows(self._kinds[number], group):
                    self._moved_by_rows.update(scope)
            used = [at for at, scope in enumerate(scopes) if scope]
            groups, scopes = [groups[at] for at in used], [scopes[at] for at in used]
            optimizer, own = self._optimizers[number], self._own_states[number]
            if optimizer and own and scopes == self._scopes[number]:
                for at, present, group in zip(used, optimizer.param_groups, groups, strict=True):
                    present.update(own.scripts_options(at, optimizers.for_cpu(group)))
                continue
            self._states[number] = self._state_of(number)
            self._scopes[number] = scopes
            self._optimizers[number] = self._own_states[number] = None
            if scopes:
                for group, scope in zip(groups, scopes, strict=True):
                    group["params"] = [self.values[position] for position in scope]
                optimizer = optimizers.build(self._kinds[number], self.layout.recipes[number], groups)
                for position in self._states[number].keys() & {position for scope in scopes for position in scope}:
                    optimizer.state[self.values[position]] = self._states[number].pop(position)
                self._optimizers[number] = optimizer
                own = self._own_states[number] = OwnState(optimizer, used)
                own.load(self._states[number].get(OWN_STATE, {}))


def _writes_in(staged: Staged) -> Any:
    """They are its last frames."""
    if not (length := staged.stage.writes):
        return {}
    return tree.loads(codec.take_bytes(iter(staged.frames[-math.ceil(length / codec.CHUNK) :]), length))
