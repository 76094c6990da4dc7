"""Works out how many examples a collated batch has, and whether cutting its first axes keeps each example whole.

A leaf is cut if it has a row for each example. Any other leaf must plainly be one that all examples share, such as a
causal mask. Where that is in doubt the batch stays whole, which is slower and never wrong.
"""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from paceline.arrow import is_arrow
from paceline.data.bags import Bag, Evidence, count_bags, cut_bags, find_bags, packed
from paceline.data.batch import count, cut, from_tensorflow, lists_examples
from paceline.data.nesting import children, leaves, rows
from paceline.data.ties import find_tie
from paceline.errors import DataError, PacelineWarning
from paceline.jagged import as_jagged, is_jagged

_WAYS = (
    "To have it cut, wrap flat values and their lengths or offsets in a paceline.Jagged, or pad them to one row for "
    "each example, with the batch's axis first; and keep what all examples share in the model. Each worker can also "
    "collate its own slice, from a Dataset and a `collate_fn`."
)
_MAY_BE_BAGS = "what may be the values of bags, and their lengths or offsets"


class Cutter:
    """Decides which batches may be cut. `otherwise` tells the user what becomes of the rest.

    A form of batch that could not be cut once stays whole, since a jagged leaf has as many rows as examples by chance.
    Plain bags are the exception: each batch that shows them clearly is cut, and only one that does not stays whole.
    """

    def __init__(self, otherwise: str) -> None:
        self._otherwise = otherwise
        self.whole: dict[str, str] = {}
        """The obstacle of each form that stays whole. Of the others, what `find_tie` said, and if they had bags."""
        self.bags: tuple[Bag, ...] = ()
        """Of the latest batch."""

    def obstacle(self, batch: Any, size: int) -> str | None:
        """As `find_obstacle`, given the batches before this one."""
        form = _form(batch)
        if self._may_hide_bags(batch, size, form):
            return self.whole.get(form, _MAY_BE_BAGS)
        batch = packed(batch, self.bags)
        if found := find_obstacle(batch, size):
            return self.whole.setdefault(form, found)
        of_values = f"values of {form}"
        if size > 1 and form not in self.whole:
            self.whole[of_values] = find_tie(_fields(batch, size), size, self.whole.get(of_values))
        return self.whole.get(form) or self.whole.get(of_values) or None

    def may_cut(self, batch: Any, size: int) -> bool:
        """Warns if not."""
        if found := self.obstacle(batch, size):
            self.warn(found)
        return not found

    def cut(self, batch: Any, start: int, stop: int, size: int) -> Any:
        """Rows of the latest batch, which may be cut."""
        return cut_bags(batch, self.bags, start, stop, size)

    def warn(self, obstacle: str) -> None:
        """Once."""
        otherwise, self._otherwise = self._otherwise, ""
        if otherwise:
            warnings.warn(
                f"A batch cannot be cut, as it has {obstacle}. So {otherwise}. {_WAYS}", PacelineWarning, stacklevel=2
            )

    def _may_hide_bags(self, batch: Any, size: int, form: str) -> bool:
        """Notes those that are clear. A form that came once with no sign of any has none."""
        self.bags, of_bags = (), f"bags of {form}"
        had_bags = self.whole.get(of_bags)
        if had_bags == "":
            return False
        evidence, self.bags = find_bags(batch, size)
        if evidence is Evidence.NONE:
            return bool(self.whole.setdefault(of_bags, "")) and not find_obstacle(batch, size)
        if self.bags or (evidence is Evidence.DOUBTFUL and find_obstacle(batch, size)):
            self.whole[of_bags] = _MAY_BE_BAGS
        return evidence is Evidence.DOUBTFUL or (evidence is Evidence.FAINT and bool(had_bags))


def find_obstacle(batch: Any, size: int) -> str | None:
    """What keeps a batch of `size` examples from being cut by rows, in words; None if nothing does."""
    own: list[Any] = []
    others: list[Any] = []
    for leaf in _fields(batch, size):
        if _is_packed(leaf):
            return f"a {'nested or compressed tensor' if isinstance(leaf, Tensor) else type(leaf).__name__}"
        if (length := rows(leaf)) is not None:
            (own if length == size else others).append(leaf)
    if not own:
        lengths = set(map(rows, others))
        for index in map(_numbers, filter(_is_whole_numbers, others)):
            if index.ndim == 1 and len(index) == size + 1 and index[-1] in lengths and _are_offsets(index, index[-1]):
                return f"{size} sequences packed into {index[-1]} rows, with their offsets"
        return f"nothing with a row for each of its {size} examples"
    for leaf in others:
        if not _is_shared(leaf, own, size):
            return f"a part of shape {list(_shape(leaf))} for {size} examples"
    if size > 1 and 3 <= len(own) <= 4 and _are_bags(own[0], own[1], size):
        return _MAY_BE_BAGS
    return None


