"""Keeps the servers' tables for a worker, which has no room for them: in a folder, or in memory if they are few."""

import warnings
from contextlib import suppress
from typing import Any

import msgspec

from paceline.checkpoint.tables import snapshots_of, store_tables
from paceline.errors import PacelineWarning
from paceline.protocol.exceptions import Unavailable
from paceline.storage.folder import Folder, attempt
from paceline.storage.manifest import CHECKPOINTS, new_name
from paceline.tensors.replica import SharedState
from paceline.tensors.tables.open_store import store_for
from paceline.tensors.tables.rows import SMALL, RowBlock, Rows, RowsLost, Spec


class TableFiles:
    """The folder has no manifest, so it is no checkpoint. If its worker dies, it is swept up as abandoned."""

    def __init__(self) -> None:
        self._folder: Folder | None = None

    def keep(self, shared: SharedState, directory: str, step: int) -> None:
        """Puts files in the place of the snapshots in `shared`."""
        if not any(isinstance(value, Rows) for value in shared.weights.values()):
            return
        folder = Folder.at(directory) / CHECKPOINTS / new_name(step)
        try:
            with attempt(f"write the tables to {folder.url}"):
                folder.create()
                shared.weights |= store_tables(snapshots_of(shared.weights), folder, {})
        except RowsLost:
            _remove(folder)
            raise Unavailable from None
        self.release()
        self._folder = folder

    def release(self) -> None:
        """Deletes the files."""
        if self._folder:
            _remove(self._folder)
        self._folder = None


def as_data(weights: dict[str, Any], warn: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors, and the tables that are small enough to send, for a session that has no directory."""
    tables, read = {}, {}
    for name, rows in weights.items():
        if not isinstance(rows, Rows):
            continue
        if 4 * rows.touched * rows.spec.width <= SMALL:
            if id(rows) not in read:
                read[id(rows)] = (msgspec.to_builtins(rows.spec), rows.steps, list(map(tuple, rows.blocks())))
            tables[name] = read[id(rows)]
        elif warn:
            warnings.warn(
                f"The {rows.touched:,} trained rows of {name} are too many to bring back from the servers, and end "
                "with this Session. Give it a `directory` to keep them.",
                PacelineWarning,
                stacklevel=2,
            )
    return {name: value for name, value in weights.items() if not isinstance(value, Rows)}, tables


def from_data(tables: dict[str, Any]) -> dict[str, Any]:
    """The tables that `as_data` gave, as rows in memory."""
    stores = {}
    for name, (spec, steps, pieces) in tables.items():
        stores[name] = store_for(msgspec.convert(spec, Spec), steps)
        for piece in pieces:
            stores[name].write(RowBlock(*piece))
    return stores


def _remove(folder: Folder) -> None:
    with suppress(Exception):  # What stays is swept up later.
        folder.remove()
