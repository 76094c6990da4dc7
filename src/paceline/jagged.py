"""`Jagged`, a feature with any number of values in each example, and PyTorch's jagged tensors seen as one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from paceline import arrow
from paceline.errors import DataError


class Jagged:
    """Some values for each example, such as the ids of a bag, and perhaps a weight for each value. See docs/data.md.

    `values` is an Arrow list column, a jagged tensor or a `Jagged`; or it is flat, and comes with `lengths` or with
    `offsets` as `nn.EmbeddingBag` takes them. `weights` is flat, or jagged in the same way.
    """

    values: Tensor
    row_splits: Tensor
    """Where each example's values begin, and then their number."""
    weights: Tensor | None

    def __init__(
        self, values: Any, *, lengths: Any = None, offsets: Any = None, weights: Any = None,
        include_last_offset: bool = False,
    ) -> None:  # fmt: skip
        flat, splits = _taken_apart(values, "`values`")
        if sum(given is not None for given in (splits, lengths, offsets)) != 1:
            raise DataError("Give Jagged flat values with either `lengths` or `offsets`, or jagged ones with neither.")
        if splits is None:
            splits = _checked_splits(lengths, offsets, include_last_offset, len(flat)).to(flat.device)
        if weights is None and isinstance(values, Jagged):
            weights = values.weights
        if weights is not None:
            weights, own_splits = _taken_apart(weights, "`weights`")
            if len(weights) != len(flat) or not (own_splits is None or torch.equal(own_splits, splits)):
                raise DataError(
                    f"The {len(weights)} weights are not divided among the examples as the {len(flat)} values are. "
                    "Give each value one weight."
                )
        self.values = flat if flat.is_floating_point() or flat.dtype is torch.bool else _as_int64(flat)
        self.row_splits = splits
        self.weights = weights

    @property
    def offsets(self) -> Tensor:
        """Where each example's values begin."""
        return self.row_splits[:-1]

    @property
    def lengths(self) -> Tensor:
        """How many values each example has."""
        return self.row_splits.diff()

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Jagged":
        """On that device."""
        return changed(self, lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> "Jagged":
        """For a DataLoader."""
        return changed(self, Tensor.pin_memory)

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def __getitem__(self, rows: Any) -> Any:
        """One example's values; or a `Jagged` of a slice, of an array of rows, or of those that a mask picks."""
        if isinstance(rows, int | np.integer) or getattr(rows, "ndim", None) == 0:
            row = range(len(self))[rows]
            return self[row : row + 1].values
        picked: slice | Tensor
        if isinstance(rows, slice) and rows.step in (None, 1):
            start, stop, _ = rows.indices(len(self))
            splits = self.row_splits[start : max(start, stop) + 1]
            picked, splits = slice(int(splits[0]), int(splits[-1])), splits - splits[0]
        else:
            lengths = self.lengths[rows]
            splits = splits_of(lengths)
            shifts = (self.offsets[rows] - splits[:-1]).repeat_interleave(lengths)
            picked = shifts + torch.arange(len(shifts), device=shifts.device)
        return assembled(self.values[picked], splits, None if self.weights is None else self.weights[picked])

    def __repr__(self) -> str:
        weights = "" if self.weights is None else f", weights={self.weights}"
        return f"Jagged({self.values}, lengths={self.lengths}{weights})"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Lets `nn.EmbeddingBag` take one as its input."""
        if function is not F.embedding_bag:
            return NotImplemented
        (given, table), options = args, dict(kwargs)
        bags = as_bags(given, options["offsets"], options["per_sample_weights"], table.dtype)
        options |= {"offsets": bags.row_splits, "per_sample_weights": bags.weights, "include_last_offset": True}
        return F.embedding_bag(bags.values, table, **options)


def assembled(values: Tensor, row_splits: Tensor, weights: Tensor | None = None) -> Jagged:
    """Of parts that are known to fit. They keep their dtypes."""
    made = Jagged.__new__(Jagged)
    made.values, made.row_splits, made.weights = values, row_splits, weights
    return made


def parts_of(jagged: Jagged) -> list[Tensor]:
    """Its tensors, as `assembled` takes them."""
    return [part for part in (jagged.values, jagged.row_splits, jagged.weights) if part is not None]


def changed(jagged: Jagged, change: Callable[[Tensor], Tensor]) -> Jagged:
    """With `change` applied to each of its tensors."""
    return assembled(*map(change, parts_of(jagged)))


def splits_of(lengths: Tensor) -> Tensor:
    """The offsets, with the last one."""
    return F.pad(lengths.long().cumsum(0), (1, 0))


def concatenated(parts: Sequence[Jagged]) -> Jagged | None:
    """The examples of all. None if their values differ in shape, or only some have weights."""
    if len({(part.values.shape[1:], part.weights is None) for part in parts}) > 1:
        return None
    weights = [part.weights for part in parts if part.weights is not None]
    splits = splits_of(torch.cat([part.lengths for part in parts]))
    return assembled(torch.cat([part.values for part in parts]), splits, torch.cat(weights) if weights else None)


def as_bags(given: Any, offsets: Tensor | None, weights: Any, dtype: torch.dtype) -> Jagged:
    """An `EmbeddingBag`'s arguments, if one of them is jagged, with the weights in the table's `dtype`."""
    if offsets is not None or not is_jagged(given):
        raise DataError("An EmbeddingBag takes a jagged input without `offsets`, and jagged weights only with that.")
    if weights is not None and getattr(given, "weights", None) is not None:
        raise DataError("The Jagged input has weights, and `per_sample_weights` were given too. Leave one out.")
    bags = Jagged(given, weights=weights)
    return assembled(bags.values, bags.row_splits, None if bags.weights is None else bags.weights.to(dtype))


def is_jagged(leaf: Any) -> bool:
    """Whether it is a `Jagged`, or a jagged tensor with no gaps between its examples, whose second axis varies."""
    if not isinstance(leaf, Tensor):
        return isinstance(leaf, Jagged)
    nested: Any = leaf
    return leaf.layout is torch.jagged and nested.lengths() is None and isinstance(nested.shape[1], torch.SymInt)


def as_jagged(leaf: Any) -> Jagged:
    """A view of what `is_jagged`."""
    if isinstance(leaf, Jagged):
        return leaf
    from_zero: Jagged = assembled(leaf.values(), leaf.offsets().long())[:]
    return from_zero


def like(original: Any, jagged: Jagged, known: list[Tensor]) -> Any:
    """`jagged` in the type of `original`. `known` collects the offsets of one batch's jagged tensors.

    PyTorch combines two of those only if they have the very same tensor of offsets, so equal ones are shared.
    """
    if isinstance(original, Jagged):
        return jagged
    splits = jagged.row_splits.to(original.offsets().dtype)
    for other in known:
        if (other.dtype, other.device) == (splits.dtype, splits.device) and torch.equal(other, splits):
            return torch.nested.nested_tensor_from_jagged(jagged.values, other)
    known.append(splits)
    return torch.nested.nested_tensor_from_jagged(jagged.values, splits)


def _taken_apart(given: Any, name: str) -> tuple[Tensor, Tensor | None]:
    """Its values, and its row splits if it is jagged."""
    if is_jagged(given):
        jagged = as_jagged(given)
        return jagged.values, jagged.row_splits
    if arrow.is_arrow(given) and not arrow.is_numbers(given.type):
        values, lengths = arrow.lists_of_numbers(given, name)
        return _as_tensor(values, name), splits_of(torch.from_numpy(lengths))
    return _as_tensor(given, name), None


def _as_tensor(given: Any, name: str) -> Tensor:
    """Anything but a tensor is copied, since a reader may refill one buffer."""
    if isinstance(given, Tensor) and given.ndim and not given.is_nested:
        return given
    try:
        array = np.array(arrow.numbers(given, name) if arrow.is_arrow(given) else given)
    except (ValueError, TypeError, RuntimeError):
        array = np.array(None)
    if not array.ndim or array.dtype.kind not in "biuf":
        raise DataError(
            f"Jagged cannot take this {type(given).__name__} as {name}. Use a flat tensor, array or list of numbers; "
            "`hash_ids` makes them of strings."
        )
    # NumPy makes floats of an empty list, and of whole numbers on both sides of 2**63.
    if array.dtype.kind == "f" and isinstance(given, list | tuple) and all(isinstance(one, int) for one in given):
        array = np.array([one % 2**64 for one in given], np.uint64).view(np.int64)
    return torch.from_numpy(array)


def _as_int64(numbers: Tensor) -> Tensor:
    return numbers.view(torch.int64) if numbers.dtype is torch.uint64 else numbers.long()


def _checked_splits(lengths: Any, offsets: Any, has_last: bool, total: int) -> Tensor:
    name = "`lengths`" if offsets is None else "`offsets`"
    index = _as_tensor(lengths if offsets is None else offsets, name)
    if index.ndim != 1 or index.is_floating_point():
        raise DataError(f"{name} has shape {list(index.shape)} and {index.dtype}. Use one axis of whole numbers.")
    index = _as_int64(index)
    splits = splits_of(index) if offsets is None else index if has_last else F.pad(index, (0, 1), value=total)
    if not len(splits) or splits[0] != 0 or splits[-1] != total or (splits.diff() < 0).any():
        rule = f"start at 0, never fall, and end {'at' if has_last else 'no later than'} that number"
        raise DataError(
            f"{name} does not fit the {total} values. They must "
            f"{'be 0 or more, and add up to that number' if offsets is None else rule}."
        )
    return splits
