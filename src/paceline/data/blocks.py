"""Makes the batches that `Shards(batched=True)` reads from one file fit to be cut and joined by example."""

import warnings
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from paceline.data import batch
from paceline.data.bags import WRAP, Bag, Evidence, count_bags, find_bags, packed
from paceline.data.layout import is_packed
from paceline.data.nesting import leaves, map_leaves, rows
from paceline.errors import DataError, PacelineWarning

_UNDECIDED = 4
"""How many of a file's first batches may be read to learn whether it has bags."""


def by_example(items: Iterator[Any], float_dtype: torch.dtype) -> Iterator[tuple[Any, int, tuple[Bag, ...]]]:
    """Each batch that is not empty, its size, and the plain bags that have been packed in it."""
    converted = (_converted(item, float_dtype) for item in items)
    first, bags = _first_batches(converted)
    for data in chain(first, converted):
        data = packed(data, bags)
        if size := _count(data):
            if any(rows(leaf) not in (None, size) for leaf in leaves(data)) or is_packed(data):
                raise DataError(
                    "A batch has a part without one row for each example, such as a packed sequence, or flat ids of "
                    f"bags that could be read in another way. So it cannot be cut. {WRAP} Otherwise pad it, or yield "
                    "single examples and build it in `collate`."
                )
            yield data, size, bags


def _converted(item: Any, float_dtype: torch.dtype) -> Any:
    # Copied, since the reader may refill one buffer.
    own = map_leaves(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, batch.from_arrow(item))
    return batch.to_tensors(own, float_dtype)


def _count(data: Any) -> int:
    return batch.count(*data) if isinstance(data, tuple | list) and len(data) == 2 else batch.count(data)


def _first_batches(batches: Iterator[Any]) -> tuple[list[Any], tuple[Bag, ...]]:
    """Reads until a batch shows which bags the file has, or that it has none."""
    held, in_doubt = [], 0
    for data in islice(batches, _UNDECIDED):
        held.append(data)
        if size := count_bags(data) or _count(data):
            evidence, bags = find_bags(data, size)
            if evidence in (Evidence.CLEAR, Evidence.NONE):
                return held, bags
            if evidence is Evidence.DOUBTFUL and len(set(map(rows, leaves(data))) - {None}) == 1:
                in_doubt += size
    if in_doubt > 1:
        warnings.warn(
            "The first batches of a file have what may be the values of bags and their lengths or offsets, but as many "
            f"values as examples. They are cut by rows, which is right only if they are not bags. {WRAP}",
            PacelineWarning,
            stacklevel=2,
        )
    return held, ()
