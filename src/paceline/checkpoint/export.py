"""Writes a checkpoint's weights as one safetensors file that needs nothing of Paceline."""

import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from paceline.checkpoint.dense_file import FileMatrix, size_of, write_file
from paceline.checkpoint.lazy_tensor import LazyTensor
from paceline.checkpoint.mapped import mapped_weights
from paceline.checkpoint.select import locate
from paceline.errors import CheckpointError, PacelineWarning, UsageError
from paceline.storage.folder import Folder, Location, attempt, sync
from paceline.storage.manifest import FILES, MANIFEST, is_optional_file
from paceline.tensors import tree
from paceline.tensors.tables.rows import DenseRows, RowBlock, Rows, Spec


def export(checkpoint_url: Location, path: Location, *, tables: bool = True, sparse: bool = False) -> str:
    """Writes the file whole or not at all, and returns its absolute path or URL.

    `model.load_state_dict(safetensors.torch.load_file(path))` loads it. A strict load wants every name, so
    a tied tensor is stored under each of its names. A table becomes the weight of an `nn.Embedding`; or with
    `sparse`, its touched ids and their rows.
    """
    target = Folder.at(path)
    parent, _, name = target.root.rpartition("/")
    with attempt(f"write {target.url}"):
        if target.fs.isdir(target.root) or str(path).endswith("/"):
            raise UsageError(f"{target.url} is a folder. Give a file's name, such as {target.url}/model.safetensors.")
        is_reserved = name in (*FILES, MANIFEST) or is_optional_file(name)
        if is_reserved and target.fs.exists(f"{parent}/{MANIFEST}"):
            raise UsageError(f"{target.url} is part of a checkpoint. Export to a file outside it.")

    with ExitStack() as stack:
        weights = mapped_weights(Folder.at(locate(checkpoint_url)), stack)
        kept: dict[str, Tensor | Rows] = {key: value for key, value in weights.items() if _is_flat(value)}
        if left_out := [key for key, value in weights.items() if key not in kept and not isinstance(value, Rows)]:
            warnings.warn(
                f"safetensors has no form for {', '.join(left_out)}, so {target.url} lacks that. "
                "Load it with strict=False, or take everything with paceline.load_weights.",
                PacelineWarning,
                stacklevel=2,
            )
        metadata: dict[str, str] = {}
        for key, value in weights.items():
            if tables and isinstance(value, Rows):
                kept |= _sparse(key, value) if sparse else {key: _whole(key, value)}
                metadata |= {key: msgspec.json.encode(value.spec).decode()} if sparse else {}
        with attempt(f"write {target.url}"):
            _write(kept, metadata, target, parent or "/")
    return target.url


def sparse_tables(file: Any, path: Path, url: str) -> dict[str, Rows]:
    """Those that a sparse `export` wrote into this open safetensors file, by name."""
    keys = set(file.keys())
    return {
        name: _Exported(
            msgspec.json.decode(spec, type=Spec), file.get_tensor(f"{name}.ids"), FileMatrix(path, f"{name}.rows", url)
        )
        for name, spec in (file.metadata() or {}).items()
        if {f"{name}.ids", f"{name}.rows"} <= keys
    }


class _Exported(Rows):
    """The reverse of `_InOrder`, for rows that stay in the file until they are read."""

    def __init__(self, spec: Spec, ids: Tensor, values: FileMatrix) -> None:
        super().__init__(spec, touched=len(ids))
        self._ids = ids.clone()
        self._values = DenseRows(Spec(len(ids), spec.width), values)

    def pieces(self) -> Iterator[RowBlock]:
        return (piece._replace(ids=self._ids[piece.ids]) for piece in self._values.pieces())


class _InOrder(Rows):
    """The touched rows alone, numbered by their places among the sorted `ids`."""

    def __init__(self, rows: Rows, ids: Tensor) -> None:
        super().__init__(Spec(len(ids), rows.spec.width), touched=len(ids))
        self._rows = rows
        self._ids = ids

    def pieces(self) -> Iterator[RowBlock]:
        for piece in self._rows.pieces():
            yield RowBlock(torch.searchsorted(self._ids, piece.ids), piece.values, {})


def _sparse(name: str, rows: Rows) -> dict[str, Tensor | Rows]:
    """Only the ids are all in memory at once."""
    ids = torch.cat([torch.empty(0, dtype=torch.int64), *(piece.ids for piece in rows.pieces())]).sort().values
    return {f"{name}.ids": ids, f"{name}.rows": _InOrder(rows, ids)}


def _whole(name: str, rows: Rows) -> Rows:
    if rows.spec.is_open:
        raise UsageError(
            f"The table {name} has open ids, which no matrix can hold. Use --sparse or --no-tables, "
            "which in Python are sparse=True and tables=False."
        )
    return rows


def _is_flat(value: object) -> bool:
    return tree.is_flat(torch.empty(0, dtype=value.dtype, device="cpu") if isinstance(value, LazyTensor) else value)


def _write(weights: dict[str, Tensor | Rows], metadata: dict[str, str], target: Folder, parent: str) -> None:
    if target.is_local:
        Path(parent).mkdir(parents=True, exist_ok=True)
    # Beside the target, since only a rename within one file system is atomic.
    with tempfile.TemporaryDirectory(prefix=".export-", dir=parent if target.is_local else None) as scratch:
        draft = Path(scratch, "draft")
        _check_room(weights, draft.parent.parent, target.url)
        write_file(weights, draft, metadata)
        if target.is_local:
            sync(draft)
            draft.replace(target.root)
            sync(parent)
        else:
            target.fs.put_file(str(draft), target.root)  # a store shows an upload only once it is whole


def _check_room(weights: dict[str, Tensor | Rows], folder: Path, url: str) -> None:
    """A table's checkpoint may be tiny beside this file, which would fill the disk before it failed."""
    sizes = {name: size_of(value) for name, value in weights.items() if isinstance(value, Rows)}
    needed, free = sum(map(size_of, weights.values())), shutil.disk_usage(folder).free
    if sizes and needed > free:
        name = max(sizes, key=sizes.__getitem__)
        raise CheckpointError(
            f"Cannot write {url}: it takes {needed / 1e9:,.1f} GB, and {folder} has {free / 1e9:,.1f} GB free. "
            f"The table {name} alone takes {sizes[name] / 1e9:,.1f} GB, since the file has every row, touched or not. "
            "Use --sparse for the touched rows alone, export to a larger disk, or leave "
            "the tables out with --no-tables or tables=False."
        )
