"""Refuses ids that Keras would round or cut on their way to a table, where they would share rows."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import keras
from paceline.data.batch import tensors
from paceline.errors import DataError, UsageError
from paceline.keras import backends

_EXACT = {"int64": 2**64, "uint64": 2**64, "float64": 2**53, "float32": 2**24, "float16": 2**11, "bfloat16": 2**8}
_OF_OTHER_TYPES = 2**31
_REMEDY = 'Keep them int64 from the data to the layer, as with keras.Input(shape, dtype="int64").'
_HASH_THEM = "Pass integers; paceline.hash_ids makes them."


def exact_ids(dtype: str) -> int:
    """How many ids are safe in this type. Larger ones may have been made to fit it."""
    return _EXACT.get(dtype, _OF_OTHER_TYPES)


def make_room_for(ids: int) -> None:
    """Turns on 64-bit types, if a table of so many ids needs them."""
    if _would_be_cut(ids):
        backends.current().keep_64_bits()


def check_type(table: str, ids: int, dtype: str) -> None:
    """Raises unless a table of so many ids can trust those that reach it in this type."""
    if dtype in ("string", "bool"):
        raise DataError(f"The table {table} got ids of {dtype}. {_HASH_THEM}")
    if _would_be_cut(ids):
        raise UsageError(
            f"The table {table} needs 64-bit ids, and the script has turned them off. Leave Keras's x64_mode, and "
            "JAX's jax_enable_x64, as the layer has set them."
        )
    if ids > exact_ids(dtype):
        raise DataError(f"The table {table} got ids of {dtype}, which cannot tell all its ids apart. {_REMEDY}")


def check_unsigned(batch: Any) -> None:
    """Raises if the batch has a type that Keras lacks."""
    if keras.config.backend() == "torch" and any(tensor.dtype is torch.uint64 for tensor in tensors(batch)):
        raise DataError("Keras on torch has no uint64. Pass `ids.view(np.int64)`, which stand for the same rows.")


class InputCheck:
    """Looks at a batch for what `check_type` cannot see: ids that an Input narrows, and the model widens again."""

    def __init__(self, model: Any, has_large_table: Callable[[Any], bool]) -> None:
        graph = getattr(model, "_functional", None) or model
        nodes = [node for level in getattr(graph, "_nodes_by_depth", {}).values() for node in level]
        given = [tensor for node in nodes if has_large_table(node.operation) for tensor in node.input_tensors]
        self._watched = {id(source) for tensor in given for source in keras.utils.get_source_inputs(tensor)}
        self._inputs = list(graph.inputs) if self._watched else []

    def check(self, batch: Any) -> None:
        """Raises if an id on its way to a large table does not fit its own type, or its Input's."""
        if not self._inputs:
            return
        x = keras.utils.unpack_x_y_sample_weight(batch)[0]
        is_by_name = isinstance(x, Mapping) and all(one.name in x for one in self._inputs)
        leaves = [x[one.name] for one in self._inputs] if is_by_name else keras.tree.flatten(x)
        for one, leaf in zip(self._inputs, leaves, strict=False):
            if id(one) not in self._watched:
                continue
            if _is_text(leaf) and (one.dtype != "string" or keras.config.backend() != "tensorflow"):
                raise DataError(f"The input {one.name} leads to a table, and has strings. {_HASH_THEM}")
            if not isinstance(leaf, Tensor) or not leaf.numel():
                continue
            types = (str(leaf.dtype).removeprefix("torch."), one.dtype)
            limit = exact_ids(narrowest := min(types, key=exact_ids))
            if limit < 2**64 and any("int" in each for each in types) and leaf.double().abs().max() >= limit:
                raise DataError(
                    f"The input {one.name} leads to a table, and has ids that do not fit {narrowest}. {_REMEDY}"
                )


def _is_text(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and any(isinstance(first, str | bytes) for first in leaf.flat[:1])


def _would_be_cut(ids: int) -> bool:
    return ids > _OF_OTHER_TYPES and not backends.current().keeps_64_bits()
