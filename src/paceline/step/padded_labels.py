"""Warns a script that calls `update` without a weight on labels of which some do not count."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from paceline.data import batch

_IGNORED = -100
_WARNING = (
    "The batch has labels of -100, so its loss is probably a mean over the other labels, but `update` weights slices "
    "by their examples. The result then depends on the number of workers. Give the count that the mean divides by: "
    "session.update(loss, weight=(labels != -100).sum()), with labels[:, 1:] if the model shifts them. "
    "If the loss is a mean over examples, say so with weight=len(labels)."
)


class PaddedLabels:
    """Looks at the first batches and a sample of the later ones, since on a GPU each look is a wait."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._updates = 0
        self._seen: Any = None

    def see(self, data: Any) -> None:
        """A batch, or the labels that the model is called with."""
        if self._updates < 16 or self._updates % 61 == 0:
            self._seen = data if self._seen is None else (self._seen, data)

    def on_update(self, has_weight: bool) -> None:
        """Checks what was seen since the last one."""
        seen, self._seen = self._seen, None
        self._updates += 1
        if seen is not None and not has_weight and any(map(_is_padded, batch.tensors(seen))):
            self._warn(_WARNING)


def takes_labels(model: nn.Module) -> bool:
    """Whether it computes its own loss, as Hugging Face models do."""
    forward = getattr(model, "_orig_mod", model).forward
    return inspect.ismethod(forward) and "labels" in inspect.signature(forward).parameters


def _is_padded(tensor: Tensor) -> bool:
    """Labels are -100 or an index."""
    is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_nested or tensor.is_sparse)
    return is_integer and tensor.is_signed() and tensor[tensor < 0].unique().tolist() == [_IGNORED]
