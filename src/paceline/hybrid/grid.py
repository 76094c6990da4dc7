"""Arranges the workers as replica groups, and each of those as stages, shards and split groups."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import Literal, NamedTuple

from paceline.errors import UsageError

Axis = Literal["stage", "shard", "part"]


class Cell(NamedTuple):
    """A worker's position in its replica group. `part` is its position within its split group."""

    stage: int
    shard: int
    part: int


@dataclass(frozen=True)
class Grid:
    """How many stages, shards and parts one copy of the model has, and which rank is where.

    A replica group has consecutive ranks, and in it those that communicate most are neighbours. So they tend to share
    a host.
    """

    stages: int
    shards: int
    parts: int

    @classmethod
    def of(
        cls, workers: int, stages: int, splits: bool, split_size: int | None, shards: bool, shard_size: int | None
    ) -> "Grid":
        """Gives stages and splits their workers. The rest shard or replicate. Raises if that does not divide."""
        if shard_size and workers % shard_size:
            sizes = ", ".join(str(size) for size in _divisors(workers)[1:13])
            raise UsageError(
                f"{workers} workers cannot form groups of shard_size={shard_size}. Use a multiple of {shard_size} "
                f"workers, or a shard_size of {sizes}."
            )
        size = shard_size or workers
        parts = (split_size or max(size // stages, 2)) if splits else 1
        asked = " and ".join([f"{stages} stages"] * (stages > 1) + [f"a {parts}-way split"] * (parts > 1))
        if shard_size and size % (stages * parts):
            raise UsageError(
                f"shard_size={shard_size} counts all workers that share one copy of the model, and those cannot be "
                f"arranged as {asked}. Use a multiple of {stages * parts}."
            )
        if size % (stages * parts):
            raise UsageError(
                f"{workers} workers cannot be arranged as {asked}. Use a multiple of {stages * parts} workers, "
                f"or one of these layouts: {'; '.join(_layouts(workers, stages > 1, splits))}."
            )
        return cls(stages, size // (stages * parts) if shards else 1, parts)

    @property
    def size(self) -> int:
        """The workers of one replica group."""
        return self.stages * self.shards * self.parts

    def cell(self, rank: int) -> Cell:
        """Workers of different replica groups that have the same one are twins: they hold the same pieces."""
        stage, rest = divmod(rank % self.size, self.shards * self.parts)
        return Cell(stage, *divmod(rest, self.parts))

    def group_of(self, rank: int) -> range:
        """The ranks of this one's replica group."""
        first = rank - rank % self.size
        return range(first, first + self.size)

    def lines(self, ranks: Iterable[int], *axes: Axis) -> list[tuple[int, ...]]:
        """Those sets of `ranks` that are in one replica group, and differ along these axes alone."""
        lines: dict[tuple[int, Cell], list[int]] = {}
        for rank in ranks:
            lines.setdefault((rank // self.size, self.cell(rank)._replace(**dict.fromkeys(axes, 0))), []).append(rank)
        return [tuple(line) for line in lines.values()]

    def line(self, rank: int, *axes: Axis) -> tuple[int, ...]:
        """The one of `lines` that has `rank` in it."""
        return next(line for line in self.lines(self.group_of(rank), *axes) if rank in line)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _layouts(workers: int, staged: bool, splits: bool) -> list[str]:
    divisors = _divisors(workers)
    return [
        ", ".join([f"stages={stages}"] * staged + [f"split_size={parts}"] * splits)
        for stages, parts in product(divisors if staged else [1], divisors if splits else [1])
        if stages * parts > 1 and workers % (stages * parts) == 0
    ][:12]
