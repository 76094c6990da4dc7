"""What the workers of a split group trade, with gradients. Each has examples of its own, in any number."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from paceline.collective.default_group import DefaultGroup, Ranks


def widths(total: int, parts: int) -> list[int]:
    return [(total + parts - 1 - part) // parts for part in range(parts)]


def starts(sizes: Sequence[int]) -> list[int]:
    return [0, *accumulate(sizes)][:-1]


class Peers:
    def __init__(self, groups: DefaultGroup, ranks: Ranks, gate: Callable[[], None]) -> None:
        """`gate` returns once all workers are known to be about to trade."""
        self.size, self.part = len(ranks), ranks.index(groups.rank)
        self._groups, self._ranks, self._gate = groups, ranks, gate

    def swap(self, outgoing: Tensor, send: list[int], receive: list[int]) -> Tensor:
        """Gives each peer its run of rows, and joins those that each had for this worker."""
        self._gate()
        swapped: Tensor = _AllToAll.apply(outgoing, send, receive, self._groups, self._ranks)
        return swapped

    def tell(self, numbers: Sequence[Any]) -> list[Any]:
        """Gives each peer its number, or its list of numbers."""
        ones = [1] * self.size
        return self.swap(torch.tensor(numbers, device="cpu"), ones, ones).tolist()

    def counts(self, rows: int) -> list[int]:
        return self.tell([rows] * self.size)

    def gather(self, own: Tensor, counts: list[int]) -> Tensor:
        """Everyone's rows."""
        return self.swap(torch.cat([own] * self.size), [len(own)] * self.size, counts)

    def deliver(self, everyones: Tensor, counts: list[int]) -> Tensor:
        """From each peer its values for this worker's rows, stacked."""
        own = counts[self.part]
        return self.swap(everyones, counts, [own] * self.size).view(self.size, own, *everyones.shape[1:])

    def to_rows(self, block: Tensor, counts: list[int], columns: list[int]) -> Tensor:
        """From everyone's rows of this worker's columns, to its own rows of all columns."""
        own = counts[self.part]
        receive = [own * width for width in columns]
        flat = self.swap(block.reshape(-1), [rows * columns[self.part] for rows in counts], receive)
        return torch.cat([part.view(own, width) for part, width in zip(flat.split(receive), columns, strict=True)], 1)

    def to_columns(self, own: Tensor, counts: list[int], columns: list[int]) -> Tensor:
        """The reverse of `to_rows`."""
        flat = torch.cat([part.reshape(-1) for part in own.split(columns, 1)])
        width = columns[self.part]
        swapped = self.swap(flat, [len(own) * each for each in columns], [rows * width for rows in counts])
        return swapped.view(sum(counts), width)

    def route(self, rows: Sequence[Tensor], owners: Tensor, work: Callable[..., Tensor]) -> Tensor:
        """Takes each row of these tensors to the peer that owns it, and brings back what `work` makes of it."""
        order = owners.argsort(stable=True)
        send = torch.bincount(owners, minlength=self.size).tolist()
        receive = self.tell(send)
        made = work(*(self.swap(tensor[order], send, receive) for tensor in rows))
        return self.swap(made, receive, send)[order.argsort()]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, outgoing: Tensor, send: list[int], receive: list[int], groups: DefaultGroup, ranks: Ranks
    ) -> Tensor:
        context.reverse = receive, send, groups, ranks
        return groups.all_to_all(outgoing, send, receive, ranks)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _AllToAll.apply(gradient, *context.reverse), None, None, None, None
