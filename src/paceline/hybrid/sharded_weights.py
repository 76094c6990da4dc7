"""Moves the rows of sharded weights, and of their gradients, between the replicas that hold them."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.collective.subgroups import Ranks
from paceline.hybrid.guards import piece
from paceline.hybrid.world import World
from paceline.tensors import rules
from paceline.tensors.readings import Readings
from paceline.tensors.tree import bytes_of

ByRank = Mapping[int, Sequence[int]]
"""Some parameters for each worker."""
Parts = dict[int, list[Tensor]]
"""For some parameters, the runs of rows that make up the whole. They are only to be read: one is the live piece."""
_Like = tuple[torch.Size, torch.dtype]
_AT_ONCE = 2
"""Transfers under way. In a backward pass they are the last block's gradients and the next block's weights."""


class RowSplit(NamedTuple):
    """A parameter's shape before sharding, and the rows of it that each replica holds, by rank."""

    shape: tuple[int, ...]
    held: dict[int, slice]


class Transfer:
    """One all-to-all of `ShardedWeights`. Once it has finished, it has the `parts` that this worker asked for."""

    def __init__(self, receive: Callable[[], Parts]) -> None:
        self._receive: Callable[[], Parts] | None = receive
        self.parts: Parts = {}

    def finish(self) -> None:
        """Waits for it, and lets go of what was sent."""
        if self._receive:
            self.parts, self._receive = self._receive(), None


class ShardedWeights:
    """This worker's pieces of the parameters, and the sums of their gradients. `Rendezvous` calls it."""

    def __init__(self, world: World, ranks: Ranks, parameters: Sequence[Tensor], rows: dict[int, RowSplit]) -> None:
        self._world = world
        self._ranks = ranks
        self._parameters = parameters
        self.rows = rows
        self.sums: dict[int, Tensor] = {}
        """They are not in `grad`, as they also grow while the script is between two steps."""
        self._under_way = deque[Transfer]()
        self._readings = Readings()
        self._sent_squares: list[Callable[[], float]] = []

    def piece(self, index: int) -> Tensor:
        """This worker's rows of a parameter."""
        return piece(self._parameters[index]).detach()

    def accumulate(self, index: int, gradient: Tensor) -> None:
        """Adds to the sum for this worker's piece, which is kept where the piece is."""
        if index in self.sums:
            self.sums[index] += gradient.to(self.sums[index].device)
        else:
            self.sums[index] = gradient.to(self.piece(index).device, copy=True)

    def clear(self) -> None:
        """Forgets the gradients of the update in the making."""
        self.sums.clear()
        self._readings, self._sent_squares = Readings(), []

    def own_squares(self) -> float:
        """Of the gradients that this worker has computed, which the sums of sharded rows have mixed with others'."""
        kept = (each.coalesce() if each.is_sparse else each for i, each in self.sums.items() if i not in self.rows)
        return rules.squared_norm(kept) + sum(squares() for squares in self._sent_squares)

    def mark_bare(self, indices: Iterable[int]) -> None:
        """For the gradients of the script's own `backward()`. Unless it clears them, its next update is refused."""
        for index in indices:
            self._parameters[index].grad = torch.full_like(self.piece(index), torch.nan)

    def start(self, fetched: ByRank, added: ByRank, gradients: dict[int, Tensor]) -> Transfer | None:
        """Starts one all-to-all for the parameters that each replica fetches, and those whose gradients it adds.

        `gradients` are this worker's. None if no replica needs anything.
        """
        if not self.rows or not any(fetched[rank] or added[rank] for rank in self._ranks):
            return None
        self.wait_for_all(but=_AT_ONCE - 1)
        own = self._world.rank
        if sent := [gradients[index] for index in added[own]]:
            self._sent_squares.append(rules.ask_squared_norm(sent, self._readings, is_rough=True))
        outgoing = {
            rank: [self.piece(index) for index in fetched[rank]]
            + [gradients[index][self.rows[index].held[rank]] for index in added[own]]
            for rank in self._ranks
        }
        expected = {
            rank: [self._like(index, rank) for index in fetched[own]]
            + [self._like(index, own) for index in added[rank]]
            for rank in self._ranks
        }
        receive = self._start_all_to_all(outgoing, expected)

        def finish() -> Parts:
            incoming = iter(receive())
            parts: Parts = {index: [] for index in fetched[own]}
            for rank in self._ranks:
                for some in parts.values():
                    some.append(next(incoming))
                for index in added[rank]:
                    self.accumulate(index, next(incoming))
            return parts

        self._under_way.append(Transfer(finish))
        return self._under_way[-1]

    def wait(self, last: Transfer) -> Parts:
        """Finishes the transfers up to this one, in order, so that a sum does not depend on timing."""
        while last in self._under_way:
            self._under_way.popleft().finish()
        return last.parts

    def wait_for_all(self, but: int = 0) -> None:
        """Finishes all transfers, or all but the latest few."""
        while len(self._under_way) > but:
            self._under_way.popleft().finish()

    def forget_transfers(self) -> None:
        """Without waiting. What they bring is never added to the sums."""
        self._under_way.clear()

    def _like(self, index: int, rank: int) -> _Like:
        shape, held = self.rows[index]
        return torch.Size([held[rank].stop - held[rank].start, *shape[1:]]), self.piece(index).dtype

    def _start_all_to_all(
        self, outgoing: dict[int, list[Tensor]], expected: dict[int, list[_Like]]
    ) -> Callable[[], list[Tensor]]:
        """Sends each rank its tensors. The result waits, and gives those that came, by rank."""
        groups = self._world.groups
        kept = outgoing[groups.rank]
        outgoing, expected = outgoing | {groups.rank: []}, expected | {groups.rank: []}
        send = [sum(tensor.nbytes for tensor in tensors) for tensors in outgoing.values()]
        receive = [sum(shape.numel() * dtype.itemsize for shape, dtype in some) for some in expected.values()]
        parts = [torch.empty(0, dtype=torch.uint8, device=groups.device)]
        parts += [bytes_of(tensor.contiguous()).to(groups.device) for some in outgoing.values() for tensor in some]
        wait = groups.start_all_to_all(torch.cat(parts), send, receive, self._ranks, "weights")

        def received() -> list[Tensor]:
            data, start = wait(), 0
            incoming = []
            for rank, some in expected.items():
                incoming += kept if rank == groups.rank else []
                for shape, dtype in some:
                    raw = data[start : start + shape.numel() * dtype.itemsize]
                    incoming.append((raw.clone() if start % dtype.itemsize else raw).view(dtype).view(shape))
                    start += len(raw)
            return incoming

        return received
