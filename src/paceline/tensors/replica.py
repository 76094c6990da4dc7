"""A worker's own model and optimizers, as backends see them: numbered tensors, gradients and hyper-parameters."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn, optim

from paceline.errors import MismatchError, UsageError
from paceline.tensors import merging, rules, tree
from paceline.tensors.buffers import Buffers
from paceline.tensors.groups import Groups, ParameterGroups
from paceline.tensors.inventory import Inventory
from paceline.tensors.optimizer_states import load_by_name, state_by_name
from paceline.tensors.optimizers import check_needs_no_closure
from paceline.tensors.own_state import OwnState, inner_optimizers
from paceline.tensors.readings import Readings
from paceline.tensors.registrations import Registrations
from paceline.tensors.residuals import Residuals
from paceline.tensors.spare import Spare
from paceline.tensors.writes import WriteTracker, report_data_access

_NOT_CHANGED_AGAIN = (
    "The job has other parameters than this model{}, since the script changed its model while training. A restarted "
    "script must have made the same change before its next step. Make it in every epoch from that one on, unless it "
    "is made already; or before the Session opens."
)


@dataclass
class SharedState:
    """A private copy, on the CPU, of what all workers train together."""

    weights: dict[str, Any]
    """By each tensor's first name. A table is `Rows`, with its optimizer's state, and only if that was asked for."""
    optimizers: list[dict[str, Any]]
    """For each optimizer, its state by parameter name. Empty if it was not asked for."""
    strategy: dict[str, Any] = field(default_factory=dict)
    """What belongs to a strategy, under its name."""
    parameters: str = ""
    """The `digest` of the inventory that it is from, if that may be another model than this worker's is yet."""


