"""Finds bags that a batch holds as plain tensors: flat ids, their lengths or offsets, and perhaps their weights.

Nothing says that these belong together but their places and their numbers. So they count as bags only where no other
reading is likely. Then they are packed into a `Jagged` to be cut, and unpacked into the form that they came in.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.data.batch import cut, from_tensorflow, lists_examples, to_tensors
from paceline.data.nesting import children, leaves, map_leaves, rows
from paceline.errors import DataError
from paceline.jagged import assembled, splits_of

WRAP = "To say that they are bags, wrap them: paceline.Jagged(values, lengths=..., weights=...)."


class BagIndex(Enum):
    """How a tensor tells which values are whose."""

    LENGTHS = auto()
    OFFSETS = auto()
    OFFSETS_AND_LAST = auto()


@dataclasses.dataclass(frozen=True)
class Bag:
    """One feature. Its parts are numbered as `leaves` gives them."""

    values: int
    index: int
    kind: BagIndex
    dtype: torch.dtype
    """The index's."""
    weights: tuple[int, ...] = ()


class Evidence(Enum):
    """That a batch has bags."""

    NONE = auto()
    SINGLE = auto()
    """They would have one value each and lengths, so cutting by rows is right either way."""
    FAINT = auto()
    """Their offsets would be all 0, or 0, 1, 2 and so on, as many a column is."""
    DOUBTFUL = auto()
    CLEAR = auto()


class FoundBags(NamedTuple):
    """What one batch shows. It has `bags` only if the evidence is clear."""

    evidence: Evidence
    bags: tuple[Bag, ...] = ()


class _FlatLeaf(NamedTuple):
    """A tensor or array with one axis."""

    number: int
    leaf: Any
    key: str


class _Siblings(NamedTuple):
    """The parts that lie side by side in one container."""

    integers: list[_FlatLeaf]
    floats: list[_FlatLeaf]
    is_all: bool
    """The container holds nothing else."""

    def suggests(self, index: _FlatLeaf) -> bool:
        """Whether its name or its place says that this is the index of bags."""
        seconds = self.integers[1::2]
        is_pairs = self.is_all and len(self.integers) == 2 * len(seconds) >= 2 * len(self.floats)
        is_second = is_pairs and any(part is index for part in seconds)
        return _is_named(index) or (is_second and all(_is_rising(_numbers(part.leaf)) for part in seconds))


@dataclasses.dataclass
class _Match:
    """Parts that would make a bag, read in each of `kinds`."""

    values: _FlatLeaf
    index: _FlatLeaf
    kinds: list[BagIndex]
    weights: list[_FlatLeaf]
    group: _Siblings


def find_bags(batch: Any, size: int) -> FoundBags:
    """Of a batch of `size` examples. It depends on nothing else, so every worker finds the same."""
    groups = _groups_of_inputs(batch, size)
    if not groups:
        return FoundBags(Evidence.NONE)
    matches, has_rival = _matches(batch, groups, size)
    if not matches:
        return FoundBags(_evidence_by_chance(groups, size))
    if has_rival or any(_is_doubtful(match, size) for match in matches) or _may_be_other_bags(batch, matches, size):
        return FoundBags(Evidence.DOUBTFUL)
    return FoundBags(Evidence.CLEAR, tuple(map(_bag, matches)))


def count_bags(batch: Any) -> int | None:
    """The number of examples with which all of a batch adds up to bags and rows, if there is one."""
    groups = _groups_of_inputs(batch, -1)
    lengths = {len(part.leaf) for group in groups for part in group.integers}
    for size in sorted((lengths | {length - 1 for length in lengths}) - {-1, 0}):
        matches, _ = _matches(batch, groups, size)
        # A lone 0 is a valid offset for any tensor.
        if matches and (size > 1 or any(_is_telling(match) for match in matches)):
            return size
    return None


def packed(batch: Any, bags: tuple[Bag, ...]) -> Any:
    """With a `Jagged` for the values and the weights of each bag, and None for its index."""
    if not bags:
        return batch
    parts = list(leaves(batch))
    new: dict[int, Any] = {}
    for bag in bags:
        numbers = (bag.index, bag.values, *bag.weights)
        if max(numbers) >= len(parts) or not all(_is_flat(parts[number]) for number in numbers):
            raise _misfit()
        index, *flat = (to_tensors(parts[number], torch.float64) for number in numbers)
        total, size = len(flat[0]), len(index) - (bag.kind is BagIndex.OFFSETS_AND_LAST)
        if bag.kind not in _kinds(_numbers(index), total, size) or any(len(part) != total for part in flat):
            raise _misfit()
        splits = splits_of(index) if bag.kind is BagIndex.LENGTHS else index.long()
        if bag.kind is BagIndex.OFFSETS:
            splits = torch.cat([splits, splits.new_tensor([total])])
        new |= dict(zip(numbers, [None, *(assembled(part, splits) for part in flat)], strict=True))
    return _replaced(batch, new)


