"""A table in a checkpoint: files of touched rows, each written and read by itself."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
import xxhash
from safetensors.torch import load_file, save
from torch import Tensor, nn

from paceline.checkpoint.checksum import check, verified
from paceline.storage.folder import Folder
from paceline.storage.manifest import File, Manifest, table_files
from paceline.tensors.naming import own_name
from paceline.tensors.row_sums import Integers
from paceline.tensors.tables.rows import RowBlock, Rows, RowsWithCounts, Spec
from paceline.tensors.tables.table import Table

_TAG = "paceline.table"
Files = dict[str, File]


class Storable(RowsWithCounts):
    """Rows that `store_tables` need not read in order to save them: those on servers, or already in files."""

    @abstractmethod
    def save_to(self, folder: Folder, prefix: str, since: int | None = None) -> Files:
        """Puts the rows, or their `changes`, into files of `folder` whose names start with `prefix`."""


class TableLayer(NamedTuple):
    """A table's files in one checkpoint: all its rows, or in a delta the changes."""

    folder: Folder
    files: Files

    def blocks(self) -> Iterator[RowBlock]:
        """One for each file, in the order of writing."""
        for name, file in self.files.items():
            with verified(self.folder, name, file) as path:
                tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
            yield RowBlock(tensors.pop("ids"), tensors.pop("values"), tensors)


class FileRows(Storable):
    """A table's rows in a checkpoint's files. Each file is checked and read only when it is needed."""

    def __init__(self, spec: Spec, steps: int, touched: int, layers: list[TableLayer]) -> None:
        super().__init__(spec, steps, touched)
        self.layers = layers
        """The whole table, and then any deltas in order."""

    @property
    def folder(self) -> Folder:
        """The checkpoint's own."""
        return self.layers[-1].folder

    @property
    def files(self) -> Files:
        """Those in that folder."""
        return self.layers[-1].files

    def blocks(self) -> Iterator[RowBlock]:
        """It goes from the newest layer back, and passes over each id that a newer one had."""
        newer = dict.fromkeys((False, True), np.empty(0, np.int64))  # Of rows, and of counts.
        for layer in reversed(self.layers):
            seen = {kind: [ids] for kind, ids in newer.items()}
            for block in layer.blocks():
                if layer is not self.layers[0]:
                    seen[block.is_of_counts].append(block.ids.numpy())
                if not block.is_of_removals and len((rest := _without(block, newer[block.is_of_counts])).ids):
                    yield rest
            newer = {kind: np.unique(np.concatenate(some)) for kind, some in seen.items()}

    def verify(self) -> None:
        """Raises `Damaged` unless every file matches its checksum."""
        for folder, files in self.layers:
            for name, file in files.items():
                check(folder, name, file)

    def save_to(self, folder: Folder, prefix: str, since: int | None = None) -> Files:
        """Makes hard links where it can, since the files never change, and otherwise copies them."""
        assert since is None
        if len(self.layers) > 1:
            return write_pieces(self.blocks(), folder, f"{prefix}-0")
        source, files = self.layers[0].folder, {}
        for number, (old, file) in enumerate(self.files.items()):
            name = _name(f"{prefix}-0", number)
            files[name] = file
            if folder.is_local and source.is_local:
                with suppress(OSError):
                    os.link(source.path(old), folder.path(name))
                    continue
            with verified(source, old, file) as path:
                folder.replace(name, path.read_bytes())
        return files


def write_pieces(pieces: Iterable[RowBlock], folder: Folder, prefix: str) -> Files:
    """Writes one numbered file for each piece, and returns their sizes and checksums by name."""
    files = {}
    for number, piece in enumerate(pieces):
        data = save({"ids": piece.ids, "values": piece.values.contiguous()} | piece.state)
        folder.replace(_name(prefix, number), data)
        files[_name(prefix, number)] = File(len(data), xxhash.xxh3_128_hexdigest(data))
    return files


def weights_of(model: nn.Module) -> dict[str, Any]:
    """The model's state dict, with even a small table as `Rows`, so that only touched rows are saved."""
    tables = {id(module.weight): module.present_rows() for module in model.modules() if isinstance(module, Table)}
    weights = {own_name(name): tables.get(id(v), v) for name, v in model.state_dict(keep_vars=True).items()}
    return {name: value.detach() if isinstance(value, Tensor) else value for name, value in weights.items()}


def snapshots_of(weights: Mapping[str, Any]) -> dict[str, Rows]:
    """Of the tables among `weights`; for one that has several names, the same under each."""
    tables = {name: rows for name, rows in weights.items() if isinstance(rows, Rows)}
    snapshots = {key: rows.frozen() for key, rows in {id(rows): rows for rows in tables.values()}.items()}
    return {name: snapshots[id(rows)] for name, rows in tables.items()}


def store_tables(snapshots: Mapping[str, Rows], folder: Folder, earlier: Mapping[str, int]) -> dict[str, FileRows]:
    """Writes each table once: all its rows, or if `earlier` has a step for it, their changes since."""
    stored: dict[int, FileRows] = {}
    for name, rows in snapshots.items():
        if id(rows) not in stored:
            prefix, since = f"table-{len(stored)}", earlier.get(name)
            if isinstance(rows, Storable):
                files = rows.save_to(folder, prefix, since)
            else:
                files = write_pieces(rows.blocks() if since is None else rows.changes(since), folder, f"{prefix}-0")
            stored[id(rows)] = FileRows(rows.spec, rows.steps, rows.touched, [TableLayer(folder, files)])
    return {name: stored[id(rows)] for name, rows in snapshots.items()}


def describe(tables: Mapping[str, FileRows]) -> dict[str, Any]:
    """The plain data that takes the place of each of `store_tables` in the weights file."""
    numbers = {key: number for number, key in enumerate(dict.fromkeys(map(id, tables.values())))}
    return {
        name: {
            _TAG: msgspec.to_builtins(rows.spec),
            "steps": rows.steps,
            "touched": rows.touched,
            "files": list(rows.files),
            "number": numbers[id(rows)],
        }
        for name, rows in tables.items()
    }


def rows_from_description(value: Any, folder: Folder, files: Files, followed: list[tuple[Folder, Manifest]]) -> Any:
    """The table if `value` came from `describe`, else `value`. It may name only the manifest's `files`."""
    if not (isinstance(value, dict) and _TAG in value):
        return value
    layers = [
        TableLayer(where, table_files(manifest.files, f"table-{value['number']}")) for where, manifest in followed
    ]
    layers.append(TableLayer(folder, {name: files[name] for name in value["files"]}))
    return FileRows(msgspec.convert(value[_TAG], Spec), value["steps"], value["touched"], layers)


def _without(block: RowBlock, ids: Integers) -> RowBlock:
    """`ids` are sorted."""
    if not len(ids):
        return block
    own = block.ids.numpy()
    return block.only(torch.from_numpy(ids[ids.searchsorted(own).clip(max=len(ids) - 1)] != own))


def _name(prefix: str, number: int) -> str:
    return f"{prefix}-{number}.safetensors"
