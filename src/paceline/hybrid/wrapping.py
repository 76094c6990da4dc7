"""Calls a module through a wrapper that understands only plain tensors, as checkpointing does."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from paceline.data.nesting import map_leaves
from paceline.hybrid.columns import Columns, LocalColumns, gathered, local_columns


def through(wrapper: Callable[..., Any], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `forward` as `wrapper(run, *tensors)`. The wrapper sees only flat, plain tensors, in and out."""
    inputs, with_inputs = _extract_tensors((args, kwargs))
    with_outputs: list[Callable[..., Any]] = []

    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        own_args, own_kwargs = with_inputs(*tensors)
        outputs, put_back = _extract_tensors(forward(*own_args, **own_kwargs))
        with_outputs.append(put_back)
        return tuple(outputs)

    results = wrapper(run, *inputs)
    return with_outputs.pop()(*results)


class _Slot:
    """Where a tensor was. It keeps none alive."""

    def __init__(self, leaf: Tensor | PackedSequence) -> None:
        self._packing = leaf[1:] if isinstance(leaf, PackedSequence) else None
        local = local_columns(leaf) if isinstance(leaf, Tensor) else None
        self._local: LocalColumns | None = local and replace(local, block=local.rows)

    def filled(self, tensor: Tensor) -> Any:
        if self._packing:
            return PackedSequence(tensor, *self._packing)
        return Columns.of(replace(self._local, block=tensor)) if self._local else tensor


def _extract_tensors(value: Any) -> tuple[list[Tensor], Callable[..., Any]]:
    """Its tensors, and what puts others in their places."""
    tensors: list[Tensor] = []

    def take(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):
            tensors.append(leaf.data)
        elif isinstance(leaf, Tensor):
            tensors.append(local.block if (local := local_columns(leaf)) else gathered(leaf))
        else:
            return leaf
        return _Slot(leaf)

    def put_back(*others: Tensor) -> Any:
        following = iter(others)
        return map_leaves(lambda leaf: leaf.filled(next(following)) if isinstance(leaf, _Slot) else leaf, structure)

    structure = map_leaves(take, value)
    return tensors, put_back
