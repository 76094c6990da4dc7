"""Measures a local file for its manifest."""

import hashlib
from pathlib import Path

import xxhash

from paceline.storage.manifest import File


def measure(path: Path) -> File:
    """Reads in small blocks, and lets other threads run between them."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128)
        return File(size=file.tell(), checksum=digest.hexdigest())
