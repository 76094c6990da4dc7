"""Remembers that a script's steps need all slices at the same moment, so that a worker runs its own as one."""

import logging

from torch import nn

_log = logging.getLogger("paceline")


class Joining:
    """The transaction finds the need, and the loader acts on it."""

    def __init__(self, model: nn.Module) -> None:
        has_sync = any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
        self._always = "The model has SyncBatchNorm" if has_sync else ""
        self._why = self._always
        self._has_said = False

    @property
    def is_required(self) -> bool:
        """For the rest of this `batches` call."""
        return bool(self._why)

    def begin_call(self) -> None:
        """Another loop may have another body."""
        self._why = self._always

    def require(self, why: str) -> None:
        """`why` begins a sentence of the log."""
        self._why = why

    def announce(self, slices: int) -> None:
        """Says once what joining costs."""
        if not self._has_said:
            self._has_said = True
            _log.warning(
                "%s, so this worker runs its %d slices as one. The update still covers the whole batch, but the "
                "memory, random draws and batch statistics are not those of separate slices.",
                self._why or "A batch has come back between two of its updates",
                slices,
            )
