"""Decides, from the names in a `Hybrid`, which worker holds which piece of each parameter."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn, optim

from paceline.checkpoint.pieces import Box
from paceline.errors import PacelineWarning, UsageError
from paceline.hybrid import modules, split
from paceline.hybrid.compiled import is_compiled
from paceline.hybrid.cuts import Cuts
from paceline.hybrid.exchanges import starts, widths
from paceline.hybrid.grid import Grid
from paceline.hybrid.modules import Named
from paceline.tensors.optimizers import check_runs_in_parts, is_elementwise

Patterns = tuple[object, ...]


class HybridOptions(Protocol):
    """The fields of `paceline.Hybrid`, which documents them and which this package cannot import."""

    @property
    def stages(self) -> int | Patterns:
        """How many pipeline stages there are, or the modules at which they start."""

    @property
    def split(self) -> Patterns:
        """The modules whose layers are cut across a split group."""

    @property
    def split_size(self) -> int | None:
        """The workers in a split group."""

    @property
    def shard(self) -> bool | Patterns:
        """The modules that are sharded across replicas; True for every block."""

    @property
    def shard_size(self) -> int | None:
        """The workers that share one copy of the weights."""

    @property
    def recompute(self) -> bool | Patterns:
        """The modules with activation checkpointing; True for every block."""

    @property
    def offload(self) -> bool:
        """Whether weights stay on the CPU between passes."""

    @property
    def schedule(self) -> str:
        """The pipeline's schedule: 1f1b or gpipe."""

    def cuts(self, workers: int) -> bool:
        """Whether the model is cut or offloaded at all, with this many workers."""