def unpacked(batch: Any, bags: tuple[Bag, ...]) -> Any:
    """Undoes `packed`."""
    if not bags:
        return batch
    parts = list(leaves(batch))
    new = {number: parts[number].values for bag in bags for number in (bag.values, *bag.weights)}
    for bag in bags:
        jagged = parts[bag.values]
        index = jagged.row_splits if bag.kind is BagIndex.OFFSETS_AND_LAST else jagged.offsets
        index = jagged.lengths if bag.kind is BagIndex.LENGTHS else index
        fits = not len(index) or int(index.max()) <= torch.iinfo(bag.dtype).max  # Joined offsets may outgrow it.
        new[bag.index] = index.to(bag.dtype) if fits else index
    return _replaced(batch, new)


def cut_bags(batch: Any, bags: tuple[Bag, ...], start: int, stop: int, size: int) -> Any:
    """As `cut`, for a batch of tensors that has these bags."""
    return unpacked(cut(packed(batch, bags), start, stop, size), bags)


def _misfit() -> DataError:
    return DataError(f"A batch's lengths or offsets do not fit its values, as those of an earlier one did. {WRAP}")


def _replaced(batch: Any, new: dict[int, Any]) -> Any:
    numbers = count()
    return map_leaves(lambda leaf: new.get(next(numbers), leaf), batch)


def _is_pair(batch: Any) -> bool:
    return isinstance(batch, tuple | list) and len(batch) == 2 and children(batch) is not None


def _groups_of_inputs(batch: Any, size: int) -> list[_Siblings]:
    """Bags among the targets are left alone, as the loss may be a mean over their values."""
    return list(_groups(batch[0] if _is_pair(batch) else batch, size, count()))


def _groups(node: Any, size: int, numbers: Iterator[int]) -> Iterator[_Siblings]:
    inside = children(node)
    if inside is None or lists_examples(node, size):
        for _ in leaves(node):
            next(numbers)
        return
    integers, floats = list[_FlatLeaf](), list[_FlatLeaf]()
    for key, child in zip(_keys(node), inside, strict=True):
        if not _is_flat(leaf := from_tensorflow(child)):
            yield from _groups(child, size, numbers)
        else:
            (integers if _is_integers(leaf) else floats).append(_FlatLeaf(next(numbers), leaf, key))
    if len(integers) > 1:
        yield _Siblings(integers, floats, len(integers) + len(floats) == len(inside))


def _keys(node: Any) -> list[str]:
    if isinstance(node, Mapping):
        return list(map(str, node))
    if dataclasses.is_dataclass(node):
        return [field.name for field in dataclasses.fields(node)]
    return list(getattr(node, "_fields", [""] * len(node)))


def _matches(batch: Any, groups: list[_Siblings], size: int) -> tuple[list[_Match], bool]:
    """Bags that account for every part without `size` rows, or none. Also whether others would do so too."""
    matches, has_rival = list[_Match](), False
    for group in groups:
        readings = [found for order in (1, -1) if (found := _paired(group, order, size))]
        matches += readings[0] if readings else []
        has_rival |= len(readings) > 1
    is_complete = all(rows(leaf) == size for leaf in _others(batch, matches)) if matches else False
    return (matches if is_complete else []), has_rival


def _paired(group: _Siblings, order: int, size: int) -> list[_Match]:
    """With each index as the next whole numbers after its values, or with `order` -1 before them."""
    waiting, matches = group.integers[::order], []
    while waiting:
        values = waiting.pop(0)
        total = len(values.leaf)
        is_uneven = waiting and (total != size or len(waiting[0].leaf) != size)
        if is_uneven and (kinds := _kinds(_numbers(waiting[0].leaf), total, size)):
            weights = [part for part in group.floats if len(part.leaf) == total != size]
            matches.append(_Match(values, waiting.pop(0), kinds, weights, group))
        elif total != size:
            return []
    return matches


def _kinds(index: np.ndarray, total: int, size: int) -> list[BagIndex]:
    """The ways in which `index` would divide `total` values among `size` examples."""
    if not 0 <= len(index) - size <= 1:
        return []
    is_rising = _is_rising(index) and index[-1] <= total if len(index) else not total
    if len(index) > size:
        return [BagIndex.OFFSETS_AND_LAST] if is_rising and index[-1:].tolist() == [total] else []
    is_lengths = index.min(initial=0) >= 0 and index.max(initial=0) <= total == index.sum()
    return [BagIndex.LENGTHS] * bool(is_lengths) + [BagIndex.OFFSETS] * bool(is_rising)


