"""Tracks which buffers a step has changed, so that the change can be shared or undone."""

from itertools import accumulate

import torch
from torch import Tensor

from paceline.errors import UsageError
from paceline.tensors.inventory import Inventory


class Buffers:
    """A replica's buffers as they were before the step, to find or undo what the step changed.

    It compares contents, since kernels update running statistics without raising a tensor's version.
    Buffers of one dtype are joined, which costs a GPU one wait and not one for each.
    """

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._groups: dict[tuple[torch.dtype, torch.device], list[int]] = {}
        for index in inventory.buffers:
            buffer = inventory.tensor(index)
            self._groups.setdefault((buffer.dtype, buffer.device), []).append(index)
        self._before: list[Tensor] = []
        self.remember()

    def remember(self) -> None:
        """Copies the present values, which `changed` and `restore` then go by."""
        self._before = [self._joined(indices) for indices in self._groups.values()]

    def changed(self) -> dict[int, Tensor]:
        """The buffers that have changed, by index and on the CPU: their new values, or a counter's increment."""
        changes = {}
        for indices, before in zip(self._groups.values(), self._before, strict=True):
            now = self._joined(indices)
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

    def remembered(self) -> dict[int, Tensor]:
        """Views of the values that `remember` copied, by index."""
        return {
            index: before[start:stop].view(self._inventory.entries[index].shape)
            for indices, before in zip(self._groups.values(), self._before, strict=True)
            for index, start, stop in self._spans(indices)
        }

    def restore(self) -> None:
        """Writes the remembered values back into the model's buffers."""
        for index, value in self.remembered().items():
            self._inventory.tensor(index).data.copy_(value)

    def _spans(self, indices: list[int]) -> list[tuple[int, int, int]]:
        stops = list(accumulate(self._inventory.tensor(index).numel() for index in indices))
        return list(zip(indices, [0, *stops], stops, strict=False))

    def _joined(self, indices: list[int]) -> Tensor:
        flat = []
        for index in indices:
            buffer, entry = self._inventory.tensor(index), self._inventory.entries[index]
            if buffer.shape != entry.shape:
                raise UsageError(
                    f"The buffer {entry.name} changed shape from {list(entry.shape)} to {list(buffer.shape)}, so it "
                    "cannot be shared. Give it a fixed shape, or register it with persistent=False."
                )
            flat.append(buffer.detach().reshape(-1))
        return torch.cat(flat)
