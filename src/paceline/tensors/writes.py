"""Finds what forward passes write into parameters and late buffers, so that it can be shared or undone.

A copy of every parameter at every step would cost too much. So there are copies of the small ones, of those that have
been written before, and of one whose `.data` is asked for. A write to any other shows in its version.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from paceline.tensors import tree
from paceline.tensors.inventory import Inventory
from paceline.tensors.merging import FIRST, OVERRULED, Write, Writes, difference, on_host, warn_unless_exact
from paceline.tensors.readings import Readings, Readout

_SMALL_BYTES, _SMALL_COUNT = 1 << 16, 64
"""So many of the smallest parameters are always copied, up to this size in all."""
_FIRST_BYTES = 1 << 26
"""The same in a worker's first step, where most layers that write show themselves."""
_EXPECTED_UPDATES = 1024
"""A parameter that has not been written for so long is no longer copied."""
_DEVICE_BYTES = 1 << 28
"""Copies beyond this go to the host."""
Span = Literal["closed", "after an update", "pass", "step"]
"""What is being watched. After an update the script may edit the weights, so nothing is undone until a pass begins."""


class WriteTracker:
    """A `Replica`'s. The transaction says when steps and slices begin and end, and backends send `pending`."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self.is_on = False
        """A lone process that runs a batch in one pass has nothing to share."""
        self.pending: Writes = {}
        """Of the update in the making. The tensors do not have them, unless there was no copy to go back to."""
        self.written: dict[int, float] = {}
        """The parameters that passes write, each with the update until which a further write is expected."""
        self.flipped: list[str] = []
        """Those in `pending` whose only change is one bit, and that no earlier pass has written."""
        self._held: Writes = {}
        """From passes that no applied update covers. A layer may write only once, so they go with the next one."""
        self._span: Span = "closed"
        self._updates = 0
        self._versions: list[int] = []
        self._small: list[list[int]] = []
        self._small_copies: list[Tensor] = []
        self._has_changed: Readout | None = None
        self._copies: dict[int, Tensor] = {}
        self._copied_bytes = 0
        self._late_copies: dict[str, Tensor] = {}
        self._reshaped: set[str] = set()
        self._late_in_common: dict[str, Tensor] = {}
        self.renumber()

    @property
    def unshared(self) -> set[str]:
        """The tensors that may have writes which other workers have yet to get."""
        return self.pending.keys() | self._held.keys()

    def renumber(self) -> None:
        """For the inventory's present parameters."""
        inventory, span, self._span = self._inventory, self._span, "closed"
        renormed = [
            m for m in inventory.found.all_modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.max_norm
        ]
        self.written = {
            inventory.index_of[id(m.weight)]: math.inf for m in renormed if id(m.weight) in inventory.index_of
        }
        groups: dict[object, list[int]] = {}
        for index in self._smallest(_SMALL_BYTES)[:_SMALL_COUNT]:
            groups.setdefault((inventory.parameters[index].dtype, inventory.parameters[index].device), []).append(index)
        self._small = list(groups.values())
        self.begin(span)

    def begin(self, span: Span) -> None:
        """Goes by the present values from now on. What a pass outside any step has written is kept for the next."""
        if not self.is_on or span == "closed":
            return
        self._keep_passes()
        parameters, self._span = self._inventory.parameters, span
        self._versions, self._has_changed = _versions(parameters), None
        self._small_copies = [self._joined(indices) for indices in self._small]
        self._copies, self._copied_bytes = {}, 0
        for index in self.written if self._updates else [*self.written, *self._smallest(_FIRST_BYTES)]:
            self._copy(index)
        self._late_copies = {name: t.detach().clone() for name, t in self._inventory.late_tensors().items()}

    def begin_pass(self) -> None:
        """The model is being called."""
        if self._span in ("closed", "after an update"):
            self.begin("pass")

    @contextmanager
    def overlooking(self) -> Iterator[None]:
        """Around Paceline's own change of the weights, as by a pull."""
        self._keep_passes()
        span, self._span = self._span, "closed"
        yield
        self.begin(span)

    def before_access(self, parameter: nn.Parameter) -> None:
        """The script asks for `parameter.data`, through which a write leaves no trace."""
        index = self._inventory.index_of.get(id(parameter)) if self._span in ("pass", "step") else None
        if index is not None and _versions([parameter]) == [self._versions[index]]:
            self._copy(index)

    def ask_for_changes(self, readings: Readings) -> None:
        """So that the next `end_slice` needs no wait of its own for the device, unless something has been written."""
        if self.is_on and self._span != "closed":
            pairs = zip(self._small, self._small_copies, strict=True)
            self._has_changed = readings.add([(self._joined(indices) != before).any() for indices, before in pairs])

    def end_slice(self, weight: float) -> None:
        """Adds the slice's writes to `pending`, and undoes them."""
        if self._span != "closed":
            found = self._find(weight or OVERRULED, undo=self._span != "after an update")
            for name, write in found.items():
                self.pending.setdefault(name, []).append(write)
            self._span = "step"
            if found:
                self.begin("step")

    def finish(self) -> None:
        """After an update's last slice."""
        self._span, self._copies = "closed", {}
        self._updates += 1
        self.written = {index: until for index, until in self.written.items() if until > self._updates}
        self._reshaped.clear()
        warn_unless_exact(self.pending)
        for name, held in self._held.items():
            self.pending.setdefault(name, []).extend(held)
        self._held = {}

    def drop_flipped(self) -> list[str]:
        """Gives their names. The parameters have their old values back already."""
        flipped, self.flipped = self.flipped, []
        self.pending = {name: writes for name, writes in self.pending.items() if name not in flipped}
        return flipped

    def undo(self) -> None:
        """The update does not count."""
        if self._span in ("pass", "step") and self._find(OVERRULED, undo=True, hold_rest=True):
            self._span = "step"
            self.begin("step")
        pending, self.pending, self.flipped = self.pending, {}, []
        for name, writes in pending.items():
            self._hold(name, writes)

    def settle(self) -> None:
        """An update has been applied, or a state loaded, so all workers have the same."""
        if self.is_on:
            self.pending, self._held, self._span, self.flipped = {}, {}, "closed", []
            self.note_common(self._inventory.late)
        self._inventory.new.clear()

    def note_common(self, names: Iterable[str]) -> None:
        """All workers have these late buffers as they are now."""
        late = self._inventory.late_tensors()
        self._late_in_common |= {name: late[name].detach().clone() for name in names if name in late}

    def forget_common(self, names: Iterable[str]) -> None:
        """Other workers have yet to get these late buffers."""
        for name in names:
            self._late_in_common.pop(name, None)

    def edited_late(self) -> dict[str, Tensor]:
        """The late buffers that other workers have yet to get."""
        late = self._inventory.late_tensors()
        return {name: t for name, t in late.items() if not tree.same(t, self._late_in_common.get(name))}

    def _keep_passes(self) -> None:
        """After a pass outside any step the script may have edited weights, so only expected writes are kept."""
        if self._span == "pass":
            self._span = "closed"
            for index in self.written.keys() & self._copies.keys():
                if write := difference(self._copies[index], self._inventory.parameters[index].detach(), OVERRULED):
                    self._hold(self._inventory.entries[index].name, [write])

    def _expect(self, index: int) -> None:
        self.written[index] = max(self.written.get(index, 0), self._updates + _EXPECTED_UPDATES)

    def _find(self, weight: float, undo: bool, hold_rest: bool = False) -> dict[str, Write]:
        """What has been written since `begin`. With `hold_rest`, what cannot be undone is held."""
        inventory, found, lasting = self._inventory, {}, {}
        copies, expected = self._changed_small() | self._copies, set(self.written)
        if (versions := _versions(inventory.parameters)) != self._versions:
            changed = {index for index, (a, b) in enumerate(zip(versions, self._versions, strict=True)) if a != b}
            for index in changed:
                self._expect(index)
            for index in changed.difference(copies, *self._small):
                lasting[inventory.entries[index].name] = Write(
                    None, on_host(inventory.parameters[index]), weight, False
                )
            self._versions = versions
        for index, before in copies.items():
            now = inventory.parameters[index].detach()
            if write := difference(before, now, weight):
                found[inventory.entries[index].name] = write
                if index not in expected and _differ_in_one_bit(before, now):
                    self.flipped.append(inventory.entries[index].name)
                self._expect(index)
                if undo:
                    now.data.copy_(before)
        for name in inventory.new & inventory.names.keys():
            lasting[name] = Write(None, on_host(inventory.tensor(inventory.names[name])), FIRST)
        for name, now in self.edited_late().items() if inventory.late else ():
            found[name] = Write(None, on_host(now), weight, is_exact=name not in self._reshaped)
            if name not in self._late_copies or self._late_copies[name].shape != now.shape:
                self._reshaped.add(name)  # It stays so, since its module may remember the new shape.
            elif undo:
                now.data.copy_(self._late_copies[name])
        for name, write in lasting.items() if hold_rest else ():
            self._hold(name, [write])
        return found | lasting

    def _hold(self, name: str, writes: list[Write]) -> None:
        """Late buffers and new parameters need no holding, since they are sent until an update is applied."""
        sound = [w._replace(weight=OVERRULED) for w in writes if w.weight != FIRST and bool(w.values.isfinite().all())]
        if sound and name in self._inventory.names:
            is_whole = any(write.where is None for write in sound)
            self._held[name] = sound if is_whole else self._held.get(name, []) + sound

    def _changed_small(self) -> dict[int, Tensor]:
        parameters = self._inventory.parameters
        copies: dict[int, Tensor] = {}
        has_changed, self._has_changed = self._has_changed, None
        if has_changed and not any(has_changed.get()):
            return copies
        for indices, before in zip(self._small, self._small_copies, strict=True):
            if not torch.equal(self._joined(indices), before):
                pieces = before.split([parameters[index].numel() for index in indices])
                copies |= {i: piece.view(parameters[i].shape) for i, piece in zip(indices, pieces, strict=True)}
        return copies

    def _copy(self, index: int) -> None:
        if index not in self._copies:
            parameter = self._inventory.parameters[index].detach()
            self._copied_bytes += parameter.nbytes
            self._copies[index] = parameter.clone() if self._copied_bytes < _DEVICE_BYTES else on_host(parameter)

    def _joined(self, indices: list[int]) -> Tensor:
        parameters = self._inventory.parameters
        with torch.no_grad():
            return torch.cat([each if (each := parameters[index]).ndim == 1 else each.reshape(-1) for index in indices])

    def _smallest(self, budget: int) -> list[int]:
        entries, chosen = self._inventory.entries, []
        for index in sorted(range(len(self._inventory.parameters)), key=lambda index: entries[index].nbytes):
            if (budget := budget - entries[index].nbytes) >= 0:
                chosen.append(index)
        return chosen


def report_data_access(callback: Callable[[nn.Parameter], None], on_resize: Callable[[], None]) -> Callable[[], None]:
    """Has every use of a parameter's `.data` call `callback` first, until the result is called."""
    plain: Any = Tensor.data

    def get(parameter: nn.Parameter) -> Any:
        callback(parameter)
        return plain.__get__(parameter)

    def set_(parameter: nn.Parameter, value: Tensor) -> None:
        callback(parameter)
        if (value.shape, value.dtype) != (parameter.shape, parameter.dtype):
            on_resize()
        plain.__set__(parameter, value)

    nn.Parameter.data = property(get, set_)  # type: ignore[assignment]
    return lambda: delattr(nn.Parameter, "data")


def _differ_in_one_bit(before: Tensor, now: Tensor) -> bool:
    """A lone number is left out, since halving it changes one bit."""
    changes = tree.bytes_of(tree.packed(before)) ^ tree.bytes_of(tree.packed(now))
    return now.numel() > 1 and int(changes.count_nonzero()) == 1 and int(changes.max()).bit_count() == 1


def _versions(parameters: list[nn.Parameter]) -> list[int]:
    return [parameter._version for parameter in parameters]  # noqa: SLF001
