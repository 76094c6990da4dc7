"""Turns strings into ids for a table with open ids."""

from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from paceline import arrow
from paceline.errors import DataError
from paceline.jagged import Jagged


def hash_ids(strings: Any) -> Tensor | Jagged:
    """Each string's XXH3-64 hash with seed 0, of its UTF-8 bytes, as an int64. It is the same in every release.

    It takes a string or bytes, a list or an array of them in any shape, or an Arrow column. The result has that shape.
    So a column of lists gives a `Jagged`, or a matrix if its type fixes their length.
    """
    if not arrow.is_arrow(strings):
        return _of_objects(strings)
    if not arrow.is_lists(strings.type):
        return _of_column(arrow.combined(strings))
    if strings.null_count:
        raise _refusal("a column with missing lists, which its `fill_null([])` makes empty")
    values, lengths = arrow.split_lists(strings)
    ids, width = _of_column(values), getattr(strings.type, "list_size", None)
    return Jagged(ids, lengths=lengths) if width is None else ids.view(len(strings), width)


def _of_objects(strings: Any) -> Tensor:
    values = np.asarray(strings, dtype=object)
    items = values.ravel().tolist()
    if odd := [kind for kind in set(map(type, items)) if not issubclass(kind, str | bytes)]:
        raise _refusal(next(f"{item!r:.60}" for item in items if type(item) in odd))
    try:
        encoded = list(map(str.encode, items))
    except TypeError:
        encoded = [item.encode() if isinstance(item, str) else item for item in items]
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(encoded))
    return torch.from_numpy(hashes.view(np.int64).reshape(values.shape))


def _of_column(column: Any) -> Tensor:
    """Only the distinct strings become Python objects."""
    if column.null_count:
        raise _refusal("a column with missing values")
    if column.type.num_fields:
        raise _refusal(f"a column of {column.type}")
    encoded = column.dictionary_encode()
    return _of_objects(encoded.dictionary.to_pylist())[encoded.indices.to_numpy().astype(np.int64)]


def _refusal(what: str) -> DataError:
    return DataError(
        f'`hash_ids` takes strings or bytes, and got {what}. Fill missing values in, as with "", pass lists of '
        "unequal lengths as an Arrow column, and give whole numbers to the table as they are."
    )
