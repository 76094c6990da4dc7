"""Divides the rows of one batch among workers or micro-batches."""

from typing import NamedTuple

from paceline.protocol.step import SliceShare


class Carried(NamedTuple):
    """The slices of each batch that a worker loads, and how."""

    numbers: range
    is_joined: bool = False
    """They are loaded as one."""
    portion: SliceShare | None = None
    torch_seed: int | None = None
    """It goes into the seed of each slice's augmentation."""


def filled_parts(size: int, parts: int, least: int = 2) -> int:
    """How many of `parts` get rows. A slice of one example would crash batch normalization."""
    return min(parts, max(1, size // least))


def bounds(size: int, part: int, parts: int, portion: SliceShare | None = None, least: int = 2) -> tuple[int, int]:
    """The rows of one slice: contiguous, near-equal, earlier parts larger. A part beyond the filled ones gets none.

    With a `portion`, each slice gets two rows, and its portion of the rest.
    """
    filled = filled_parts(size, parts, least)
    if portion and filled == parts > 1:
        rest, before = size - 2 * parts, portion.before
        return 2 * part + rest * before // portion.total, 2 * part + 2 + rest * (before + portion.own) // portion.total
    if part >= filled:
        return size, size
    each, extra = divmod(size, filled)
    start = part * each + min(part, extra)
    return start, start + each + (part < extra)


def rows_of(size: int, part: int, parts: int, carried: Carried | None) -> tuple[int, int]:
    """As `bounds`, for a slice that may be resized, or joined with those that follow it."""
    start, stop = bounds(size, part, parts, carried.portion if carried else None)
    return start, bounds(size, carried.numbers[-1], parts)[1] if carried and carried.is_joined else stop


def carried_numbers(first: int, count: int, parts: int, filled: int) -> range:
    """A worker's slices of a batch that fills only `filled` of `parts`. All workers give up some in proportion."""
    return range(-(-first * filled // parts), -(-(first + count) * filled // parts))
