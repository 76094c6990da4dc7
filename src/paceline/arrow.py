"""Reads Arrow columns without a loop over their rows. pyarrow is imported only once one of its objects has come."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paceline.errors import DataError


def is_arrow(leaf: Any) -> bool:
    """Whether it is an Arrow column, chunked or not."""
    return type(leaf).__module__.startswith("pyarrow") and isinstance(leaf, (_arrow().Array, _arrow().ChunkedArray))


def combined(column: Any) -> Any:
    """In one chunk."""
    return column.combine_chunks() if isinstance(column, _arrow().ChunkedArray) else column


def concatenated(columns: Sequence[Any]) -> Any:
    """The rows of all, in one chunk."""
    return _arrow().concat_arrays([combined(column) for column in columns])


def is_lists(kind: Any) -> bool:
    """Whether an Arrow type has a list in each row, of any length or of a fixed one."""
    types = _arrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def is_numbers(kind: Any) -> bool:
    """Of an Arrow type."""
    types = _arrow().types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def is_lists_of_numbers(kind: Any) -> bool:
    """Arrow gives lists that are all empty the type null."""
    return is_lists(kind) and (is_numbers(kind.value_type) or _arrow().types.is_null(kind.value_type))


def split_lists(column: Any) -> tuple[Any, np.ndarray]:
    """The values of a list column as a flat one, and the length of each list. A missing list has none."""
    column = combined(column)
    # Unlike `values`, `flatten` leaves out the rows that a slice has cut off.
    return column.flatten(), column.value_lengths().fill_null(0).to_numpy().astype(np.int64)


def numbers(column: Any, name: str) -> np.ndarray:
    """A flat column of numbers as an array, which may be read-only."""
    refuse_missing(column, name, "Fill them in with its `fill_null`, or filter those rows out.")
    return np.asarray(combined(column).to_numpy(zero_copy_only=False))


def lists_of_numbers(column: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """As `split_lists`, with the values as an array."""
    if not is_lists_of_numbers(column.type):
        raise DataError(f"{name} is a column of {column.type}. Use lists of numbers; `hash_ids` makes them of strings.")
    refuse_missing(column, name, "To count a missing list as an empty one, use its `fill_null([])`.")
    values, lengths = split_lists(column)
    if values.null_count:
        raise DataError(
            f"{name}, a column of {column.type}, has missing values within its lists. Fill them in, or leave them "
            "out, where the column is made."
        )
    return (numbers(values, name) if is_numbers(values.type) else np.empty(0, np.int64)), lengths


def refuse_missing(column: Any, name: str, remedy: str) -> None:
    """A missing number would become NaN, and the ids beside it floats."""
    if column.null_count:
        raise DataError(
            f"{name}, a column of {column.type}, has missing values in {column.null_count} of its {len(column)} rows. "
            f"{remedy}"
        )


def _arrow() -> Any:
    import pyarrow

    return pyarrow