@dataclass(frozen=True)
class Ownership:
    """Which workers hold which piece of one parameter.

    It is on `stages`. Within a split group it is cut along `axis`, or only the part `owner` has it. If it is
    `sharded`, its rows are also cut across the shards. Every replica group has all pieces.
    """

    grid: Grid
    shape: tuple[int, ...]
    stages: frozenset[int]
    axis: int | None = None
    owner: int | None = None
    sharded: bool = False

    def box(self, rank: int, sharded: bool = True) -> Box | None:
        """The slices of the parameter that a worker holds, or None. With `sharded=False`, those before sharding."""
        cell = self.grid.cell(rank)
        if cell.stage not in self.stages or self.owner not in (None, cell.part):
            return None
        box = [slice(0, size) for size in self.shape]
        if self.axis is not None:
            sizes = widths(self.shape[self.axis], self.grid.parts)
            first = starts(sizes)[cell.part]
            box[self.axis] = slice(first, first + sizes[cell.part])
        if self.sharded and sharded:  # As torch.chunk cuts.
            rows = range(box[0].start, box[0].stop)
            each = -(-len(rows) // self.grid.shards)
            box[0] = slice(*(min(rows.start + each * (cell.shard + end), rows.stop) for end in (0, 1)))
        return tuple(box)

    def holders(self, ranks: Iterable[int]) -> list[tuple[int, ...]]:
        """The sets of these ranks that hold one and the same piece."""
        found: dict[tuple[int, int], list[int]] = {}
        for rank in ranks:
            if self.box(rank) is not None:
                cell = self.grid.cell(rank)
                found.setdefault((cell.part * (self.axis is not None), cell.shard * self.sharded), []).append(rank)
        return [tuple(some) for some in found.values()]

    def boxes(self, ranks: Iterable[int], once: bool = True) -> dict[int, Box]:
        """The pieces that these ranks hold; with `once`, only one rank for each."""
        return {rank: self.box(rank) or () for some in self.holders(ranks) for rank in (some[:1] if once else some)}

    def locations(self, ranks: Sequence[int]) -> list[str]:
        """Its holders among these and their pieces, in words."""
        boxes = {rank: box for rank in ranks if (box := self.box(rank)) is not None}
        if self.axis is None and not self.sharded:
            return ["every worker"] if len(boxes) == len(ranks) > 1 else [f"worker {rank}" for rank in boxes]
        return [
            f"worker {rank} (rows {box[0].start}:{box[0].stop}"
            + (f", columns {box[1].start}:{box[1].stop})" if self.axis else ")")
            for rank, box in boxes.items()
        ]


class Layout:
    """The grid, and which modules are split, sharded, recomputed or offloaded. Every worker computes the same.

    It refuses what it can without a batch. Names are checked for one worker too, as the script is the same.
    """

    def __init__(
        self, options: HybridOptions, model: nn.Module, optimizers: Sequence[optim.Optimizer], workers: int
    ) -> None:
        self.model = model
        self.schedule = options.schedule
        self.offload = options.offload
        if options.cuts(workers) and is_compiled(model):
            raise UsageError(
                "Hybrid cannot cut a model that torch.compile has wrapped as a whole. Pass the plain model, and "
                "compile its blocks: `for block in model.layers: block.compile()`."
            )
        compiled = modules.compiled_parts(model)
        chosen = modules.matching(model, options.split, "split")
        self.stages = options.stages if isinstance(options.stages, int) else _starts(model, options.stages)
        count = self.stages if isinstance(self.stages, int) else len(self.stages) + 1
        self.grid = Grid(1, 1, 1)
        if workers > 1:
            self.grid = Grid.of(
                workers, count, bool(chosen), options.split_size, bool(options.shard), options.shard_size
            )
        self.splits = split.plan(model, chosen, self.grid.parts) if self.grid.parts > 1 else split.Splits()
        self._split_names = list(chosen)
        named = {
            option: modules.widened(modules.callable_parts(modules.matching(model, patterns, option)), compiled)
            for option in ("shard", "recompute")
            if isinstance(patterns := getattr(options, option), tuple) and patterns
        }
        whole = {*self.splits.whole, *compiled, *(name for some in named.values() for name in some)}
        self.blocks = modules.blocks(model, whole, self._opened(whole))
        weighted = {name: module for name, module in self.blocks.items() if modules.has_weights(module)}
        self.recomputed = named.get("recompute", weighted if options.recompute else {})
        self.sharded = named.get("shard", weighted if options.shard else {}) if self.grid.shards > 1 else {}
        self.offloaded = self._outside(self.sharded, weighted) if options.offload else {}
        """What is kept on the CPU without being sharded."""
        self.in_shards = self._only_in(self.sharded)
        self.in_offloaded = self._only_in(self.offloaded)
        if self.grid.stages > 1 and not modules.is_called(model):
            raise UsageError(
                "The model cannot be cut into stages, as it has no forward method. Use `shard` or `split`."
            )
        if len(weighted) < self.grid.stages > 1:
            raise UsageError(
                f"The model cannot be cut into {self.grid.stages} stages, as its only blocks with weights are: "
                f"{', '.join(weighted) or 'none'}. Use fewer, name modules inside a block as `stages`, or use `shard`."
            )
        if options.shard and self.grid.shards == 1 < self.grid.size:
            text = f"Nothing is sharded, as stages and splits take all {self.grid.size} workers"
            text += " of shard_size. Double it." if options.shard_size else ". Use twice as many."
            warnings.warn(text, PacelineWarning, stacklevel=5)
        self._check_optimizers(optimizers)
        for optimizer in optimizers if workers > 1 and options.cuts(workers) else ():
            check_runs_in_parts(optimizer, has_replicas=workers > self.grid.stages)

    def ownership(self, parameter: Tensor, shape: tuple[int, ...], cuts: Cuts | None) -> Ownership:
        """Who holds a parameter, whose whole has this shape."""
        stages = cuts.parameter_stages[parameter] if cuts else frozenset([0])
        axis, owner = self.splits.axes.get(parameter), self.splits.owners.get(parameter)
        return Ownership(self.grid, shape, stages, axis, owner, parameter in self.in_shards)

    def draw(self, cuts: Cuts | None, ranks: Sequence[int]) -> str:
        """A table of these workers by stage and replica group, for `session.placement()`."""
        grid = self.grid
        replicas = list(dict.fromkeys(map(grid.group_of, ranks)))
        rows = [["", *(f"replica {group[0] // grid.size}" for group in replicas), ""]]
        for stage in range(grid.stages):
            groups = (
                "] [".join(
                    " | ".join(f"worker {rank}" for rank in line)
                    for line in grid.lines(group, "part")
                    if grid.cell(line[0]).stage == stage
                )
                for group in replicas
            )
            span = "cut at the first batch" * (grid.stages > 1)
            if cuts:
                calls = cuts.calls_of(stage)
                span = " .. ".join(dict.fromkeys([cuts.calls[calls[0]], cuts.calls[calls[-1]]]))
            rows.append([f"stage {stage}", *(f"[{group}]" for group in groups), span])
        sizes = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, sizes)).rstrip() for row in rows]
        notes = {
            "split inside each [ ]": self._split_names * (grid.parts > 1),
            "sharded along each row of a replica": list(self.sharded),
            "recomputed": list(self.recomputed),
            "kept on the CPU": list(self.sharded | self.offloaded) * self.offload,
        }
        return "\n".join(lines + [f"{what}: {_few(names)}" for what, names in notes.items() if names])

    def _opened(self, whole: set[str]) -> set[str]:
        opened = (
            {parent for name in self.stages for parent in modules.parents(name)}
            if isinstance(self.stages, list)
            else set()
        )
        if self.grid.stages > 1 and (clash := sorted(whole & opened) + [""] * ("" in whole)):
            raise UsageError(
                f"A stage would start inside {clash[0] or 'the model'}, which has to stay whole, as it is sharded, "
                "recomputed, compiled or calls split experts. Do that to the modules inside it instead, or start the "
                "stage elsewhere."
            )
        return opened - whole

    def _outside(self, taken: Named, blocks: Named) -> Named:
        return {
            name: module
            for name, module in blocks.items()
            if not any(other == name or name in modules.parents(other) for other in taken)
        }

    def _only_in(self, chosen: Named) -> set[Tensor]:
        """The parameters that can be sharded. One that is also tied to another module has to stay whole."""
        inside = {inner for module in chosen.values() for inner in module.modules()}
        takes: dict[Tensor, bool] = {}
        for module in self.model.modules():
            is_dense = getattr(module, "sparse", False) is not True
            for parameter in module.parameters(recurse=False):
                is_shardable = module in inside and is_dense and parameter.dim() > 0 and parameter.is_floating_point()
                # A hook expects the gradient of the whole parameter.
                is_shardable &= not parameter._backward_hooks  # noqa: SLF001
                takes[parameter] = takes.get(parameter, True) and is_shardable
        return {parameter for parameter, is_shardable in takes.items() if is_shardable}

    def _check_optimizers(self, optimizers: Sequence[optim.Optimizer]) -> None:
        cut = self.in_shards | self.splits.axes.keys()
        for optimizer in (optimizer for optimizer in optimizers if not is_elementwise(optimizer)):
            own = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            for name, parameter in self.model.named_parameters():
                if parameter in own and parameter in cut:
                    raise UsageError(
                        f"{type(optimizer).__name__} may need the whole of {name}, of which each worker has a piece. "
                        "Use `stages`, which cuts no tensor; or, if it treats each element alone, set "
                        "`is_elementwise = True` on it."
                    )


def _starts(model: nn.Module, patterns: Patterns) -> list[str]:
    return list(dict.fromkeys(name for one in patterns for name in modules.matching(model, [one], "stages")))


def _few(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 4 else [*names[:2], "..", f"{names[-1]} ({len(names)} modules)"])
