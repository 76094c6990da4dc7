"""Pure functions on nested batches: count, cut, convert, join and hash them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from paceline import arrow, jagged
from paceline.data.nesting import children, is_column, leaves, map_leaves, rebuild, rows
from paceline.errors import DataError
from paceline.jagged import Jagged, as_jagged, is_jagged

_NUMPY = (np.ndarray, np.generic)
_SAMPLED_VALUES = 1024


def unpack(batch: Any) -> tuple[Any, Any | None]:
    """A pair is (inputs, targets); a tensor, a mapping or a 1-tuple is inputs alone."""
    if not isinstance(batch, (tuple, list)) or children(batch) is None:
        return batch, None
    if len(batch) not in (1, 2):
        raise DataError(
            f"A batch has {len(batch)} items, so its inputs cannot be told from its targets. "
            "Make it a pair (inputs, targets), where either may be a tuple or a dict: ((a, b), labels)."
        )
    return batch[0], batch[1] if len(batch) == 2 else None


def count(inputs: Any, targets: Any = None) -> int:
    """The number of examples: from the targets, else from the first input with a batch axis."""
    if type(targets) is Tensor and targets.ndim:  # Most steps.
        return targets.size(0)
    for leaf in leaves((targets, inputs)):
        if (size := rows(from_tensorflow(leaf))) is not None:
            return size
    raise DataError(
        f"The examples in a batch of type {type(inputs).__name__} cannot be counted: nothing in it has a "
        "batch axis. Give it a tensor, an array or a list of strings with one row for each example."
    )


def cut(batch: Any, start: int, stop: int, size: int) -> Any:
    """Rows `start` to `stop` of every leaf that has `size` rows, as views. Other leaves pass whole."""
    return _cut(batch, start, stop, size, [])


def _cut(batch: Any, start: int, stop: int, size: int, known: list[Tensor]) -> Any:
    inside = children(batch)
    if inside is None:
        if rows(batch) != size:
            return batch
        if is_jagged(batch):
            return jagged.like(batch, as_jagged(batch)[start:stop], known)
        if isinstance(batch, Tensor) and batch.is_sparse:
            return batch.narrow_copy(0, start, stop - start)
        return batch[start:stop]
    if lists_examples(batch, size):
        return batch[start:stop]
    return rebuild(batch, [_cut(child, start, stop, size, known) for child in inside])


def reordered(batch: Any, order: np.ndarray) -> Any:
    """With the rows of every leaf that has as many as `order` in that order."""
    known: list[Tensor] = []

    def change(leaf: Any) -> Any:
        if rows(leaf) != len(order):
            return leaf
        if is_jagged(leaf):
            return jagged.like(leaf, as_jagged(leaf)[order], known)
        if arrow.is_arrow(leaf):
            return leaf.take(order)
        return leaf[order] if isinstance(leaf, Tensor | np.ndarray) else [leaf[row] for row in order]

    return map_leaves(change, batch)


def lists_examples(node: Any, size: int) -> bool:
    """Whether a list has an item per example, such as images of different sizes, not an item per field."""
    if type(node) is not list or len(node) != size:
        return False
    fields = sum(any(rows(leaf) == size for leaf in leaves(item)) for item in node)
    return 2 * fields < size


def from_tensorflow(leaf: Any) -> Any:
    """A TensorFlow tensor as NumPy, without importing TensorFlow. Anything else is left as it is."""
    if type(leaf).__module__.startswith("tensorflow") and hasattr(leaf, "numpy"):
        return leaf.numpy()
    return leaf


def from_arrow(batch: Any) -> Any:
    """Arrow columns of numbers as NumPy arrays, and those of lists of numbers as `Jagged`. Others stay Arrow."""
    return _from_arrow(batch, "batch") if any(map(arrow.is_arrow, leaves(batch))) else batch


def _from_arrow(node: Any, name: str) -> Any:
    if (inside := children(node)) is not None:
        keys = node if isinstance(node, Mapping) else range(len(inside))
        return rebuild(node, [_from_arrow(child, f"{name}[{key!r}]") for key, child in zip(keys, inside, strict=True)])
    if not arrow.is_arrow(node):
        return node
    if arrow.is_numbers(node.type):
        return arrow.numbers(node, name)
    if not arrow.is_lists_of_numbers(node.type):
        return arrow.combined(node)
    values, lengths = arrow.lists_of_numbers(node, name)
    width = getattr(node.type, "list_size", None)
    return Jagged(values, lengths=lengths) if width is None else values.reshape(len(node), width)


def _from_numpy(leaf: Any, float_dtype: torch.dtype) -> Any:
    if isinstance(leaf, Jagged):
        return jagged.changed(leaf, lambda part: part.to(float_dtype) if part.dtype is torch.float64 else part)
    if not isinstance(leaf, _NUMPY) or leaf.dtype.kind not in "biufc":
        return leaf
    array = np.asarray(leaf)
    shareable = array.flags.writeable and array.dtype.isnative
    if not shareable or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    tensor = torch.from_numpy(array)
    if tensor.dtype is torch.float64:
        return tensor.to(float_dtype)
    return tensor.long() if tensor.dtype is torch.int32 else tensor


def to_tensors(batch: Any, float_dtype: torch.dtype) -> Any:
    """NumPy numbers as tensors: float64 becomes `float_dtype` and int32 int64. Tensors stay as they are."""
    return map_leaves(lambda leaf: _from_numpy(from_tensorflow(leaf), float_dtype), batch)


def to_device(batch: Any, device: torch.device | str, float_dtype: torch.dtype) -> Any:
    """`to_tensors`, on `device`. A tensor that is there already comes back as the same object."""
    target = torch.device(device)

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            leaf = _from_numpy(from_tensorflow(leaf), float_dtype)
        if not isinstance(leaf, Tensor):  # packed sequences and graphs move themselves
            return leaf.to(target) if callable(getattr(leaf, "to", None)) else leaf
        if leaf.device == target:
            return leaf
        return leaf.to(target, non_blocking=leaf.is_cpu and leaf.is_pinned())

    return map_leaves(move, batch)


def copied(batch: Any) -> Any:
    """With tensors, arrays and lists of its own, so that editing it in place leaves `batch` as it is."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.clone()
        if isinstance(leaf, Jagged):
            return jagged.changed(leaf, Tensor.clone)
        return leaf.copy() if isinstance(leaf, (np.ndarray, list)) else from_tensorflow(leaf)

    return map_leaves(copy, batch)