def size_of(inputs: Any, targets: Any = None, loaded: int | None = None) -> int:
    """The number of examples. If `loaded` were collated, it is that, unless the script has plainly dropped or added."""
    if type(targets) is Tensor and targets.ndim and not targets.is_nested:  # Most steps.
        first = targets.shape[0]
        if first == loaded or (loaded is None and type(inputs) is Tensor and rows(inputs) == first):
            return first
    batch = (inputs, targets)
    try:
        guess = count(inputs, targets)
    except DataError:
        if size := loaded or _stated_size(batch):
            return size
        raise
    if guess != loaded and _first_with_rows(targets) is None and (bags := count_bags(batch)):
        return loaded if loaded in (bags, bags + 1) else bags  # A last offset looks like an empty last bag.
    if loaded is None:
        if find_obstacle(batch, guess) is None:
            return guess
        return _stated_size(batch) or count_bags(batch) or _likely_size(batch, guess)
    if guess == loaded or is_time_major(inputs, targets, loaded):
        return loaded
    return loaded if find_obstacle(batch, guess) else guess


def terms_of(inputs: Any, targets: Any, outputs: Any, size: int) -> int:
    """What a loss is a mean over: the examples, or the tokens or nodes if outputs and targets have a row for each."""
    wanted = _first_with_rows(targets)
    if is_jagged(wanted):
        terms = _count_values(wanted)
        return terms if _count_values(_first_with_rows(outputs)) == terms else size
    if wanted is None or (terms := rows(wanted) or 0) in (size, 1):
        return size
    made = _first_with_rows(outputs)
    if made is None or rows(made) != terms or _shape(made)[1:-1][:1] == (size,):
        return size
    return size if is_time_major(inputs, targets, size) else terms


def is_time_major(inputs: Any, targets: Any, size: int) -> bool:
    """Whether the examples run along the second axis."""
    firsts = [first for side in (inputs, targets) if (first := _first_with_rows(side)) is not None]
    shapes = [_shape(leaf) for leaf in leaves((inputs, targets)) if rows(leaf) is not None]
    has_axis = all(size in shape[:2] or shape[:1] == shape[1:] for shape in shapes)
    return has_axis and all(_shape(first)[1:2] == (size,) for first in firsts)


def first_rows(inputs: Any, targets: Any, size: int, most: int) -> tuple[Any, Any, int]:
    """A sample of a batch, with its size. It is the whole batch if that cannot be cut."""
    if find_obstacle((inputs, targets), size):
        return inputs, targets, size
    some, their_targets = cut((inputs, targets), 0, most, size)
    return some, their_targets, min(size, most)


def is_packed(batch: Any) -> bool:
    """Whether some leaf holds the examples in a way of its own."""
    return any(map(_is_packed, leaves(batch)))


def _fields(node: Any, size: int) -> Iterator[Any]:
    """The leaves as `cut` sees them, which takes a list with an item for each example as one."""
    inside = children(node)
    if inside is None or lists_examples(node, size):
        yield from_tensorflow(node)
    else:
        for child in inside:
            yield from _fields(child, size)


def _form(batch: Any) -> str:
    return " ".join(dict.fromkeys(f"{type(leaf).__name__}:{getattr(leaf, 'ndim', 0)}" for leaf in leaves(batch)))


def _is_packed(leaf: Any) -> bool:
    """Whether it holds examples in a way of its own, as a batch of graphs does."""
    if is_jagged(leaf):
        return False
    if isinstance(leaf, Tensor):
        return leaf.is_nested or leaf.layout not in (torch.strided, torch.sparse_coo)
    if leaf is None or isinstance(leaf, (np.ndarray, np.generic, str, bytes, int, float, list, type)):
        return False
    if isinstance(leaf, PackedSequence) or hasattr(leaf, "shape") or callable(getattr(leaf, "to", None)):
        return True
    held = getattr(leaf, "__dict__", {}).values()
    return any(isinstance(item, Tensor | np.ndarray) for value in held for item in leaves(value))


