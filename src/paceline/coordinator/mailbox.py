"""Bytes that one task leaves for others. They are files, so they outlive a restart and take no memory."""

import hashlib
from pathlib import Path

from paceline.coordinator.errands import CHUNK, Box, Chunk, Get, Put
from paceline.coordinator.files import seek_within

_CAPACITY: dict[Box, int | None] = {"parcel": 2, "store": 8192, "output": 8192, "final": None}


class Mailbox:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._kept: dict[Box, dict[Path, None]] = {box: {} for box in _CAPACITY}

    def put(self, request: Put) -> None:
        path = self._path(request.box, request.key)
        draft = path.with_suffix(".draft")
        if request.offset and not draft.exists():
            return  # A repeat of the last chunk.
        with draft.open("r+b" if request.offset else "wb") as file:
            seek_within(file, request.offset)
            file.write(request.data)
        if request.last:
            draft.replace(path)
        kept, capacity = self._kept[request.box], _CAPACITY[request.box]
        kept[path] = None
        if capacity and len(kept) > capacity:
            oldest = next(iter(kept))
            del kept[oldest]
            oldest.unlink(missing_ok=True)
            oldest.with_suffix(".draft").unlink(missing_ok=True)

    def get(self, request: Get) -> Chunk:
        try:
            with self._path(request.box, request.key).open("rb") as file:
                seek_within(file, request.offset)
                data = file.read(CHUNK)
        except FileNotFoundError:
            return Chunk(None)
        return Chunk(data, last=len(data) < CHUNK)

    def _path(self, box: Box, key: str) -> Path:
        return self._folder / f"{box}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
