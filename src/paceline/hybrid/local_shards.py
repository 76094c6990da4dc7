"""This worker's part of the model: makes it from the chief's state, gives it back, and sums its gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from paceline.hybrid import modules, transfer
from paceline.hybrid.cuts import Cuts
from paceline.hybrid.exchanges import Peers, widths
from paceline.hybrid.grid import Axis
from paceline.hybrid.guards import Guards, ParameterSite
from paceline.hybrid.layout import Layout, Ownership
from paceline.hybrid.meta_init import assign, blank
from paceline.hybrid.modules import Named, Overrides
from paceline.hybrid.recompute import recompute
from paceline.hybrid.sharding import ShardedModule
from paceline.hybrid.stage import Stage
from paceline.hybrid.world import World
from paceline.tensors import rules
from paceline.tensors.replica import Replica

_SPARSE, _DENSE = 1, 2
_JOINED_BELOW = 1 << 20
"""Bytes. Smaller gradients are summed in one operation."""


class LocalShards:
    """This worker's pieces, and the changes that make the model run on them. `ShardedState` owns it."""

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
        self._shards: list[ShardedModule] = []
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

    def install(self, pieces: dict[str, Tensor], barrier: Callable[[], None]) -> None:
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
        peers: dict[Axis, Peers] = {}
        axes: dict[Axis, bool] = {"part": grid.parts > 1, "replica": bool(layout.sharded)}
        for axis in filter(axes.__getitem__, axes):
            world.groups.make_subgroups(grid.lines(axis))
            peers[axis] = Peers(world.groups, grid.line(axis, world.rank), barrier)
        if grid.parts > 1:
            layout.splits.apply(peers["part"], self._overrides)
        recompute(layout.recomputed, self._overrides)
        self._shard(layout.sharded, layout.in_shards, grid.lines("replica"), barrier)
        self._shard(layout.offloaded, layout.in_offloaded, [(rank,) for rank in range(world.size)], lambda: None)
        ShardedModule.share_buffers(self._shards)
        if self.cuts:
            for purpose in ("", "backward"):
                world.groups.make_subgroups(grid.lines("stage"), purpose)
            self.stage = Stage(world, grid.line("stage", world.rank), self.cuts, layout.blocks, self._overrides)
        self.guards = Guards(self._sites(peers))

    def remove(self) -> None:
        """Undoes `install`'s changes to the modules. The parameters stay pieces."""
        self.guards.disable()
        self.guards = Guards({})
        self.restore_parameters()
        self._overrides.undo()
        torch.backends.mha.set_fastpath_enabled(self._had_fast_path)
        self._shards = []
        self.stage = None

    def restore_parameters(self) -> None:
        """After a pass: every sharded module shows its own parameters again."""
        for shard in self._shards:
            shard.restore_parameters()

    def clear_gradients(self) -> None:
        """Clears the model's gradients and FSDP2's."""
        self._replica.clear_gradients()
        for shard in self._shards:
            shard.clear_gradients()

    def sum_gradients(self, optimizers: tuple[int, ...], factor: float) -> tuple[dict[int, Tensor], float]:
        """The gradients of this worker's pieces, times `factor`, and the squared norm of the whole."""
        parameters = self._replica.inventory.parameters
        padded = set[Tensor]()
        for shard in self._shards:
            padded.update(shard.padded)
            for parameter, gradient in shard.take_gradients():
                parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        self._replica.rates()
        own = self._replica.gradients(optimizers)
        flags = torch.zeros(len(parameters), dtype=torch.uint8)
        used = [index for index, gradient in own.items() if parameters[index] not in padded or gradient.any()]
        flags[used] = torch.tensor([_SPARSE if own[index].is_sparse else _DENSE for index in used], dtype=torch.uint8)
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
        squares = torch.tensor(rules.squared_norm(firsts), dtype=torch.float64)
        dist.all_reduce(squares)
        return gradients, float(squares)

    def after_update(self) -> None:
        """Makes sure that FSDP2 has the weights that the optimizer has just written."""
        for shard in self._shards:
            shard.take_weights()

    def _sites(self, peers: dict[Axis, Peers]) -> dict[Tensor, ParameterSite]:
        """For the parameters that are not whole on this worker's device, and so need a guard."""
        inventory = self._replica.inventory
        sites = dict[Tensor, ParameterSite]()
        for parameter, entry, ownership in zip(inventory.parameters, inventory.entries, self.ownerships, strict=False):
            box = ownership.box(self._cell)
            if box is None or ownership.sharded or ownership.axis is not None or parameter.device != self._world.device:
                sites[parameter] = ParameterSite(entry.name, entry.shape, box, partial(self._whole, ownership, peers))
        return sites

    def _whole(self, ownership: Ownership, peers: dict[Axis, Peers], piece: Tensor) -> Tensor:
        grid = self._layout.grid
        piece = piece.to(self._world.device)
        if ownership.sharded:
            boxes = (ownership.box(self._cell._replace(replica=replica)) for replica in range(grid.replicas))
            piece = peers["replica"].gather(piece, [box[0].stop - box[0].start for box in boxes if box])
        if (axis := ownership.axis) is not None:
            piece = peers["part"].gather(piece.movedim(axis, 0), widths(ownership.shape[axis], grid.parts))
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

    def _shard(
        self, chosen: Named, taken: set[Tensor], lines: list[tuple[int, ...]], barrier: Callable[[], None]
    ) -> None:
        if not chosen:
            return
        world = self._world
        index_of = self._replica.inventory.index_of
        world.groups.make_subgroups(lines, "shards")
        group = world.groups.subgroup(next(line for line in lines if world.rank in line), "shards")
        mesh = DeviceMesh.from_group(group, world.device.type)
        for name, module in chosen.items():
            boxes = {
                p: self.ownerships[index_of[id(p)]].box(self._cell, False) for p in module.parameters() if p in taken
            }
            shapes: dict[Tensor, tuple[int, ...]] = {
                p: tuple(part.stop - part.start for part in box) for p, box in boxes.items() if box
            }
            if shapes and self._runs_here(name):
                self._shards.append(ShardedModule(module, shapes, mesh, self._layout.offload, barrier, self._overrides))
                self._shards[-1].take_weights()

    def _runs_here(self, name: str) -> bool:
        cuts = self.cuts
        stage = self._cell.stage
        if cuts is None:
            return True
        blocks = {name, *modules.parents(name)}
        is_called = any(cuts.calls[number] in blocks for number in cuts.calls_of(stage))
        return is_called or any(cuts.block_stages.get(block) == stage for block in blocks)


def _as_kind(gradient: Tensor | None, parameter: Tensor, kind: int) -> Tensor:
    if kind == _DENSE:
        return torch.zeros_like(parameter) if gradient is None else gradient.to_dense().contiguous()
    if gradient is not None:
        return gradient
    no_rows = torch.empty(1, 0, dtype=torch.int64, device=parameter.device)
    return rules.sparse(no_rows, parameter.new_empty(0, *parameter.shape[1:]), parameter.shape)