class Replica:
    """One worker's model and optimizers. Backends take its gradients, apply updates, and copy its state in and out.

    Its methods name tensors by their indices in `inventory`, and optimizers by their positions in `optimizers`.
    """

    def __init__(self, model: nn.Module | Inventory, optimizers: Sequence[optim.Optimizer]) -> None:
        self.inventory = model if isinstance(model, Inventory) else Inventory(model)
        self.buffers = Buffers(self.inventory, lambda: self.follow(force=True))
        self.writes = WriteTracker(self.inventory)
        self.readings = Readings()
        self.residuals = Residuals()
        self.optimizers = list(optimizers)
        self._own_states = [OwnState(optimizer) for optimizer in optimizers]
        self._groups = ParameterGroups(self.inventory, self.optimizers, self._own_states)
        self._registrations = Registrations(self.inventory.found)
        self._deferred: SharedState | None = None
        """Loaded before the script's replay has changed its model as the job has."""
        self._lacking: list[str] = []
        """Parameters that the job has, and this model had not when it heard of them."""
        self._spare = Spare()
        self.is_applying = False
        """A call of an optimizer's `step` is not the script's."""
        for optimizer in optimizers:
            check_needs_no_closure(optimizer)
        self.rates()
        self._guards = ExitStack()

    @property
    def has_other_optimizers(self) -> bool:
        """Some optimizer is not PyTorch's, so it may keep copies of the weights, or draw random numbers."""
        return not all(own.is_known for own in self._own_states)

    @property
    def is_deferred(self) -> bool:
        """A loaded state waits for the script to change its model."""
        return self._deferred is not None

    def guard(self) -> None:
        """Until `release`, it follows the model, tables collect gradients, and the script's `optimizer.step` raises."""

        def refuse(*_: object) -> None:
            if not self.is_applying:
                raise UsageError(
                    "optimizer.step() was called while a Session is open, which would change this worker alone. "
                    "Replace zero_grad, backward and step with session.update(loss); or only `loss.backward()` with "
                    "session.backward(loss)."
                )

        for table in self.inventory.tables:
            table.reset_gradients(collect=True)
        handles = self._registrations.listen()
        for optimizer in (each for own in self.optimizers for each in (own, *inner_optimizers(own).values())):
            with suppress(AttributeError):  # A wrapper may not have called `Optimizer.__init__`.
                handles.append(optimizer.register_step_pre_hook(refuse))
        for handle in handles:
            self._guards.callback(handle.remove)

    def track_writes(self) -> None:
        """Until `release`, `writes` has what passes write into parameters."""
        self.writes.is_on = True
        self._guards.callback(setattr, self.writes, "is_on", False)
        self._guards.callback(report_data_access(self.writes.before_access, self._registrations.note_change))
        self.writes.settle()
        self.writes.begin("after an update")

    def follow(self, force: bool = False) -> None:
        """Takes over the script's changes to its model. With `force` it looks even if it has heard of none."""
        if not (force or self._registrations.has_changed):
            return
        inventory, version = self.inventory, self.inventory.version
        inventory.follow()
        self._registrations.expect(inventory.found)
        if inventory.version != version:
            self._groups.renumber()
            self.buffers.renumber()
            self.writes.renumber()
        if self._deferred and self._deferred.parameters == inventory.digest:
            self.load(self._deferred)

    def check_model(self, has_run: bool = False) -> None:
        """Raises unless the model is one that the job can train, and was already when it `has_run` this step's pass."""
        was_deferred = has_run and self._deferred is not None
        self.follow()
        if self.inventory.refusal:
            raise UsageError(self.inventory.refusal)
        if was_deferred or self._deferred or self._lacking:
            self._lacking = [name for name in self._lacking if name not in self.inventory.names]
            if was_deferred or self._deferred or self._lacking:
                raise MismatchError(_NOT_CHANGED_AGAIN.format(f", such as {self._lacking[0]}" if self._lacking else ""))

    def on_release(self, undo: Callable[[], None]) -> None:
        """Has `release` undo something that was done to the user's objects."""
        self._guards.callback(undo)

    def release(self) -> None:
        """Undoes `guard`, disconnects the tables from the servers, and frees what `expect_export` allocated."""
        self._spare.drop()
        self._guards.close()
        for table in self.inventory.tables:
            table.reset_gradients(collect=False)
            table.connect(None)

    def expect(self, data: Any) -> None:
        """Tells the tables which batch is about to go through the model."""
        if self.inventory.tables and (remote := self.inventory.tables[0].remote):
            remote.expect(data)

    def rates(self) -> bytes:
        """The optimizers' present groups and hyper-parameters, encoded. It is cheap while they stay the same."""
        self.follow()
        return self._groups.rates()

    def scope(self, optimizers: Sequence[int]) -> list[int]:
        """The indices of these optimizers' parameters, as of the last call of `rates`."""
        return self._groups.scope(optimizers)

    def groups(self) -> Groups:
        """The optimizers' groups, with parameters by name, for a checkpoint."""
        self.follow()
        return self._groups.by_name()

    def set_groups(self, saved: Groups, add_missing: bool) -> None:
        """Takes over hyper-parameters from `groups` or `decode_rates`. Groups that only the script has stay."""
        self.follow()
        self._groups.set(saved, add_missing)

    def trainable(self) -> dict[str, bool]:
        """Whether each parameter requires a gradient, by name."""
        self.follow()
        inventory = self.inventory
        return {e.name: p.requires_grad for e, p in zip(inventory.entries, inventory.parameters, strict=False)}

    def frozen(self) -> set[str]:
        """The names of the parameters that require no gradient."""
        return {name for name, trains in self.trainable().items() if not trains}

    def set_trainable(self, trainable: dict[str, bool]) -> None:
        """The reverse of `trainable`."""
        self.follow()
        names = self.inventory.names
        self._lacking = [name for name in trainable if name not in names]
        for name in trainable.keys() & names.keys():
            self.inventory.parameters[names[name]].requires_grad_(trainable[name])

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
        for number in self._groups.tables_of(optimizers) if self.inventory.tables else ():
            if (gradient := self.inventory.tables[number].gradient()) is not None:
                gradients[len(self.inventory.entries) + number] = gradient
        return gradients

    def set_gradients(self, gradients: dict[int, Tensor]) -> None:
        """Leaves these in `grad`, and no others."""
        for index, parameter in enumerate(self.inventory.parameters):
            if parameter.grad is not (gradient := gradients.get(index)):
                parameter.grad = gradient

    def apply(self, optimizers: Sequence[int], gradients: dict[int, Tensor], scale: float = 1.0) -> None:
        """Steps these optimizers with `gradients` times `scale`. It scales the parameters' gradients in place."""
        parameters, first_table = self.inventory.parameters, len(self.inventory.entries)
        for index, gradient in gradients.items():
            if index >= first_table:
                self._groups.update_table(index - first_table, gradient if scale == 1 else gradient * scale)
            elif scale != 1 or parameters[index].grad is not gradient:
                parameters[index].grad = gradient if scale == 1 else gradient.mul_(scale)
        self.is_applying = True
        try:
            for number in optimizers:
                self._own_states[number].step()
        finally:
            self.is_applying = False

    def apply_writes(self, writes: merging.Writes) -> None:
        """Before `apply`: merges what all slices have written into parameters and late buffers."""
        inventory = self.inventory
        merging.warn_unless_exact(writes)
        for name, some in writes.items():
            if inventory.names.get(name, math.inf) < len(inventory.parameters):
                merging.merge_into(inventory.parameters[inventory.names[name]].data, some)
            else:
                inventory.set_late(name, merging.merged_whole(some))

    def undo_passes(self) -> None:
        """Takes back what the step's passes have done to buffers and parameters."""
        self.buffers.restore()
        self.writes.undo()

    def edits(self) -> dict[str, Tensor]:
        """Between steps: copies of the buffers that the script has changed, which other workers have yet to get."""
        edits = {self.inventory.entries[index].name: value for index, value in self.buffers.edits().items()}
        return dict(tree.detach(edits | self.writes.edited_late()))

    def merge_buffers(self, changes: dict[int, list[rules.BufferTerm]]) -> None:
        """Undoes this worker's changes to its buffers, and then applies the merged changes of all workers."""
        self.buffers.revert()
        for index, terms in changes.items():
            self.buffers.compare_terms(index, terms)
            is_counter = self.inventory.entries[index].kind == "counter"
            rules.merge_buffer(self.inventory.tensor(index).data, terms, is_counter)

    def expect_export(self) -> None:
        """Starts to allocate, on a thread, the memory for an `export` with the optimizers' state."""
        states = (
            state for o in self.optimizers for state in getattr(o, "state", {}).values() if isinstance(state, dict)
        )
        self._spare.prepare([*self.inventory.parameters, *(value for state in states for value in state.values())])

    def export(self, with_optimizers: bool, copy: bool = True) -> SharedState:
        """The weights, and with `with_optimizers` the optimizers' state and the tables too.

        With `copy` it is a snapshot on the CPU. Without, it holds the live tensors.
        """
        self.follow(force=with_optimizers or not self._fits_inventory())
        inventory = self.inventory
        if deferred := self._deferred:
            return replace(deferred, weights=dict(deferred.weights))
        tensors = {entry.name: inventory.tensor(index) for index, entry in enumerate(inventory.entries)}
        weights = {name: tensor.detach() for name, tensor in (tensors | inventory.late_tensors()).items()}
        pairs = zip(self.optimizers, self._own_states, strict=True) if with_optimizers else ()
        states = [state_by_name(*pair, inventory) for pair in pairs]
        state = SharedState(
            *(tree.detach((weights, states), self._spare if with_optimizers else None) if copy else (weights, states))
        )
        for table in self.inventory.tables if with_optimizers else ():
            state.weights[table.name] = table.rows.frozen() if copy and not table.remote else table.rows
        return state

    def load(self, state: SharedState) -> None:
        """Copies the weights into the user's own tensors. The optimizers may keep `state`'s tensors, uncopied."""
        inventory, self._deferred = self.inventory, None
        self.follow(force=not self._fits_inventory())
        self.writes.settle()
        for index, entry in enumerate(inventory.entries):
            is_piece = inventory.follows == "nothing" and entry.name in state.weights
            if is_piece or (entry.fits(state.weights.get(entry.name)) and entry.fits(inventory.tensor(index))):
                inventory.tensor(index).data.copy_(state.weights[entry.name])
        is_early = state.parameters and state.parameters != inventory.digest
        late = {} if is_early else inventory.late_among(state.weights)
        for name, value in late.items():
            inventory.set_late(name, value)
        self.buffers.remember()
        self.writes.settle()
        if is_early:
            self._deferred = replace(state, weights=tree.detach(state.weights))
            return
        for table in self.inventory.tables:
            if state.weights.get(table.name, table.rows) is not table.rows:
                table.adopt(state.weights[table.name])
        self.load_optimizers(state.optimizers)

    def load_optimizers(self, saved: list[dict[str, Any]]) -> None:
        """Replaces the optimizers' state with `saved`, moved to each parameter's device."""
        for optimizer, own, states in zip(self.optimizers, self._own_states, saved, strict=False):
            load_by_name(optimizer, own, self.inventory, states)

    def _fits_inventory(self) -> bool:
        return all(entry.fits(self.inventory.tensor(index)) for index, entry in enumerate(self.inventory.entries))
