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
from paceline.tensors.inventory import own_name
from paceline.tensors.tables.rows import RowBlock, Rows, Spec
from paceline.tensors.tables.table import Table

_TAG = "paceline.table"
Files = dict[str, File]


class Storable(Rows):
    """Rows that have a better way into a folder than through this process."""

    @abstractmethod
    def save_to(self, folder: Folder, prefix: str) -> Files: ...


class FileRows(Storable):
    def __init__(self, spec: Spec, steps: int, touched: int, folder: Folder, files: Files) -> None:
        super().__init__(spec, steps, touched)
        self.folder = folder
        self.files = files

    def pieces(self) -> Iterator[RowBlock]:
        for name, file in self.files.items():
            with verified(self.folder, name, file) as path:
                tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
            yield RowBlock(tensors.pop("ids"), tensors.pop("values"), tensors)

    def verify(self) -> None:
        for name, file in self.files.items():
            check(self.folder, name, file)

    def save_to(self, folder: Folder, prefix: str) -> Files:
        """Files never change, so on a disk they are linked."""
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
    files = {}
    for number, piece in enumerate(pieces):
        data = save({"ids": piece.ids, "values": piece.values.contiguous()} | piece.state)
        folder.replace(_name(prefix, number), data)
        files[_name(prefix, number)] = File(len(data), xxhash.xxh3_128_hexdigest(data))
    return files


def weights_of(model: nn.Module) -> dict[str, Any]:
    """Its state dict, in which even a small table is `Rows`, so that a checkpoint gets only the touched ones."""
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
                else write_pieces(now.pieces(), folder, f"{prefix}-0")
            )
            stored[id(rows)] = FileRows(now.spec, now.steps, now.touched, folder, files)
    return {name: stored[id(rows)] for name, rows in weights.items() if id(rows) in stored}


def describe(rows: FileRows) -> dict[str, Any]:
    """What stands for it among the weights."""
    return {
        _TAG: msgspec.to_builtins(rows.spec),
        "steps": rows.steps,
        "touched": rows.touched,
        "files": list(rows.files),
    }


def rows_from_description(value: Any, folder: Folder, files: Files) -> Any:
    """Only files that the manifest lists can be named."""
    if not (isinstance(value, dict) and _TAG in value):
        return value
    own = {name: files[name] for name in value["files"]}
    return FileRows(msgspec.convert(value[_TAG], Spec), value["steps"], value["touched"], folder, own)


def _name(prefix: str, number: int) -> str:
    return f"{prefix}-{number}.safetensors"