def _shape(leaf: Any) -> tuple[int, ...]:
    if isinstance(leaf, np.ndarray) or (isinstance(leaf, Tensor) and not leaf.is_nested):
        return tuple(leaf.shape)
    return (rows(leaf) or 0,)


def _count_values(leaf: Any) -> int:
    return len(as_jagged(leaf).values) if is_jagged(leaf) else rows(leaf) or 0


def _first_with_rows(node: Any) -> Any:
    if type(node) is Tensor and node.ndim:
        return node
    return next((leaf for leaf in leaves(node) if rows(leaf) is not None), None)


def _is_whole_numbers(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return not (leaf.is_floating_point() or leaf.is_complex() or leaf.is_nested or leaf.layout != torch.strided)
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind in "biu"
    return type(leaf) is list and all(isinstance(item, int | np.integer) for item in leaf)


def _numbers(leaf: Any) -> np.ndarray:
    return leaf.cpu().numpy() if isinstance(leaf, Tensor) else np.asarray(leaf)


def _are_offsets(numbers: np.ndarray, total: int) -> bool:
    if numbers.ndim != 1 or not numbers.size:
        return False
    return numbers[0] == 0 < numbers[-1] <= total and bool((numbers[:-1] <= numbers[1:]).all())


def _is_shared(leaf: Any, own: list[Any], size: int) -> bool:
    shape = _shape(leaf)
    if is_jagged(leaf) or is_arrow(leaf) or any(_count_values(other) in shape for other in own if is_jagged(other)):
        return False
    is_square = shape[:1] == shape[1:]
    if size in shape[1:] and shape[0] != 1 and not is_square:
        return False
    total = next((length for length in shape if length != 1), 1)
    is_flat = total == math.prod(shape)
    for index in map(_numbers, filter(_is_whole_numbers, own)) if total > 1 and not is_square else ():
        if index.sum() == total or (is_flat and _are_offsets(index, total)):
            return False
    if len(shape) == 1 and _is_whole_numbers(leaf):
        if total > size and _are_offsets(_numbers(leaf), size - 1):  # Each value's example.
            return False
    elif len(shape) == 1 and total % max(size, 1):  # Otherwise it may be the examples' steps, flattened.
        return True
    return set(shape) <= {1, *(length for other in own for length in _shape(other)[1:])}


def _are_bags(values: Any, index: Any, size: int) -> bool:
    """For bags that hold one value each on average."""
    if not all(len(_shape(leaf)) == 1 and _is_whole_numbers(leaf) for leaf in (values, index)):
        return False
    numbers = _numbers(index)
    if numbers.sum() == size and numbers.min() == 0:
        return True
    return _are_offsets(numbers, size) and not np.array_equal(numbers, np.arange(size))


def _stated_size(batch: Any) -> int | None:
    for leaf in leaves(batch):
        if isinstance(leaf, PackedSequence):
            return int(leaf.batch_sizes[0])
        if is_jagged(leaf) or (isinstance(leaf, Tensor) and leaf.is_nested):
            return rows(leaf)
        if isinstance(graphs := getattr(leaf, "num_graphs", None), int):
            return graphs
    return None


def _likely_size(batch: tuple[Any, Any], guess: int) -> int:
    """Of a batch that cannot be cut into `guess` rows. It stays whole, so only counts and weights depend on this."""
    arrays = [leaf for leaf in map(from_tensorflow, leaves(batch)) if rows(leaf)]
    lengths = {rows(leaf) for leaf in arrays}
    if lengths == {guess}:
        return guess
    indices = [_numbers(leaf) for leaf in arrays if len(_shape(leaf)) == 1 and _is_whole_numbers(leaf)]
    for index in indices:
        if index.sum() in lengths - {len(index)}:
            return len(index)
    for index in indices:
        if index[-1] in lengths - {len(index) - 1} and _are_offsets(index, index[-1]):
            return len(index) - 1
    for size in (guess, *map(len, arrays)):
        if all(size in _shape(leaf)[:2] for leaf in arrays):
            return size
    inputs, targets = batch
    return len(inputs) if type(inputs) is type(targets) is list and len(inputs) == len(targets) else guess
