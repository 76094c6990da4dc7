"""Divides the rows of one batch among workers or micro-batches."""


def filled_parts(size: int, parts: int) -> int:
    """How many of `parts` get rows. A slice of one example would crash batch normalization."""
    return min(parts, max(1, size // 2))


def bounds(size: int, part: int, parts: int) -> tuple[int, int]:
    """The rows of one slice: contiguous, near-equal, earlier parts larger. A spare part gets none."""
    filled = filled_parts(size, parts)
    if part >= filled:
        return size, size
    each, extra = divmod(size, filled)
    start = part * each + min(part, extra)
    return start, start + each + (part < extra)
