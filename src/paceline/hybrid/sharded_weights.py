"""Moves the rows of sharded weights, and of their gradients, between the replicas that hold them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.collective.subgroups import Ranks
from paceline.hybrid.guards import piece
from paceline.hybrid.rendezvous import Kind, Need
from paceline.hybrid.world import World
from paceline.tensors.tree import bytes_of


class RowSplit(NamedTuple):
    """A parameter's shape before sharding, and the rows of it that each replica holds, by rank."""

    shape: tuple[int, ...]
    held: dict[int, slice]


class ShardedWeights:
    """This worker's pieces of the parameters, and the sums of their gradients. `Rendezvous` calls it."""

    def __init__(self, world: World, ranks: Ranks, parameters: Sequence[Tensor], rows: dict[int, RowSplit]) -> None:
        self._world = world
        self._ranks = ranks
        self._parameters = parameters
        self.rows = rows
        self.sums: dict[int, Tensor] = {}
        """They are not in `grad`, as they also grow while the script is between two steps."""

    def piece(self, index: int) -> Tensor:
        """This worker's rows of a parameter."""
        return piece(self._parameters[index]).detach()

    def accumulate(self, index: int, gradient: Tensor) -> None:
        """Adds to the sum for this worker's piece, which is kept where the piece is."""
        if index in self.sums:
            self.sums[index] += gradient.to(self.sums[index].device)
        else:
            self.sums[index] = gradient.to(self.piece(index).device, copy=True)

    def mark_bare(self, indices: Iterable[int]) -> None:
        """For the gradients of the script's own `backward()`. Unless it clears them, its next update is refused."""
        for index in indices:
            self._parameters[index].grad = torch.full_like(self.piece(index), torch.nan)

    @torch.no_grad()
    def serve(self, needs: dict[int, Need], gradients: dict[int, Tensor]) -> dict[int, Tensor]:
        """Meets the needs of all replicas in one all-to-all. Gives the whole weights that this one has asked for."""
        if not self.rows or all(needs[rank].kind > Kind.ADD for rank in self._ranks):
            return {}
        own = self._world.rank
        fetched = {rank: needs[rank].indices(Kind.FETCH) for rank in self._ranks}
        added = {rank: needs[rank].indices(Kind.ADD) for rank in self._ranks}
        outgoing = {
            rank: [self.piece(index) for index in fetched[rank]]
            + [gradients[index][self.rows[index].held[rank]] for index in added[own]]
            for rank in self._ranks
        }
        wholes = {
            index: self.piece(index).new_empty(self.rows[index].shape, device=self._world.device)
            for index in fetched[own]
        }
        like = {
            rank: [whole[self.rows[index].held[rank]] for index, whole in wholes.items()]
            + [self.piece(index) for index in added[rank]]
            for rank in self._ranks
        }
        incoming = iter(self._all_to_all(outgoing, like))
        for rank in self._ranks:
            for index, whole in wholes.items():
                whole[self.rows[index].held[rank]] = next(incoming)
            for index in added[rank]:
                self.accumulate(index, next(incoming))
        return wholes

    def _all_to_all(self, outgoing: dict[int, list[Tensor]], like: dict[int, list[Tensor]]) -> list[Tensor]:
        """Sends each rank its tensors. Gives those that came, by rank, with the shapes and dtypes in `like`."""
        groups = self._world.groups
        send, receive = (
            [0 if rank == groups.rank else sum(tensor.nbytes for tensor in tensors) for rank, tensors in some.items()]
            for some in (outgoing, like)
        )
        parts = [torch.empty(0, dtype=torch.uint8, device=groups.device)]
        for rank, tensors in outgoing.items():
            parts += [bytes_of(tensor.contiguous()).to(groups.device) for tensor in tensors if rank != groups.rank]
        data = groups.all_to_all(torch.cat(parts), send, receive, self._ranks)
        incoming = []
        start = 0
        for rank, tensors in like.items():
            if rank == groups.rank:
                incoming += outgoing[rank]
                continue
            for tensor in tensors:
                raw = data[start : start + tensor.nbytes]
                is_aligned = start % tensor.dtype.itemsize == 0
                incoming.append((raw if is_aligned else raw.clone()).view(tensor.dtype).view(tensor.shape))
                start += tensor.nbytes
        return incoming
