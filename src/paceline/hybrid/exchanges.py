"""Differentiable all-to-all exchanges within a split group, whose workers may each have any number of examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from paceline.collective.subgroups import Ranks, Subgroups
from paceline.hybrid.rendezvous import Rendezvous


def widths(total: int, parts: int) -> list[int]:
    """The sizes of `parts` even parts of `total`, the larger ones first."""
    return [(total + parts - 1 - part) // parts for part in range(parts)]


def starts(sizes: Sequence[int]) -> list[int]:
    """Where each part begins, if parts of these sizes lie end to end."""
    return [0, *accumulate(sizes)][:-1]


@dataclass
class Peers:
    """The workers that share a split layer, as one of them sees it. The layer exchanges rows through it."""

    groups: Subgroups
    ranks: Ranks
    rendezvous: Rendezvous
    layer: str = ""

    @property
    def size(self) -> int:
        """How many they are."""
        return len(self.ranks)

    @property
    def part(self) -> int:
        """This worker's number among them."""
        return self.ranks.index(self.groups.rank)

    def exchange(self, outgoing: Tensor, send: list[int], receive: list[int]) -> Tensor:
        """Gives each peer its run of rows, and joins those that each had for this worker."""
        exchanged: Tensor = _AllToAll.apply(outgoing, send, receive, self, 0)
        return exchanged

    def exchange_numbers(self, numbers: Sequence[Any]) -> list[Any]:
        """Gives each peer its number, or its list of numbers, and returns those that each had for this worker."""
        ones = [1] * self.size
        return self.exchange(torch.tensor(numbers, device="cpu"), ones, ones).tolist()

    def counted(self, own: Tensor) -> tuple[Tensor, list[int]]:
        """These rows, ready for an exchange, and how many each peer has."""
        (own,), counts = self._announced([own], [len(own)] * self.size)
        return own, counts

    def gather(self, own: Tensor, counts: list[int]) -> Tensor:
        """All peers' rows, in order. `counts` says how many each has."""
        return self.exchange(torch.cat([own] * self.size), [len(own)] * self.size, counts)

    def scatter_rows(self, all_rows: Tensor, counts: list[int]) -> Tensor:
        """Takes values for all peers' rows, and gives each peer's values for this worker's rows, stacked."""
        own = counts[self.part]
        return self.exchange(all_rows, counts, [own] * self.size).view(self.size, own, *all_rows.shape[1:])

    def to_rows(self, block: Tensor, counts: list[int], columns: list[int]) -> Tensor:
        """From everyone's rows of this worker's columns, to its own rows of all columns."""
        own = counts[self.part]
        receive = [own * width for width in columns]
        flat = self.exchange(block.reshape(-1), [rows * columns[self.part] for rows in counts], receive)
        return torch.cat([part.view(own, width) for part, width in zip(flat.split(receive), columns, strict=True)], 1)

    def to_columns(self, own: Tensor, counts: list[int], columns: list[int]) -> Tensor:
        """The reverse of `to_rows`."""
        flat = torch.cat([part.reshape(-1) for part in own.split(columns, 1)])
        width = columns[self.part]
        exchanged = self.exchange(flat, [len(own) * each for each in columns], [rows * width for rows in counts])
        return exchanged.view(sum(counts), width)

    def route(self, rows: Sequence[Tensor], owners: Tensor, work: Callable[..., Tensor]) -> Tensor:
        """Takes each row of these tensors to the peer that owns it, and brings back what `work` makes of it."""
        order = owners.argsort(stable=True)
        send = torch.bincount(owners, minlength=self.size).tolist()
        rows, receive = self._announced(rows, send)
        made = work(*(self.exchange(tensor[order], send, receive) for tensor in rows))
        return self.exchange(made, receive, send)[order.argsort()]

    def _announced(self, rows: Sequence[Tensor], send: list[int]) -> tuple[list[Tensor], list[int]]:
        """Tells each peer its number. If one's rows have come through a trained layer, all have to go backward."""
        learns = torch.is_grad_enabled() and rows[0].requires_grad
        receive, wanted = zip(*self.exchange_numbers([[count, learns] for count in send]), strict=True)
        first = rows[0].detach().requires_grad_() if any(wanted) and not learns else rows[0]
        return [first, *rows[1:]], list(receive)


class _AllToAll(torch.autograd.Function):
    """An all-to-all of rows, whose backward pass sends their gradients the other way."""

    @staticmethod
    def forward(
        context: Any, outgoing: Tensor, send: list[int], receive: list[int], peers: Peers, derivative: int
    ) -> Tensor:
        context.reverse = receive, send, peers, derivative + 1
        run = partial(peers.groups.all_to_all, outgoing, send, receive, peers.ranks)
        return peers.rendezvous.exchange(peers.layer, f"{derivative} {outgoing.dtype} {outgoing.shape[1:]}", run)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _AllToAll.apply(gradient, *context.reverse), None, None, None, None
