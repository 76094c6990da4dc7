"""This worker's part of the model: makes it from the chief's state, gives it back, and sums its gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.hybrid import transfer
from paceline.hybrid.cuts import Cuts
from paceline.hybrid.exchanges import Peers, widths
from paceline.hybrid.grid import Axis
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
from paceline.tensors.replica import Replica

_SPARSE, _DENSE = 1, 2
_JOINED_BELOW = 1 << 20
"""Bytes. Smaller gradients are summed in one operation."""


class LocalShards:
    """This worker's pieces, and the changes that make the model run on them. `ShardedState` owns it."""

    rendezvous: Rendezvous
    _sharding: Sharding
    """Both exist from `install` on."""

    def __init__(self, world: World, layout: Layout, replica: Replica, cuts: Cuts | None) -> None:
        self._world = world
        self._layout = layout
        self._replica = replica
        self.cuts = cuts
        self._cell = layout.grid.cells[world.rank]
        inventory = replica.inventory
        self.ownerships = [
            layout.ownership(parameter, entry.shape, cuts)
            for parameter, entry in zip(inventory.parameters, inventory.entries, strict=False)
        ]
        holders = {ownership: ownership.holders() for ownership in self.ownerships}
        self._holder_sets = [holders[ownership] for ownership in self.ownerships]
        self._holders = {
            index: ranks for index, sets in enumerate(self._holder_sets) for ranks in sets if world.rank in ranks
        }
        """For each parameter that this worker has a piece of, the ranks that have the same piece."""
        self.stage: Stage | None = None
        rows = {index: self._rows(self.ownerships[index]) for index in self._holders if self.ownerships[index].sharded}
        self._weights = ShardedWeights(world, layout.grid.line("replica", world.rank), inventory.parameters, rows)
        is_gathered = layout.in_shards | layout.in_offloaded
        self._gathered = {inventory.parameters[i]: i for i in self._holders if inventory.parameters[i] in is_gathered}
        self.writes = self._pass_writes()
        self._overrides = Overrides()
        self.guards = Guards({})
        self._had_fast_path = torch.backends.mha.get_fastpath_enabled()

    def boxes(self, once: bool) -> list[transfer.Boxes]:
        """For each parameter, the slices that each rank holds; with `once`, only one rank for each piece."""
        cells = self._layout.grid.cells
        return [
            {rank: ownership.box(cells[rank]) or () for ranks in sets for rank in (ranks[:1] if once else ranks)}
            for ownership, sets in zip(self.ownerships, self._holder_sets, strict=True)
        ]

    def install(self, pieces: dict[str, Tensor], together: Together) -> None:
        """Puts the pieces into the model, makes the subgroups, and splits, shards and stages the modules.

        It takes the pieces out of the dict, so that none exists twice.
        """
        world, layout, inventory = self._world, self._layout, self._replica.inventory
        grid = layout.grid
        world.groups.make_subgroups([ranks for sets in self._holder_sets for ranks in sets if len(ranks) > 1], "sums")
        for parameter, entry in zip(inventory.parameters, inventory.entries, strict=False):
            stays = layout.offload and (parameter in layout.in_shards or parameter in layout.in_offloaded)
            value = (
                pieces.pop(entry.name) if entry.name in pieces else blank(entry.shape, entry.torch_dtype, world.device)
            )
            assign(parameter, value if stays else value.to(world.device))
        torch.backends.mha.set_fastpath_enabled(False)  # It takes the weights of layers without calling them.
        self.rendezvous = self._rendezvous(together)
        peers = Peers(world.groups, grid.line("part", world.rank), self.rendezvous)
        layout.splits.apply(layout.model, peers, self._overrides)
        self._sharding = Sharding(self._weights, self.rendezvous, self.writes, world.device)
        self._sharding.wrap((layout.sharded | layout.offloaded).values(), self._gathered, self._overrides)
        for block in () if self.cuts else layout.blocks.values():
            self._overrides.wrap(block, self.writes.around)
        recompute(layout.recomputed, self._overrides)
        if self.cuts:
            for purpose in ("", "backward"):
                world.groups.make_subgroups(grid.lines("stage"), purpose, connects_now=True)
            ranks = grid.line("stage", world.rank)
            effects = SideEffects(layout.model, world.device, self.cuts, self._overrides)
            self.stage = Stage(world, ranks, self.cuts, layout.blocks, self.rendezvous, effects, self._overrides)
        self.guards = Guards(self._sites(peers))

    def remove(self) -> None:
        """Undoes `install`'s changes to the modules. The parameters stay pieces."""
        self.guards.disable()
        self.guards = Guards({})
        self._overrides.undo()
        torch.backends.mha.set_fastpath_enabled(self._had_fast_path)
        self._weights.sums.clear()
        self.stage = None

    def clear_gradients(self) -> None:
        """Clears the sums of the update in the making."""
        self._weights.sums.clear()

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
        yield
        self._sharding.wanted = None
        for index, own in zip(direct, scripts, strict=True):
            gradient, parameters[index].grad = parameters[index].grad, own
            if gradient is not None and index in wanted:
                sums[index] = sums[index].add_(gradient) if index in sums else gradient

    def apply_writes(self, writes: merging.Writes) -> None:
        """Merges into this worker's pieces what all slices have written. The guards have to be off."""
        inventory = self._replica.inventory
        merging.warn_unless_exact(writes)
        for name, some in writes.items():
            index = inventory.names[name]
            if index in self._holders and (own := inventory.parameters[index].data).numel():
                held = self._weights.rows[index].held[self._world.rank] if index in self._weights.rows else None
                rows, row_size = held and (held.start, held.stop), own.shape[1:].numel()
                merging.merge_into(own, [merging.of_rows(write, rows, row_size) for write in some])

    def sum_gradients(self, optimizers: tuple[int, ...], factor: float) -> tuple[dict[int, Tensor], float]:
        """The gradients of this worker's pieces, times `factor`, and its part of the whole's squared norm."""
        parameters = self._replica.inventory.parameters
        for index, parameter in enumerate(parameters):
            parameter.grad = self._weights.sums.pop(index, None)
        self._replica.rates()
        own = self._replica.gradients(optimizers)
        flags = torch.zeros(len(parameters), dtype=torch.uint8)
        flags[list(own)] = torch.tensor([_SPARSE if g.is_sparse else _DENSE for g in own.values()], dtype=torch.uint8)
        dist.all_reduce(flags, dist.ReduceOp.MAX)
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
        is_used: dict[Axis, bool] = {"part": grid.parts > 1, "replica": bool(self._layout.sharded)}
        axes = [axis for axis in is_used if is_used[axis]]
        for some in [*([axis] for axis in axes), axes]:
            groups.make_subgroups([line for line in grid.lines(*some) if len(line) > 1])
        ranks = next(line for line in grid.lines(*axes) if groups.rank in line)
        return Rendezvous(groups, ranks, grid.lines("part"), len(self.ownerships), self._weights.serve, together)

    def _rows(self, ownership: Ownership) -> RowSplit:
        grid = self._layout.grid
        before = ownership.box(self._cell, sharded=False) or ()
        boxes = {rank: ownership.box(grid.cells[rank]) or () for rank in grid.line("replica", self._world.rank)}
        held = {
            rank: slice(box[0].start - before[0].start, box[0].stop - before[0].start) for rank, box in boxes.items()
        }
        return RowSplit(tuple(part.stop - part.start for part in before), held)

    def _sites(self, peers: Peers) -> dict[Tensor, ParameterSite]:
        """For the parameters that are not whole on this worker's device, and so need a guard."""
        inventory = self._replica.inventory
        sites = dict[Tensor, ParameterSite]()
        for index, (parameter, ownership) in enumerate(zip(inventory.parameters, self.ownerships, strict=True)):
            box, name = ownership.box(self._cell), inventory.entries[index].name
            if box is None or ownership.sharded or ownership.axis is not None or parameter.device != self._world.device:
                gather = partial(self._whole, index, replace(peers, layer=name))
                sites[parameter] = ParameterSite(
                    name, ownership.shape, box, gather, partial(self._write_in_pass, index)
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
                start(on_cpu := gradient.cpu(), ranks).wait()
                gradients[index] = on_cpu.to(gradient.device)
            elif gradient.nbytes < _JOINED_BELOW:
                small.setdefault((ranks, gradient.dtype, gradient.device), []).append(gradient)
            else:
                works.append(start(gradient, ranks))
        joined = [(torch.cat([gradient.view(-1) for gradient in some]), some) for some in small.values()]
        works += [start(flat, ranks) for (ranks, *_), (flat, _) in zip(small, joined, strict=True)]
        for work in works:
            work.wait()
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
