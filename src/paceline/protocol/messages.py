from msgspec import Struct


class Span(Struct, frozen=True, order=True, array_like=True):
    """Positions `start` to `stop` of one epoch's order: examples, or ready batches."""

    epoch: int
    start: int
    stop: int
