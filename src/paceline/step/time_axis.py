"""Notices batches whose first axis is time, which their shapes cannot show, by what the model's layers get."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from paceline.data import batch
from paceline.errors import DataError, PacelineWarning

_WATCHED_BATCHES = 4
_REMEDY = "Put the examples on the first axis, and transpose each slice in the loop or in the model."


@dataclass
class Sighting:
    """A forward pre-hook, and what it has seen of a batch whose first two axes have these lengths."""

    axes: tuple[int, ...]
    refuses: bool
    is_time_first: bool = False
    may_be_time_first: bool = False
    cell: str = ""
    """The kind of a cell that has carried a state along the first axis, by the look of it."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model that the script makes meanwhile must not go on watching."""
        return Sighting, ((), False)

    def __call__(self, layer: Any, arguments: tuple[Any, ...]) -> None:
        given = arguments[0] if arguments else None
        if torch.compiler.is_compiling() or not isinstance(given, Tensor) or given.is_nested:
            return
        if isinstance(layer, nn.RNNCellBase):
            if given.ndim == 2 and self.axes[:1] != given.shape[:1] == self.axes[1:]:
                self.cell = type(layer).__name__
            return
        if given.ndim != 3:
            return
        time, examples = (1, 0) if layer.batch_first else (0, 1)
        if (given.shape[time], given.shape[examples]) != self.axes:
            return
        if self.axes[0] == self.axes[1]:  # Only a transposition on the way to the layer tells them apart.
            self.may_be_time_first |= given.stride(time) > given.stride(examples)
            return
        self.is_time_first = True
        if self.refuses:
            raise DataError(
                f"The batch was cut along its first axis, but the model's {type(layer).__name__} takes that axis for "
                f"time, so its sequences would be cut in pieces. {_REMEDY}"
            )


class TimeAxis:
    """Watches the recurrent and attention layers of `model`."""

    def __init__(self, model: nn.Module) -> None:
        kinds = nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention
        self._layers = [layer for layer in model.modules() if isinstance(layer, kinds)]
        self._watched = 0

    @property
    def is_due(self) -> bool:
        """Training is watched for its first few batches."""
        return bool(self._layers) and self._watched < _WATCHED_BATCHES

    @contextmanager
    def after_cutting(self, some: Any) -> Iterator[None]:
        """Goes around the passes on rows that were cut from a collated batch."""
        self._watched += 1
        with self.watching(some, refuses=True) as seen:
            yield
        if seen.cell:  # It may also be run on one example at a time, so this is no refusal.
            self._watched = _WATCHED_BATCHES
            warnings.warn(
                f"The batch was cut along its first axis, which the model may take for time: its {seen.cell} gets a "
                f"row for each place of the second. If it does, its sequences are cut in pieces. {_REMEDY}",
                PacelineWarning,
                stacklevel=2,
            )
        elif seen.may_be_time_first and self._watched == 1:
            warnings.warn(
                "The batch was cut along its first axis, which the model may take for time: both axes have length "
                f"{seen.axes[0]}. If it does, its sequences are cut in pieces. {_REMEDY}",
                PacelineWarning,
                stacklevel=2,
            )

    @contextmanager
    def watching(self, some: Any, refuses: bool = False) -> Iterator[Sighting]:
        """Goes around a forward pass on `some`."""
        shapes = (tensor.shape for tensor in batch.tensors(some) if tensor.ndim > 1 and not tensor.is_nested)
        seen = Sighting(tuple(next(shapes, ())[:2]) if self._layers else (), refuses)
        handles = [layer.register_forward_pre_hook(seen) for layer in self._layers]
        try:
            yield seen
        finally:
            for handle in handles:
                handle.remove()