def _others(batch: Any, matches: list[_Match]) -> list[Any]:
    """The leaves with rows that are no part of these bags."""
    taken = {part.number for match in matches for part in (match.values, match.index, *match.weights)}
    rest = (from_tensorflow(leaf) for number, leaf in enumerate(leaves(batch)) if number not in taken)
    return [leaf for leaf in rest if rows(leaf) is not None]


def _evidence_by_chance(groups: list[_Siblings], size: int) -> Evidence:
    """For bags that would have as many values as there are examples."""
    found = {Evidence.NONE}
    for group in groups:
        for pair in pairwise(group.integers):
            for index in pair if all(len(part.leaf) == size for part in pair) else ():
                if kinds := _kinds(numbers := _numbers(index.leaf), size, size):
                    is_plain = not numbers.any() or np.array_equal(numbers, np.arange(size))
                    is_faint = is_plain and kinds == [BagIndex.OFFSETS] and not group.suggests(index)
                    evidence = Evidence.FAINT if is_faint else Evidence.DOUBTFUL
                    found.add(Evidence.SINGLE if (numbers == 1).all() else evidence)
    return max(found, key=lambda evidence: evidence.value)


def _is_doubtful(match: _Match, size: int) -> bool:
    values, index = _numbers(match.values.leaf), _numbers(match.index.leaf).astype(np.int64)
    if len(match.kinds) > 1 or len(values) < 2 or (len(values) == size and (np.diff(index) != 1).any()):
        return True
    if 0 <= values.min() <= values.max() < size:  # They may be rows of the batch, as a graph's neighbours are.
        return True
    if match.kinds != [BagIndex.OFFSETS] or _is_named(match.index):
        return False
    # Any sorted ids from 0 could be offsets. They would leave the last bag far larger than the rest, or rise by ones.
    longest = np.diff(index).max(initial=0)
    return bool(longest < 2 or len(values) - index[-1] > 4 * longest)


def _may_be_other_bags(batch: Any, matches: list[_Match], size: int) -> bool:
    """Whether the parts that are left could be bags too, or belong to these."""
    weights = [part.number for match in matches for part in match.weights]
    if len(set(weights)) < len(weights):
        return True
    others = _others(batch, matches)
    if not others:  # Only they would tell a last offset from an empty last bag.
        return all(m.kinds != [BagIndex.LENGTHS] and _numbers(m.index.leaf)[-1] == len(m.values.leaf) for m in matches)
    if _is_pair(batch) and rows(from_tensorflow(batch[1])) is not None and children(batch[1]) is None:
        others.pop()  # Lone targets.
    for index in (_numbers(leaf) for leaf in others if _is_flat(leaf) and _is_integers(leaf)):
        if (index == 1).all():
            continue
        if len(others) > 1 and (_is_rising(index) or _kinds(index, size, size)):
            return True
        if index.any() and any(_kinds(index, len(match.values.leaf), size) for match in matches):
            return True
    return False


def _is_telling(match: _Match) -> bool:
    return match.kinds != [BagIndex.OFFSETS] or match.group.suggests(match.index) or len(match.group.floats) > 0


def _bag(match: _Match) -> Bag:
    dtype = to_tensors(match.index.leaf[:0], torch.float64).dtype
    return Bag(match.values.number, match.index.number, match.kinds[0], dtype, tuple(w.number for w in match.weights))


def _is_named(index: _FlatLeaf) -> bool:
    return any(word in index.key.lower() for word in ("offset", "length"))


def _is_rising(index: np.ndarray) -> bool:
    return bool(len(index) and index[0] == 0 and (index[:-1] <= index[1:]).all())


def _is_flat(leaf: Any) -> bool:
    """Whether it has one axis, of whole numbers or floats."""
    if type(leaf) is Tensor:
        is_dense = leaf.layout is torch.strided and not leaf.is_nested
        return is_dense and leaf.ndim == 1 and leaf.dtype is not torch.bool and not leaf.is_complex()
    return isinstance(leaf, np.ndarray) and leaf.ndim == 1 and leaf.dtype.kind in "iuf"


def _is_integers(flat: Any) -> bool:
    return not flat.is_floating_point() if isinstance(flat, Tensor) else bool(flat.dtype.kind != "f")


def _numbers(flat: Any) -> np.ndarray:
    return flat.cpu().numpy() if isinstance(flat, Tensor) else np.asarray(flat)
