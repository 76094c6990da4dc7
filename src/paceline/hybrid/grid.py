"""Arranges the workers as stages, replicas and split groups."""

from dataclasses import dataclass
from itertools import product
from typing import Literal, NamedTuple

from paceline.errors import UsageError

Axis = Literal["stage", "replica", "part"]


class Cell(NamedTuple):
    """A worker's position in the `Grid`. `part` is its position within its split group."""

    stage: int
    replica: int
    part: int


@dataclass(frozen=True)
class Grid:
    """How many stages, replicas and parts a layout has, and which rank is where.

    Workers that communicate most have neighbouring ranks, and so tend to share a host.
    """

    stages: int
    replicas: int
    parts: int

    @classmethod
    def of(cls, workers: int, stages: int, splits: bool, split_size: int | None) -> "Grid":
        """Gives stages and splits their workers, and makes replicas of the rest. Raises if that does not divide."""
        parts = (split_size or max(workers // stages, 2)) if splits else 1
        if workers % (stages * parts):
            asked = " and ".join([f"{stages} stages"] * (stages > 1) + [f"a {parts}-way split"] * (parts > 1))
            raise UsageError(
                f"{workers} workers cannot be arranged as {asked}. Use a multiple of {stages * parts} workers, "
                f"or one of these layouts: {'; '.join(_layouts(workers, stages > 1, splits))}."
            )
        return cls(stages, workers // (stages * parts), parts)

    @property
    def cells(self) -> list[Cell]:
        """Every worker's position, by rank."""
        return [Cell(*cell) for cell in product(range(self.stages), range(self.replicas), range(self.parts))]

    def rank(self, cell: Cell) -> int:
        """The worker at a position."""
        return (cell.stage * self.replicas + cell.replica) * self.parts + cell.part

    def lines(self, *axes: Axis) -> list[tuple[int, ...]]:
        """The sets of ranks that differ along these axes alone."""
        lines: dict[Cell, list[int]] = {}
        for rank, cell in enumerate(self.cells):
            lines.setdefault(cell._replace(**dict.fromkeys(axes, 0)), []).append(rank)
        return [tuple(line) for line in lines.values()]

    def line(self, axis: Axis, rank: int) -> tuple[int, ...]:
        """The one of `lines` that has `rank` in it."""
        return next(line for line in self.lines(axis) if rank in line)


def _layouts(workers: int, staged: bool, splits: bool) -> list[str]:
    divisors = [number for number in range(1, workers + 1) if workers % number == 0]
    return [
        ", ".join([f"stages={stages}"] * staged + [f"split_size={parts}"] * splits)
        for stages, parts in product(divisors if staged else [1], divisors if splits else [1])
        if stages * parts > 1 and workers % (stages * parts) == 0
    ][:12]
