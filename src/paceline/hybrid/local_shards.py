"""This worker's part of the model: makes it from the chief's state, gives it back, and sums its gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paceline.checkpoint.pieces import Box
from paceline.collective.subgroups import Ranks
from paceline.hybrid import transfer
from paceline.hybrid.copies import Copies
from paceline.hybrid.cuts import Cuts
from paceline.hybrid.exchanges import Peers, widths
from paceline.hybrid.guards import Guards, ParameterSite
from paceline.hybrid.layout import Layout, Ownership
from paceline.hybrid.meta_init import assign, blank
from paceline.hybrid.modules import Overrides
from paceline.hybrid.pass_writes import PassWrites
from paceline.hybrid.recompute import recompute
from paceline.hybrid.rendezvous import Rendezvous, Together
from paceline.hybrid.sharded_weights import RowSplit, ShardedWeights
from paceline.hybrid.sharding import Sharding
from paceline.hybrid.side_effects import SideEffects
from paceline.hybrid.stage import Stage
from paceline.hybrid.world import World
from paceline.tensors import merging, rules
from paceline.tensors.replica import Replica, SharedState

_SPARSE, _DENSE = 1, 2
_JOINED_BELOW = 1 << 20
"""Bytes. Smaller gradients are summed in one operation."""


class LocalShards:
    """This worker's pieces, and the changes that make the model run on them. `ShardedState` owns it."""

    rendezvous: Rendezvous
    _sharding: Sharding
    """Both exist from `install` on."""

    def __init__(
        self, world: World, layout: Layout, replica: Replica, ownerships: list[Ownership], cuts: Cuts | None
    ) -> None:
        self._world = world
        self._layout = layout
        self._replica = replica
        self.cuts = cuts
        inventory = replica.inventory
        self.ownerships = ownerships
        self._holders: dict[int, Ranks] = {
            index: () for index, ownership in enumerate(ownerships) if ownership.box(world.rank) is not None
        }
        """For each parameter that this worker has a piece of: from `connect` on, the ranks that have the same piece."""
        self.replicated: dict[str, list[int]] = {}
        """Those that other ranks have too, by those ranks."""
        self.stage: Stage | None = None
        rows = {i: self._rows(ownerships[i], world.rank) for i in self._holders if ownerships[i].sharded}
        self._weights = ShardedWeights(world, layout.grid.line(world.rank, "shard"), inventory.parameters, rows)
        is_gathered = layout.in_shards | layout.in_offloaded
        self._gathered = {inventory.parameters[i]: i for i in self._holders if inventory.parameters[i] in is_gathered}
        self.writes = self._pass_writes()
        self.copies = Copies(world, replica, ownerships, layout.grid.size)
        self._overrides = Overrides()
        self.guards = Guards({})
        self._had_fast_path = torch.backends.mha.get_fastpath_enabled()

    def install(self, pieces: dict[str, Tensor], together: Together) -> None:
        """Puts the pieces into the model, and splits, shards and stages the modules.

        It takes the pieces out of the dict, so that none exists twice.
        """
        world, layout, inventory = self._world, self._layout, self._replica.inventory
        grid = layout.grid
        for parameter, entry in zip(inventory.parameters, inventory.entries, strict=False):
            stays = layout.offload and (parameter in layout.in_shards or parameter in layout.in_offloaded)
            value = (
                pieces.pop(entry.name) if entry.name in pieces else blank(entry.shape, entry.torch_dtype, world.device)
            )
            assign(parameter, value if stays else value.to(world.device))
        torch.backends.mha.set_fastpath_enabled(False)  # It takes the weights of layers without calling them.
        self.rendezvous = self._rendezvous(together)
        peers = Peers(world.groups, grid.line(world.rank, "part"), self.rendezvous)
        layout.splits.apply(layout.model, peers, self._overrides)
        self._sharding = Sharding(self._weights, self.rendezvous, self.writes, world.device)
        self._sharding.wrap((layout.sharded | layout.offloaded).values(), self._gathered, self._overrides)
        for block in () if self.cuts else layout.blocks.values():
            self._overrides.wrap(block, self.writes.around)
        recompute(layout.recomputed, self._overrides)
        if self.cuts:
            ranks = grid.line(world.rank, "stage")
            effects = SideEffects(layout.model, world.device, self.cuts, self._overrides)
            self.stage = Stage(world, ranks, self.cuts, layout.blocks, self.rendezvous, effects, self._overrides)
        self.guards = Guards(self._sites(peers))

    def connect(self, keepers: list[list[int]]) -> None:
        """All ranks call it: after `install`, and each time that they have new process groups."""
        world = self._world
        holders = {ownership: ownership.holders(world.members) for ownership in set(self.ownerships)}
        for index in self._holders:
            self._holders[index] = next(ranks for ranks in holders[self.ownerships[index]] if world.rank in ranks)
        self.replicated = {}
        for index, ranks in self._holders.items():
            if len(ranks) > 1:
                self.replicated.setdefault(f"{ranks[0]} {ranks[1]} {len(ranks)}", []).append(index)
        if self.stage:
            self.stage.connect()
        with self.guards.disabled():
            self.copies.arrange(keepers)

    def replace(self, pieces: dict[str, Tensor]) -> None:
        """Takes newer values of the pieces out of the dict. The guards have to be off."""
        inventory = self._replica.inventory
        self.copies.clear()
        for index in self._holders:
            inventory.parameters[index].data.copy_(pieces.pop(inventory.entries[index].name))

    def item(self, pieces: SharedState, rank: int, index: int) -> transfer.Item:
        """That worker's piece of a parameter: from a copy, or if this worker has the same, from its own `pieces`."""
        if self.ownerships[index].box(rank) != self.ownerships[index].box(self._world.rank):
            return self.copies.item(rank % self._layout.grid.size, index)
        return transfer.item_of(pieces, self._replica.inventory.entries[index].name)

    def remove(self) -> None:
        """Undoes `install`'s changes to the modules. The parameters stay pieces."""
        self.guards.disable()
        self.guards = Guards({})
        self._overrides.undo()
        torch.backends.mha.set_fastpath_enabled(self._had_fast_path)
        self._weights.sums.clear()
        self.copies.close()
        self.stage = None

    def clear_gradients(self) -> None:
        """Clears the sums of the update in the making."""
        self._weights.clear()

    def forget_passes(self) -> None:
        """Of an update in which a worker was lost."""
        self.rendezvous.reset()
        self.clear_gradients()
        self.writes.take()

    @contextmanager
    def summing(self, is_only_for_peers: bool = False) -> Iterator[None]:
        """Around a backward pass. Outside it `grad` is the script's, and the update's sums are kept apart.

        The zeros of a pass of weight 0 must not make a weight look used that no example has used.
        """
        parameters, sums, splits = self._replica.inventory.parameters, self._weights.sums, self._layout.splits
        wanted = {
            index
            for index in self._holders
            if not is_only_for_peers or parameters[index] in splits.axes or parameters[index] in splits.owners
        }
        direct = [index for index in self._holders if not self.ownerships[index].sharded]
        scripts = [parameters[index].grad for index in direct]
        for index in direct:
            parameters[index].grad = sums.pop(index, None) if index in wanted else None
        self._sharding.wanted = wanted
        try:
            yield
        finally:
            self._sharding.wanted = None
            for index, own in zip(direct, scripts, strict=True):
                gradient, parameters[index].grad = parameters[index].grad, own
                if gradient is not None and index in wanted:
                    sums[index] = sums[index].add_(gradient) if index in sums else gradient

    def apply_writes(self, writes: merging.Writes) -> None:
        """Merges into this worker's pieces and copies what all slices have written. The guards have to be off."""
        inventory = self._replica.inventory
        merging.warn_unless_exact(writes)
        for name, some in writes.items():
            index = inventory.names[name]
            merge = partial(self._merge, self.ownerships[index], some)
            if index in self._holders:
                merge(inventory.parameters[index].data, (), self._world.rank)
            self.copies.write(index, merge)

    def own_squares(self) -> float:
        """The squared norm of what this worker's passes have added to the update."""
        return self._weights.own_squares()

    def sum_gradients(self, optimizers: tuple[int, ...], factor: float) -> tuple[dict[int, Tensor], float]:
        """The gradients of this worker's pieces, times `factor`, and its part of the whole's squared norm."""
        parameters = self._replica.inventory.parameters
        for index, parameter in enumerate(parameters):
            parameter.grad = self._weights.sums.pop(index, None)
        self._replica.rates()
        own = self._replica.gradients(optimizers)
        flags = torch.zeros(len(parameters), dtype=torch.uint8)
        flags[list(own)] = torch.tensor([_SPARSE if g.is_sparse else _DENSE for g in own.values()], dtype=torch.uint8)
        self._world.groups.maximum(flags)
        self._replica.clear_gradients()
        gradients = {
            index: _as_kind(own.get(index), parameters[index], kind)
            for index, kind in enumerate(flags.tolist())
            if kind and index in self._holders
        }
        self._sum(gradients)
        for gradient in gradients.values() if factor != 1 else ():
            gradient.mul_(factor)
        gradients = {index: g.coalesce() if g.is_sparse else g for index, g in gradients.items()}
        firsts = (gradient for index, gradient in gradients.items() if self._holders[index][0] == self._world.rank)
        return gradients, rules.squared_norm(firsts)

    def _merge(self, ownership: Ownership, writes: list[merging.Write], piece: Tensor, _: Box, rank: int) -> None:
        if piece.numel():
            held = self._rows(ownership, rank).held[rank] if ownership.sharded else None
            rows, row_size = held and (held.start, held.stop), piece.shape[1:].numel()
            merging.merge_into(piece, [merging.of_rows(write, rows, row_size) for write in writes])

    def _write_copies(self, index: int, change: Callable[[Tensor, Box], Any]) -> None:
        """What a pass does to another stage's parameter comes with the update."""
        if index in self._holders or not self.writes.is_in_pass:
            self.copies.write(index, lambda piece, box, _: change(piece, box))

    def _pass_writes(self) -> PassWrites:
        inventory = self._replica.inventory
        refused = {i: "is on several stages" for i, each in enumerate(self.ownerships) if len(each.stages) > 1}
        refused |= {i: "is split" for i, each in enumerate(self.ownerships) if each.axis is not None}
        whole = [i for i in self._holders if inventory.parameters[i] not in self._gathered]
        return PassWrites(inventory, self._world.rank, [i for i in whole if self.ownerships[i].axis is None], refused)

    def _write_in_pass(self, index: int, change: Callable[[Tensor], Any], has_tensors: bool) -> bool:
        """A split weight can only be changed in a way that is the same on all workers, as by `clamp_`."""
        is_split = self.ownerships[index].axis is not None
        if not self.writes.is_in_pass or (is_split and not has_tensors):
            return False
        self.writes.refuse(index)
        self._sharding.write(index, change)
        return True

    def _rendezvous(self, together: Together) -> Rendezvous:
        """Of the workers whose collectives may have to wait for each other."""
        groups, grid = self._world.groups, self._layout.grid
        ranks = grid.line(groups.rank, "part", "shard") if self._layout.sharded else grid.line(groups.rank, "part")
        return Rendezvous(groups, ranks, grid.lines(ranks, "part"), len(self.ownerships), self._weights, together)

    def _rows(self, ownership: Ownership, rank: int) -> RowSplit:
        before = ownership.box(rank, sharded=False) or ()
        boxes = {other: ownership.box(other) or () for other in self._layout.grid.line(rank, "shard")}
        held = {
            other: slice(box[0].start - before[0].start, box[0].stop - before[0].start) for other, box in boxes.items()
        }
        return RowSplit(tuple(part.stop - part.start for part in before), held)

    def _sites(self, peers: Peers) -> dict[Tensor, ParameterSite]:
        """For the parameters that are not whole on this worker's device, and so need a guard."""
        inventory = self._replica.inventory
        sites = dict[Tensor, ParameterSite]()
        for index, (parameter, ownership) in enumerate(zip(inventory.parameters, self.ownerships, strict=True)):
            box, name = ownership.box(self._world.rank), inventory.entries[index].name
            if box is None or ownership.sharded or ownership.axis is not None or parameter.device != self._world.device:
                gather = partial(self._whole, index, replace(peers, layer=name))
                sites[parameter] = ParameterSite(
                    name,
                    ownership.shape,
                    box,
                    gather,
                    partial(self._write_in_pass, index),
                    partial(self._write_copies, index),
                )
        return sites

    def _whole(self, index: int, peers: Peers, piece: Tensor) -> Tensor:
        ownership = self.ownerships[index]
        piece = self._sharding.whole(index, piece) if ownership.sharded else piece.to(self._world.device)
        if (axis := ownership.axis) is not None:
            piece = peers.gather(piece.movedim(axis, 0), widths(ownership.shape[axis], peers.size))
            piece = piece.movedim(0, axis).contiguous()
        return piece

    def _sum(self, gradients: dict[int, Tensor]) -> None:
        start = partial(self._world.groups.start_sum, purpose="sums")
        works = []
        small: dict[tuple[Any, ...], list[Tensor]] = {}
        for index, gradient in gradients.items():
            if len(ranks := self._holders[index]) == 1:
                continue
            if gradient.is_sparse:  # Only Gloo sums those.
                start(on_cpu := gradient.cpu(), ranks)()
                gradients[index] = on_cpu.to(gradient.device)
            elif gradient.nbytes < _JOINED_BELOW:
                small.setdefault((ranks, gradient.dtype, gradient.device), []).append(gradient)
            else:
                works.append(start(gradient, ranks))
        joined = [(torch.cat([gradient.view(-1) for gradient in some]), some) for some in small.values()]
        works += [start(flat, ranks) for (ranks, *_), (flat, _) in zip(small, joined, strict=True)]
        for wait in works:
            wait()
        for flat, some in joined:
            for gradient, part in zip(some, flat.split([gradient.numel() for gradient in some]), strict=True):
                gradient.view(-1).copy_(part)


def _as_kind(gradient: Tensor | None, parameter: Tensor, kind: int) -> Tensor:
    if kind == _DENSE:
        return torch.zeros_like(parameter) if gradient is None else gradient.to_dense().contiguous()
    if gradient is not None:
        return gradient
    no_rows = torch.empty(1, 0, dtype=torch.int64, device=parameter.device)
    return rules.sparse(no_rows, parameter.new_empty(0, *parameter.shape[1:]), parameter.shape)
