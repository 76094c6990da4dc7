"""What an entry's rounds came to, as figures, and as a file that a later run can take up."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from benchmarks.link.recipes import RECIPES, TARGET, Recipe
from benchmarks.link.snapshots import Point


@dataclass
class Result:
    recipe: Recipe
    """With the cap that it ran under."""
    rounds: list[list[Point]] = field(default_factory=list)

    @property
    def ends(self) -> list[Point]:
        """Each round's last snapshot. Where the cap came first, its time and bytes are lower bounds."""
        return [points[-1] for points in self.rounds if points]

    @property
    def misses(self) -> int:
        return len(self.rounds) - sum(point.accuracy >= TARGET for point in self.ends)

    def figures(self, name: str) -> list[float]:
        return [getattr(point, name) for point in self.ends]

    def save(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.json").write_bytes(msgspec.json.encode(self))


def saved(folder: Path) -> dict[str, Result]:
    paths = {name: folder / f"{name}.json" for name in RECIPES}
    return {name: msgspec.json.decode(path.read_bytes(), type=Result) for name, path in paths.items() if path.exists()}
