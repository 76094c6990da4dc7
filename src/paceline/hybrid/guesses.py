"""Guesses which sharded weights a pass will need next, from the order of the passes before it."""

from collections import Counter

Indices = tuple[int, ...]
_Place = tuple[bool, Indices, int]
"""Whether it is in a backward pass, the parameters that are fetched, and how often the pass has fetched them before."""
_REPEATS = 64
"""Further fetches of the same parameters count as one place, since a pass that generates text may have any length."""


class Guesses:
    """What followed each fetch of this worker the last time. `Rendezvous` owns it."""

    def __init__(self) -> None:
        self._following: dict[_Place, Indices] = {}
        self._counts = Counter[Indices]()
        self._last: _Place | None = None

    def after(self, indices: Indices, is_backward: bool) -> Indices:
        """Notes a fetch, and gives the parameters of the next one, or none."""
        if self._last:
            self._following[self._last] = indices
        self._last = is_backward, indices, min(self._counts[indices], _REPEATS)
        self._counts[indices] += 1
        return self._following.pop(self._last, ())

    def end_pass(self) -> None:
        """Nothing follows the latest fetch."""
        self._counts.clear()
        self._last = None
