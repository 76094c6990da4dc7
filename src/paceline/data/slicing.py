"""Divides the rows of one batch among workers or micro-batches."""

from paceline.protocol.messages import SliceShare


def filled_parts(size: int, parts: int) -> int:
    """How many of `parts` get rows. A slice of one example would crash batch normalization."""
    return min(parts, max(1, size // 2))


def bounds(size: int, part: int, parts: int, portion: SliceShare | None = None) -> tuple[int, int]:
    """The rows of one slice: contiguous, near-equal, earlier parts larger. A part beyond the filled ones gets none.

    With a `portion`, each slice gets two rows, and its portion of the rest.
    """
    filled = filled_parts(size, parts)
    if portion and filled == parts > 1:
        rest, before = size - 2 * parts, portion.before
        return 2 * part + rest * before // portion.total, 2 * part + 2 + rest * (before + portion.own) // portion.total
    if part >= filled:
        return size, size
    each, extra = divmod(size, filled)
    start = part * each + min(part, extra)
    return start, start + each + (part < extra)