def tensors(batch: Any) -> Iterator[Tensor]:
    """The tensors in a nested batch, in order, with those of each `Jagged`."""
    for leaf in leaves(batch):
        if isinstance(leaf, Tensor):
            yield leaf
        elif isinstance(leaf, Jagged):
            yield from jagged.parts_of(leaf)


def detach(outputs: Any) -> Any:
    """The same nesting, with each tensor detached from its graph."""

    def change(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach()
        return jagged.changed(leaf, Tensor.detach) if isinstance(leaf, Jagged) else leaf

    return map_leaves(change, outputs)


def join(parts: list[Any]) -> Any:
    """The outputs of micro-batches, joined by rows.

    Tensors without axes are averaged. Leaves that cannot be joined come back as a list, one item a part.
    """
    return _join(parts, [])


def _join(parts: list[Any], known: list[Tensor]) -> Any:
    first = parts[0]
    if len(parts) == 1 or all(part is None for part in parts):
        return first
    if any(type(part) is not type(first) for part in parts):
        return list(parts)
    if all(map(is_jagged, parts)):
        joined = jagged.concatenated([as_jagged(part) for part in parts])
        return list(parts) if joined is None else jagged.like(first, joined, known)
    if arrow.is_arrow(first):
        return arrow.concatenated(parts) if all(part.type == first.type for part in parts) else list(parts)
    if isinstance(first, (Tensor, np.ndarray)):
        return _join_arrays(parts)
    if all(map(is_column, parts)):
        return type(first)(item for part in parts for item in part)
    if isinstance(first, Mapping):
        if any(part.keys() != first.keys() for part in parts):
            return list(parts)
        return rebuild(first, [_join([part[key] for part in parts], known) for key in first])
    insides = [inside for part in parts if (inside := children(part)) is not None]
    if len(insides) < len(parts) or len(set(map(len, insides))) > 1:
        return list(parts)
    return rebuild(first, [_join(list(column), known) for column in zip(*insides, strict=True)])


def _join_arrays(parts: list[Any]) -> Any:
    first = parts[0]
    if any(part.ndim != first.ndim or part.shape[1:] != first.shape[1:] for part in parts):
        return list(parts)
    if isinstance(first, np.ndarray):
        return np.concatenate(parts) if first.ndim else list(parts)
    if first.ndim:
        return torch.cat(parts)
    stacked = torch.stack(parts)
    return (stacked if stacked.is_floating_point() or stacked.is_complex() else stacked.float()).mean()


def digest(batch: Any) -> str:
    """A hash of shapes, dtypes and values that is the same in every process."""
    hasher = xxhash.xxh3_64()
    _hash_into(hasher, batch)
    return hasher.hexdigest()


def sampled_digest(batch: Any) -> int:
    """A hash of the shapes and of some values of each array, which takes the same time for any size."""

    def sample(leaf: Any) -> Any:
        if parts := _flat_parts(leaf):
            return [sample(part) for part in parts]
        if arrow.is_arrow(leaf):
            return len(leaf), leaf.take(np.arange(0, len(leaf), len(leaf) // _SAMPLED_VALUES | 1))
        if isinstance(leaf, np.ndarray) or (
            isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested
        ):
            flat = leaf.reshape(-1)
            return tuple(leaf.shape), flat[:: len(flat) // _SAMPLED_VALUES | 1]
        return leaf

    return int(digest([sample(leaf) for leaf in leaves(batch)])[:8], 16)


def _flat_parts(leaf: Any) -> list[Any]:
    """Of a jagged leaf: its values, and what says whose they are."""
    if is_jagged(leaf):
        return jagged.parts_of(as_jagged(leaf))
    return list(arrow.split_lists(leaf)) if arrow.is_arrow(leaf) and arrow.is_lists(leaf.type) else []


def _hash_into(hasher: xxhash.xxh3_64, node: Any) -> None:
    node = from_tensorflow(node)
    if parts := _flat_parts(node):
        _hash_into(hasher, parts)
    elif isinstance(node, Tensor) and node.is_nested:
        _hash_into(hasher, node.unbind())
    elif isinstance(node, Tensor):
        hasher.update(f"{node.dtype}{tuple(node.shape)}".encode())
        flat = node.detach().to_dense().cpu().resolve_conj().flatten()
        hasher.update(flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes())
    elif isinstance(node, _NUMPY):
        hasher.update(f"{node.dtype}{node.shape}".encode())
        if node.dtype.kind in "OT":  # their bytes are pointers
            _hash_into(hasher, node.tolist())
        else:
            hasher.update(node.tobytes())
    elif isinstance(node, Mapping):
        for key in sorted(node, key=repr):  # keys that came from a set have no fixed order
            _hash_into(hasher, (key, node[key]))
    elif (inside := node if isinstance(node, (tuple, list)) else children(node)) is not None:
        hasher.update(f"[{len(inside)}".encode())
        for child in inside:
            _hash_into(hasher, child)
    elif node is None or isinstance(node, (str, bytes, int, float)):
        hasher.update(f"{node!r},".encode())
    elif hasattr(node, "__array__") or hasattr(node, "__array_interface__"):
        _hash_into(hasher, np.asarray(node))
    else:  # its repr may hold an address
        hasher.update(type(node).__name__.encode())
