"""A table in a checkpoint: files of touched rows, each written and read by itself."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec
import xxhash
from safetensors.torch import load_file, save
from torch import Tensor, nn

from paceline.checkpoint.checksum import check, verified
from paceline.storage.folder import Folder
from paceline.storage.manifest import File
from paceline.tensors.naming import own_name
from paceline.tensors.tables.rows import RowBlock, Rows, RowsWithCounts, Spec
from paceline.tensors.tables.table import Table

_TAG = "paceline.table"
Files = dict[str, File]


class Storable(RowsWithCounts):
    """Rows that `store_tables` need not read in order to save them: those on servers, or already in files."""

    @abstractmethod
    def save_to(self, folder: Folder, prefix: str) -> Files:
        """Puts the rows into `folder`, in files whose names start with `prefix`, and returns those files."""


class FileRows(Storable):
    """A table's rows in a checkpoint's files. Each file is checked and read only when it is needed."""

    def __init__(self, spec: Spec, steps: int, touched: int, folder: Folder, files: Files) -> None:
        super().__init__(spec, steps, touched)
        self.folder = folder
        self.files = files

    def blocks(self) -> Iterator[RowBlock]:
        for name, file in self.files.items():
            with verified(self.folder, name, file) as path:
                tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
            yield RowBlock(tensors.pop("ids"), tensors.pop("values"), tensors)

    def verify(self) -> None:
        """Raises `Damaged` unless every file matches its checksum."""
        for name, file in self.files.items():
            check(self.folder, name, file)

    def save_to(self, folder: Folder, prefix: str) -> Files:
        """Makes hard links where it can, since the files never change, and otherwise copies them."""
        files = {}
        for number, (old, file) in enumerate(self.files.items()):
            name = _name(f"{prefix}-0", number)
            files[name] = file
            if folder.is_local and self.folder.is_local:
                with suppress(OSError):
                    os.link(self.folder.path(old), folder.path(name))
                    continue
            with verified(self.folder, old, file) as path:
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


def store_tables(weights: Mapping[str, Any], folder: Folder) -> dict[str, FileRows]:
    """Writes the tables among `weights`; one that has several names, once."""
    stored: dict[int, FileRows] = {}
    for rows in weights.values():
        if isinstance(rows, Rows) and id(rows) not in stored:
            now = rows.frozen()
            prefix = f"table-{len(stored)}"
            files = (
                now.save_to(folder, prefix)
                if isinstance(now, Storable)
                else write_pieces(now.blocks(), folder, f"{prefix}-0")
            )
            stored[id(rows)] = FileRows(now.spec, now.steps, now.touched, folder, files)
    return {name: stored[id(rows)] for name, rows in weights.items() if id(rows) in stored}


def describe(rows: FileRows) -> dict[str, Any]:
    """The plain data that takes a table's place in the weights file."""
    return {
        _TAG: msgspec.to_builtins(rows.spec),
        "steps": rows.steps,
        "touched": rows.touched,
        "files": list(rows.files),
    }


def rows_from_description(value: Any, folder: Folder, files: Files) -> Any:
    """The table if `value` came from `describe`, else `value`. It may name only the manifest's `files`."""
    if not (isinstance(value, dict) and _TAG in value):
        return value
    own = {name: files[name] for name in value["files"]}
    return FileRows(msgspec.convert(value[_TAG], Spec), value["steps"], value["touched"], folder, own)


def _name(prefix: str, number: int) -> str:
    return f"{prefix}-{number}.safetensors"
