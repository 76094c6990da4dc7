"""Arrays as Keras's `fit` takes them, from NumPy or any backend: packed, counted and split."""

import math
from typing import Any

import numpy as np

import keras
from paceline.data.batch import from_tensorflow
from paceline.data.indexed import read_arrays
from paceline.data.nesting import map_leaves
from paceline.errors import UsageError


def is_arrays(x: Any) -> bool:
    """Whether `x` is arrays, perhaps nested, and not a dataset or a generator."""
    return all(hasattr(leaf, "shape") or np.isscalar(leaf) for leaf in keras.tree.flatten(x))


def as_arrays(x: Any, y: Any, sample_weight: Any) -> tuple[Any, int]:
    """The arrays packed as Keras's steps take them, and the number of examples."""
    for part in (x, y):
        _refuse_ragged_lists(part)
    if sample_weight is not None and keras.tree.is_nested(y) and not keras.tree.is_nested(sample_weight):
        sample_weight = keras.tree.map_structure(lambda _: sample_weight, y)
    given = (x,) if y is None and sample_weight is None else keras.utils.pack_x_y_sample_weight(x, y, sample_weight)
    return read_arrays(map_leaves(from_backend, given if isinstance(given, tuple) else (given,)))


def split(x: Any, y: Any, sample_weight: Any, fraction: float) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Two triples of (x, y, sample_weight): for training, and the last `fraction` for validation."""
    if not is_arrays(x):
        raise UsageError(f"validation_split needs arrays, and x is a {type(x).__name__}. Pass validation_data.")
    arrays, length = as_arrays(x, y, sample_weight)
    at = math.floor(length * (1.0 - fraction))
    if not 0 < at < length:
        raise UsageError(f"validation_split={fraction} leaves one side of {length} examples empty. Use another.")
    unpack = keras.utils.unpack_x_y_sample_weight
    return unpack(map_leaves(lambda a: a[:at], arrays)), unpack(map_leaves(lambda a: a[at:], arrays))


def from_backend(leaf: Any) -> Any:
    """Converts a JAX or TensorFlow tensor to a kind that Paceline's data sources read. Others pass through."""
    refuse_ragged(leaf)
    return np.asarray(leaf) if type(leaf).__module__.startswith("jax") else from_tensorflow(leaf)


def refuse_ragged(leaf: Any) -> None:
    """Raises for an array whose rows differ in length, or that is sparse in a way that cannot be cut into slices."""
    kind = type(leaf)
    if kind.__name__ == "SparseTensor" or kind.__module__.startswith(("scipy.sparse", "jax.experimental.sparse")):
        raise UsageError(
            f"The data has a {kind.__name__}, and a sparse input cannot be cut into slices. Make it dense, a batch "
            "at a time if it is large: in a PyDataset, or with dataset.map and tf.sparse.to_dense."
        )
    has_objects = isinstance(leaf, np.ndarray) and leaf.dtype == object and leaf.size > 0
    has_rows = has_objects and isinstance(leaf.flat[0], list | tuple | np.ndarray)
    if has_rows or kind.__name__ in ("RaggedTensor", "Jagged") or getattr(leaf, "is_nested", False) is True:
        raise _ragged("an array of lists" if has_rows else f"a {kind.__name__}")


def _refuse_ragged_lists(x: Any) -> None:
    """Keras takes a list of lists of numbers for one array."""
    is_lists = isinstance(x, list) and all(isinstance(row, list) and all(map(np.isscalar, row[:1])) for row in x)
    if is_lists and len(set(map(len, x))) > 1:
        raise _ragged("lists of different lengths")


def _ragged(what: str) -> UsageError:
    return UsageError(
        f"The data has {what}, and a ragged input cannot be cut into slices. Pad it, with keras.utils.pad_sequences, "
        "to_tensor() or dataset.padded_batch, and mask the padding with Embedding(mask_zero=True) or Masking."
    )
