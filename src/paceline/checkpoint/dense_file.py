"""Safetensors files that are written, and tables that are read, a block at a time.

The library takes and gives only whole tensors, and writes only to a local path.
The format is 8 bytes of length, a JSON header, and the data.
"""

import json
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import numpy as np
import torch
import xxhash
from safetensors.torch import save
from torch import Tensor

from paceline.errors import CheckpointError, UsageError
from paceline.storage.folder import Folder, sync
from paceline.storage.manifest import File
from paceline.tensors import codec, tree
from paceline.tensors.tables.rows import Rows, initial_rows

_CACHED_BYTES = 32 << 20
FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass
class Draft:
    """A safetensors file that is yet to be written: contiguous CPU tensors, and the header's metadata."""

    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, str] = field(default_factory=dict)

    def chunks(self) -> Iterator[bytes | memoryview]:
        """Its bytes, which are the tensors' own memory."""
        header, names = _header(self.tensors, self.metadata)
        yield header
        for name in names:
            yield from codec.chunks(self.tensors[name])

    def measure(self) -> File:
        """The size and checksum that it would have."""
        return _measured(self.chunks(), None)


def store_file(draft: Draft, folder: Folder, name: str) -> File:
    """Writes it into a checkpoint's folder, with no copy and no temporary file."""
    return store_bytes(draft.chunks(), folder, name)


def store_bytes(chunks: Iterable[bytes | memoryview], folder: Folder, name: str) -> File:
    """Writes a file into a checkpoint's folder. On a disk it is synced."""
    path = folder.path(name)
    with open(path, "wb") if folder.is_local else folder.fs.open(path, "wb") as file:
        written = _measured(_uncached(chunks, file) if folder.is_local else chunks, file)
    if folder.is_local:
        sync(path)
    return written


def size_of(value: Tensor | Rows) -> int:
    """The bytes that it takes in the file, where a table has every row."""
    return value.shape.numel() * value.dtype.itemsize


def write_file(weights: Mapping[str, Tensor | Rows], path: Path, metadata: Mapping[str, str] | None = None) -> None:
    """Writes dense tensors and tables as one safetensors file."""
    header, names = _header(weights, metadata or {})
    with path.open("wb") as file:
        file.write(header)
        for name in names:
            if isinstance(value := weights[name], Rows):
                _write_table(value, file)
            else:
                file.writelines(codec.chunks(tree.packed(value)))


def _uncached(chunks: Iterable[bytes | memoryview], file: BinaryIO) -> Iterator[bytes | memoryview]:
    """Passes the chunks on, and has the system reuse its cache of `file`, since taking new pages slows training."""
    cached = 0
    for chunk in chunks:
        yield chunk
        cached += len(chunk)
        if cached >= _CACHED_BYTES and hasattr(os, "posix_fadvise"):  # macOS lacks it
            cached = 0
            file.flush()
            sync(file.name)
            with suppress(OSError):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _measured(chunks: Iterable[bytes | memoryview], file: BinaryIO | None) -> File:
    digest, size = xxhash.xxh3_128(), 0
    for chunk in chunks:
        digest.update(chunk)
        size += len(chunk)
        if file is not None:
            file.write(chunk)
    return File(size, digest.hexdigest())


def _header(weights: Mapping[str, Tensor | Rows], metadata: Mapping[str, str]) -> tuple[bytes, list[str]]:
    """The file's first bytes, and the order of its tensors. Wider dtypes come first, which aligns all."""
    names = sorted(weights, key=lambda name: -weights[name].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name in names:
        value = weights[name]
        start, end = end, end + size_of(value)
        header[name] = {"dtype": _dtype_name(value.dtype), "shape": list(value.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, names


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(json.loads(save({"x": torch.empty(0, dtype=dtype)})[8:])["x"]["dtype"])


def _write_table(rows: Rows, file: BinaryIO) -> None:
    """Every initial row, and then the touched ones over them: a write for each run of neighbours."""
    origin, step, row_bytes = file.tell(), rows.spec.piece_rows, 4 * rows.spec.width
    for start in range(0, len(rows) if rows.touched < len(rows) else 0, step):
        file.write(initial_rows(rows.spec, torch.arange(start, min(start + step, len(rows)))).numpy().data)
    for piece in rows.pieces():
        order = piece.ids.argsort()
        ids, values = piece.ids[order].numpy(), piece.values[order].numpy()
        starts = np.flatnonzero(np.diff(ids, prepend=-2) != 1).tolist()
        for start, stop in zip(starts, [*starts[1:], len(ids)], strict=False):
            file.seek(origin + int(ids[start]) * row_bytes)
            file.write(values[start:stop].data)
    file.seek(origin + size_of(rows))


class FileMatrix:
    """Reads slices of a float matrix from a safetensors file, for a warm start of a table.

    The library must have validated the file. It stays open, so it may be deleted meanwhile.
    """

    def __init__(self, path: Path, key: str, url: str) -> None:
        self._url = url
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        length = int.from_bytes(os.pread(self._descriptor, 8, 0), "little")
        entry = json.loads(os.pread(self._descriptor, length, 8))[key]
        self.dtype = FLOATS[entry["dtype"]]
        self.shape = torch.Size(entry["shape"])
        self._origin = 8 + length + entry["data_offsets"][0]

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(self.shape[0])
        values = torch.empty(stop - start, self.shape[1], dtype=self.dtype, device="cpu")
        offset = self._origin + start * self.shape[1] * self.dtype.itemsize
        if os.preadv(self._descriptor, [values.view(torch.uint8).numpy().data], offset) != values.nbytes:
            raise CheckpointError(f"{self._url} became shorter while it was being read. Restore it from a copy.")
        return values

    def __deepcopy__(self, memo: object) -> "FileMatrix":
        return self

    def __reduce__(self) -> NoReturn:
        raise UsageError(f"Rows that are still in {self._url} cannot go to another process. Warm start there instead.")
