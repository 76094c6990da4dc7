"""Warns a script that calls `update` without a weight on a loss that is a mean over tokens."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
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
_UNEVEN = (
    "The loss is a mean over {terms:g} labels of {size} examples, but `update` weights slices by their examples. The "
    "result then depends on the number of workers. Give the count that the mean divides by, or the sum of its class "
    "weights: session.update(loss, weight=count). To weight by examples, say so with weight=len(examples)."
)
_MEAN = 1
"""As autograd records a loss's reduction."""
_NEAR = 4
"""How many operations may lie between a cross entropy and the loss."""


class PaddedLabels:
    """Looks at the first batches and a sample of the later ones, since on a GPU each look is a wait."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._updates = 0
        self._has_warned = False
        self._seen: Any = None

    def see(self, data: Any) -> None:
        """A batch, or the labels that the model is called with."""
        if self._is_due:
            self._seen = data if self._seen is None else (self._seen, data)

    def on_update(self, has_weight: bool, loss: Tensor | None = None, size: int = 0) -> None:
        """Checks what was seen since the last one, and what the `loss` of `size` examples divides by."""
        seen, self._seen = self._seen, None
        looks = self._is_due and not (has_weight or self._has_warned)
        self._updates += 1
        if looks and seen is not None and any(map(_is_padded, batch.tensors(seen))):
            self._has_warned = True
            self._warn(_WARNING)
        elif looks and size and (uneven := [terms for terms in divisors(loss) if terms % size]):
            self._has_warned = True
            self._warn(_UNEVEN.format(terms=uneven[0], size=size))

    @property
    def _is_due(self) -> bool:
        return self._updates < 16 or self._updates % 61 == 0


def takes_labels(model: nn.Module) -> bool:
    """Whether it computes its own loss, as Hugging Face models do."""
    forward = getattr(model, "_orig_mod", model).forward
    return inspect.ismethod(forward) and "labels" in inspect.signature(forward).parameters


def divisors(loss: Tensor | None) -> Iterator[float]:
    """What the cross entropies at the end of its graph divide by, wherever their labels were masked or flattened."""
    nodes: set[Any] = {getattr(loss, "grad_fn", None)}
    for _ in range(_NEAR):
        nodes.discard(None)
        for node in nodes:
            # A saved tensor that has hooks, as under activation checkpointing, cannot be read for free.
            saved = getattr(node, "_raw_saved_total_weight", None)
            if saved is None or getattr(saved, "unpack_hook", None) or node._saved_reduction != _MEAN:  # noqa: SLF001
                continue
            with suppress(RuntimeError):  # The script's own backward pass has freed it.
                if (total := node._saved_total_weight).dtype.itemsize >= 4:  # noqa: SLF001
                    yield float(total)
        nodes = {earlier for node in nodes for earlier, _ in node.next_functions}


def _is_padded(tensor: Tensor) -> bool:
    """Labels are -100 or an index."""
    is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_nested or tensor.is_sparse)
    return is_integer and tensor.is_signed() and tensor[tensor < 0].unique().tolist() == [_IGNORED]
