"""Bytes that one task leaves for others.

They are files, so they outlive a restart and take no memory. One that does not fit on the disk is kept in memory.
"""

import hashlib
from io import BytesIO
from pathlib import Path

from paceline.coordinator.files import seek_within
from paceline.coordinator.rpcs import CHUNK, Chunk, Get, Put
from paceline.protocol.view import BlobKind

_CAPACITY: dict[BlobKind, int | None] = {
    "state": 2,
    "store": 8192,
    "output": 8192,
    "rows": 65536,
    "final": None,
    "pieces": 256,
}
_KEYS_A_TASK = 8
"""Of those by which the ranks of a group meet, and of a checkpoint's parts, beside the fixed room."""


class BlobStore:
    """The blobs in the coordinator's scratch folder. When a kind has too many, its oldest goes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._kept: dict[BlobKind, dict[Path, None]] = {kind: {} for kind in _CAPACITY}
        self._in_memory: dict[Path, BytesIO] = {}

    def put(self, request: Put, tasks: int = 0) -> None:
        """Writes one chunk, in a job of so many tasks. The blob can be read once its last chunk has come."""
        path = self._path(request.box, request.key)
        draft = path.with_suffix(".draft")
        if request.offset and draft not in self._in_memory and not draft.exists():
            return  # A repeat of the last chunk.
        self._write(draft, request.offset, request.data)
        if request.last and draft in self._in_memory:
            self._remove(path)
            self._in_memory[path] = self._in_memory.pop(draft)
        elif request.last:
            self._in_memory.pop(path, None)
            draft.replace(path)
        kept, capacity = self._kept[request.box], _CAPACITY[request.box]
        kept[path] = None
        if capacity and len(kept) > capacity + _KEYS_A_TASK * tasks * (request.box in ("store", "pieces")):
            oldest = next(iter(kept))
            del kept[oldest]
            self._remove(oldest)
            self._remove(oldest.with_suffix(".draft"))

    def get(self, request: Get) -> Chunk:
        """Reads one chunk."""
        path = self._path(request.box, request.key)
        try:
            with BytesIO(self._in_memory[path].getvalue()) if path in self._in_memory else path.open("rb") as file:
                seek_within(file, request.offset)
                data = file.read(CHUNK)
        except FileNotFoundError:
            return Chunk(None)
        return Chunk(data, last=len(data) < CHUNK)

    def _write(self, draft: Path, offset: int, data: bytes) -> None:
        if not offset:
            self._in_memory.pop(draft, None)
        if draft not in self._in_memory:
            try:
                with draft.open("r+b" if offset else "wb") as file:
                    seek_within(file, offset)
                    file.write(data)
                return
            except OSError:
                self._in_memory[draft] = BytesIO(draft.read_bytes() if offset else b"")
                draft.unlink(missing_ok=True)
        seek_within(self._in_memory[draft], offset)
        self._in_memory[draft].write(data)

    def _remove(self, path: Path) -> None:
        self._in_memory.pop(path, None)
        path.unlink(missing_ok=True)

    def _path(self, kind: BlobKind, key: str) -> Path:
        return self._folder / f"{kind}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
