"""Tracks which buffers a step has changed, so that the change can be shared or undone."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor

from paceline.errors import PacelineWarning, UsageError
from paceline.tensors import tree
from paceline.tensors.inventory import Inventory, cannot_follow
from paceline.tensors.readings import Readings, Readout
from paceline.tensors.rules import BufferTerm


class Buffers:
    """A replica's buffers as they were before the step, to find or undo what the step changed.

    It compares contents, since kernels update running statistics without raising a tensor's version.
    Buffers of one dtype are joined, which costs a GPU one wait and not one for each.
    """

    def __init__(self, inventory: Inventory, follow: Callable[[], None]) -> None:
        """`follow` makes a buffer late once it has another shape."""
        self._inventory = inventory
        self._follow = follow
        self._first = len(inventory.parameters)
        self._groups: dict[tuple[torch.dtype, torch.device], list[int]] = {}
        for index in inventory.buffers:
            buffer = inventory.tensor(index)
            self._groups.setdefault((buffer.dtype, buffer.device), []).append(index)
        self.integers = {
            index - self._first
            for (dtype, _), indices in self._groups.items()
            for index in indices
            if not (dtype.is_floating_point or dtype.is_complex) and inventory.entries[index].kind != "counter"
        }
        """Those that take the first slice's value and have not been warned of, counted from the first buffer."""
        self._before: list[Tensor] = []
        """The values that all workers have in common."""
        self._start: list[Tensor] = []
        """Those, with what the script has done to them before the step."""
        self.remember()

    def renumber(self) -> None:
        """The inventory has more or fewer parameters."""
        shift, self._first = len(self._inventory.parameters) - self._first, len(self._inventory.parameters)
        for indices in self._groups.values():
            indices[:] = [index + shift for index in indices]

    def remember(self) -> None:
        """Copies the present values, which `changed` and `restore` then go by."""
        self._before = self._start = self.values()

    def begin_step(self) -> None:
        """From now on `restore` goes by the present values."""
        self._start = self.values()

    def values(self) -> list[Tensor]:
        """A copy of the present values, joined by dtype."""
        return [self._joined(indices, device) for (_, device), indices in self._groups.items()] if self.check() else []

    def set(self, values: list[Tensor]) -> None:
        """Writes what `values` gave into the model's buffers."""
        for index, value in self._views(values).items() if self.check() else ():
            self._inventory.tensor(index).data.copy_(value)

    @property
    def common(self) -> list[Tensor]:
        """The values that all workers have in common, as `values` gave them."""
        return self._before

    def spans_of(self, indices: Iterable[int]) -> list[list[tuple[int, int, int]]]:
        """For each tensor of `values`: those of these buffers that it has, each with the range of its elements."""
        chosen = set(indices)
        return [[span for span in self._spans(group) if span[0] in chosen] for group in self._groups.values()]

    def ask_were_written(self, readings: Readings) -> Readout:
        """For each dtype, whether any has changed since the step began."""
        return readings.add([(now != start).any() for now, start in zip(self.values(), self._start, strict=False)])

    def changed(self) -> dict[int, Tensor]:
        """The buffers that have changed, by index and on the CPU: their new values, or a counter's increment."""
        changes = {}
        for now, before, indices in zip(self.values(), self._before, self._groups.values(), strict=True):
            if torch.equal(now, before):
                continue
            now, before = now.cpu(), before.cpu()
            differs = (now != before).numpy()
            for index, start, stop in self._spans(indices):
                if differs[start:stop].any():
                    entry = self._inventory.entries[index]
                    value = now[start:stop] - before[start:stop] if entry.kind == "counter" else now[start:stop]
                    changes[index] = value.view(entry.shape)
        return changes

    def compare_slices(self, ours: list[Tensor], theirs: list[Tensor]) -> None:
        """Takes what `values` gave after two slices, and warns of an integer buffer in which they differ."""
        if not self.integers or all(a.is_floating_point() or a.equal(b) for a, b in zip(ours, theirs, strict=False)):
            return
        others = self._views(theirs)
        for index, value in self._views(ours).items():
            self.compare_terms(index, [(value, 1.0), (others[index], 1.0)])

    def compare_terms(self, index: int, terms: list[BufferTerm]) -> None:
        """As `compare_slices`, for the workers' values of one buffer."""
        if self.is_compared(index) and not all(tree.same(terms[0][0], value) for value, _ in terms[1:]):
            self.warn_of_unequal_slices(index)

    def is_compared(self, index: int) -> bool:
        """Whether it takes the first slice's value, and no warning has said so yet."""
        return index - self._first in self.integers

    def warn_of_unequal_slices(self, index: int) -> None:
        """Once for each buffer."""
        self.integers.discard(index - self._first)
        warnings.warn(
            f"The slices of a batch have left different values in the buffer {self._inventory.entries[index].name}. "
            "It holds no floats, so it takes the first slice's value, and what the others did is lost. "
            "Keep it in floats, which are averaged over the slices, or use a metric to count over the batch.",
            PacelineWarning,
            stacklevel=2,
        )

    def remembered(self) -> dict[int, Tensor]:
        """Views of the values that `remember` copied, by index."""
        return self._views(self._before)

    def edits(self) -> dict[int, Tensor]:
        """Between steps: copies of those that the script has changed."""
        return {index: self._inventory.tensor(index).detach().clone() for index in self.changed()}

    @contextmanager
    def keeping_edits(self, always: bool = False) -> Iterator[None]:
        """Around a load that ends with `remember`. An edit stays to be sent, unless another worker's has arrived."""
        edits, before, start = self.edits(), self._before, self._start
        yield
        if not edits:
            return
        before_of, start_of, common = self._views(before), self._views(start), self.remembered()
        self.begin_step()
        for index, value in edits.items():
            if always or torch.equal(common[index], before_of[index]):
                common[index].copy_(before_of[index])
                self._views(self._start)[index].copy_(start_of[index])
                self._inventory.tensor(index).data.copy_(value)

    def restore(self) -> None:
        """Undoes what the step has done."""
        self.set(self._start)

    def revert(self) -> None:
        """Goes back to the remembered values, to which all workers' changes apply."""
        self.set(self._before)

    def _views(self, values: list[Tensor]) -> dict[int, Tensor]:
        return {
            index: joined[start:stop].view(self._inventory.entries[index].shape)
            for indices, joined in zip(self._groups.values(), values, strict=True)
            for index, start, stop in self._spans(indices)
        }

    def _spans(self, indices: list[int]) -> list[tuple[int, int, int]]:
        stops = list(accumulate(math.prod(self._inventory.entries[index].shape) for index in indices))
        return list(zip(indices, [0, *stops], stops, strict=False))

    def _joined(self, indices: list[int], device: torch.device) -> Tensor:
        return torch.cat([self._inventory.tensor(index).detach().reshape(-1).to(device) for index in indices])

    def check(self) -> bool:
        """Makes sure that each has its first shape. False if there are none."""
        if self._groups and self._misfit():
            self._follow()
            if name := self._misfit():
                raise UsageError(self._inventory.refusal or cannot_follow(name))
        return bool(self._groups)

    def _misfit(self) -> str:
        for (dtype, _), indices in self._groups.items():
            for index in indices:
                buffer, entry = self._inventory.tensor(index), self._inventory.entries[index]
                if buffer is None or buffer.shape != entry.shape or buffer.dtype != dtype:
                    return entry.name
        return ""


class BufferMean:
    """The buffers after several slices: floating ones averaged by weight, and the others from the first slice."""

    def __init__(self) -> None:
        self.values: list[Tensor] = []
        self.weight = 0.0

    def add(self, values: list[Tensor], weight: float) -> None:
        """Takes what `Buffers.values` gave after a slice. One without weight does not count."""
        if weight:
            self.weight += weight
            share = weight / self.weight
            self.values = [_moved(*pair, share) for pair in zip(self.values, values, strict=False)] or values


def _moved(mean: Tensor, value: Tensor, share: float) -> Tensor:
    """An element that is the same in every slice keeps its exact value."""
    if not (value.is_floating_point() or value.is_complex()):
        return mean
    wide = torch.promote_types(value.dtype, torch.float32)
    mean, value = mean.to(wide), value.to(wide)
    return torch.where(mean == value, mean, mean * (1 - share) + value * share)
