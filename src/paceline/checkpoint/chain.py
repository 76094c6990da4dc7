"""Decides whether a checkpoint is whole, or a delta of the one that the same writer saved before."""

from collections.abc import Mapping

from paceline.storage.folder import Folder
from paceline.storage.manifest import Damaged, read_manifest
from paceline.tensors.tables.rows import Lineage, Rows


class Chain:
    """A whole checkpoint and up to so many `deltas` after it. `write` asks it about each new checkpoint."""

    def __init__(self, deltas: int) -> None:
        self._deltas = deltas
        self._names: list[str] = []
        self._tables: dict[str, tuple[Lineage | None, int]] = {}
        """With the steps that each had in the latest checkpoint."""

    def extend(self, folder: Folder, name: str, snapshots: Mapping[str, Rows]) -> tuple[list[str], dict[str, int]]:
        """The checkpoints that this one follows, and each table's steps in the last of them. Empty for a whole one."""
        names, tables = self._names, self._tables
        is_delta = (
            bool(tables)
            and len(names) <= self._deltas
            and list(tables) == list(snapshots)
            and all(snapshots[key].has_changes_since(*earlier) for key, earlier in tables.items())
            and all(_is_published(folder.sibling(earlier)) for earlier in names)  # A save may have failed.
        )
        self._names = [*names, name] if is_delta else [name]
        self._tables = {key: (rows.lineage, rows.steps) for key, rows in snapshots.items()}
        return (names, {key: steps for key, (_, steps) in tables.items()}) if is_delta else ([], {})


def _is_published(folder: Folder) -> bool:
    try:
        return read_manifest(folder) is not None
    except Damaged:
        return False
