"""What lossy compression has left out of one worker's gradients, to be added to its next (Seide et al., 2014)."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor


class Residuals:
    """Flat tensors, under their senders' keys. A replica holds them, a `Compressor` uses them, and checkpoints too.

    None is ever changed in place, so a dict of them is a snapshot.
    """

    def __init__(self) -> None:
        self._kept: dict[str, Tensor] = {}
        self._pending: dict[str, Tensor] = {}
        """Of the update that is being decided."""
        self._restored: dict[str, Tensor] = {}
        """From a checkpoint, until an applied update has used them."""

    def added_to(self, key: Hashable, tensor: Tensor) -> Tensor:
        """The flattened tensor plus its residual, in float32 or wider. It may share the tensor's memory."""
        total = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32)).flatten()
        residual = self._kept.get(repr(key), self._restored.get(repr(key)))
        return total + residual.to(total) if residual is not None and residual.shape == total.shape else total

    def propose(self, key: Hashable, residual: Tensor) -> None:
        """It replaces the old one if the update is applied."""
        self._pending[repr(key)] = residual

    def settle(self, applied: bool) -> None:
        """Keeps the new residuals if the gradient was applied. If not, its examples come again or are skipped."""
        if applied:
            self._kept |= self._pending
            self._restored = {key: value for key, value in self._restored.items() if key not in self._pending}
        self._pending = {}

    def forget(self) -> None:
        """Drops all but a checkpoint's, which wait for the first update."""
        self._kept, self._pending = {}, {}

    def export(self) -> dict[str, Tensor]:
        """As of the last applied update."""
        return self._restored | self._kept

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """The reverse of `export`."""
        self.forget()
        self._restored = dict(saved)
