"""Makes global batches of a batch sampler whose batches are meant for one device each."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from torch.utils.data import Sampler

from paceline.errors import UsageError


class Grouped(Sampler[list[Any]]):
    """A `batch_sampler` in which `k` consecutive batches of another make one.

    With `k` slices, each slice is exactly one of them. With fewer, a slice has several; with more, they are cut.
    An epoch's last group may be smaller, and is left out with `drop_last`.
    """

    def __init__(self, batch_sampler: Iterable[Iterable[Any]], k: int, *, drop_last: bool = False) -> None:
        if type(k) is not int or k < 1:
            raise UsageError(f"Grouped was given k={k!r}. Use a number of batches, 1 or more.")
        self.batch_sampler = batch_sampler
        self.k = k
        self.drop_last = drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        batches = iter(self.batch_sampler)
        while (group := list(islice(batches, self.k))) and (len(group) == self.k or not self.drop_last):
            yield list(chain.from_iterable(group))

    def __len__(self) -> int:
        whole, rest = divmod(len(self.batch_sampler), self.k)  # type: ignore[arg-type]
        return whole + (rest > 0 and not self.drop_last)
