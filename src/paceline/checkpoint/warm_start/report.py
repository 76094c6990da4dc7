"""What a warm start loaded and what it did not, as data and as text."""

from collections.abc import Iterable
from dataclasses import dataclass, field

_SHOWN = 12


@dataclass
class Report:
    """What `WarmStart.apply` prints and returns: what became of each tensor of the model and of the source."""

    source: str
    loaded: dict[str, str] = field(default_factory=dict)
    """For each of the model's names that was loaded, the name in the source."""
    notes: dict[str, str] = field(default_factory=dict)
    """What was done to some of those on the way."""
    missing: list[str] = field(default_factory=list)
    """Wanted, but not in the source. They keep their values."""
    excluded: list[str] = field(default_factory=list)
    """Not wanted. They keep their values."""
    unused: list[str] = field(default_factory=list)
    """The source's tensors that the model took nothing from."""

    def __str__(self) -> str:
        total = len(self.loaded) + len(self.missing) + len(self.excluded)
        lines = [f"warm start from {self.source}: loaded {len(self.loaded)} of {total} tensors"]
        for heading, names in (
            ("loaded", [self._describe(name) for name in self.loaded]),
            ("fresh, not in the source", self.missing),
            ("fresh, not included", self.excluded),
            ("unused in the source", self.unused),
        ):
            if names:
                lines.append(f"  {heading}: {listing(names)}")
        return "\n".join(lines)

    def _describe(self, name: str) -> str:
        old, note = self.loaded[name], self.notes.get(name)
        return name + (f" <- {old}" if old != name else "") + (f" ({note})" if note else "")


def listing(names: Iterable[str]) -> str:
    """The names, or the first of them and a count where there are many."""
    names = list(names)
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more or "nothing"
