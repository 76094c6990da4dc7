"""Names examples by what the user can look up: the data set's indices, a ready batch, or records of a file."""

from dataclasses import dataclass
from typing import Any

_SHOWN = 3
_LONGEST_KEY, _LONGEST_FILE = 60, 200


@dataclass(frozen=True)
class Examples:
    """Some examples of one epoch. A source gives `indices`, a `batch` or a `file`. Every number counts from 0."""

    epoch: int
    indices: tuple[Any, ...] = ()
    """What the data set is indexed with: numbers, or a sampler's own keys."""
    batch: int | None = None
    """The number of a ready batch."""
    file: str | None = None
    rows: range | None = None
    """Of the ready batch, or the records of the file. None for all of them, or if they are not known."""
    count: int | None = None
    """How many of `rows` are meant, where a shuffle buffer has picked among them."""

    def __str__(self) -> str:
        if self.file is not None:
            return f"{self._rows('record')}{_short(self.file, _LONGEST_FILE)} in epoch {self.epoch}"
        if self.batch is not None:
            return f"{self._rows('row')}batch {self.batch} of epoch {self.epoch}"
        names = [_short(repr(index), _LONGEST_KEY) for index in self.indices[: _SHOWN + 1]]
        if len(self.indices) > len(names):
            names[-1] = f"{len(self.indices) - _SHOWN} more"
        if len(names) > 1:
            return f"examples {', '.join(names[:-1])} and {names[-1]} of epoch {self.epoch}"
        return f"{f'example {names[0]}' if names else 'no examples'} of epoch {self.epoch}"

    def to_dict(self) -> dict[str, Any]:
        """Plain data, with every index. `stop` is the number after the last row or record."""
        if self.file is None and self.batch is None:
            return {"epoch": self.epoch, "indices": [_plain(index) for index in self.indices]}
        start, stop = (None, None) if self.rows is None else (self.rows.start, self.rows.stop)
        fields = {"batch": self.batch, "file": self.file, "start": start, "stop": stop, "count": self.count}
        return {"epoch": self.epoch} | {name: value for name, value in fields.items() if value is not None}

    def _rows(self, word: str) -> str:
        rows = self.rows
        if rows is None:
            return ""
        if len(rows) < 2:
            return f"{word} {rows.start} of " if rows else f"no {word}s of "
        return f"{'' if self.count is None else f'{self.count} of the '}{word}s {rows.start} to {rows[-1]} of "


def _short(text: str, most: int) -> str:
    """Its end, which is what tells paths apart."""
    return text if len(text) <= most else f"...{text[3 - most :]}"


def _plain(key: Any) -> Any:
    if isinstance(key, tuple):
        return [_plain(part) for part in key]
    key = key.tolist() if hasattr(key, "tolist") else key
    return key if isinstance(key, int | float | str | list | None) else str(key)
