"""What files are known by, whichever folder or host has them."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from paceline.data.nesting import is_column

_SIZED_FILES = 1024
_OPENED_FILES = 16
_PLACES_IN_A_FILE, _BYTES_AT_A_PLACE = 4, 1 << 16


def without_folder(leaf: Any) -> Any:
    """A path or URL as its last part, also in a column. Text with spaces is a path only if it begins or ends as one."""
    if isinstance(leaf, os.PathLike):
        return os.path.basename(leaf)
    if isinstance(leaf, str):
        name = os.path.basename(leaf)
        return name if " " not in name or os.path.isabs(leaf) or "://" in leaf.partition(" ")[0] else leaf
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OUT":
        return without_folder(leaf.ravel().tolist())
    if type(leaf) in (list, tuple) and (not is_column(leaf) or isinstance(leaf[0], str)):
        return [without_folder(item) for item in leaf]
    return leaf


def hash_of_bytes(files: Sequence[Any]) -> str | None:
    """A hash of a sample of their sizes and contents. None unless they are files that this host can open."""
    hasher = xxhash.xxh3_64()
    try:
        for file in _some(files, _SIZED_FILES):
            if not (isinstance(file, str | os.PathLike) and os.path.isfile(file)):
                return None
            hasher.update(f"{os.path.getsize(file)},".encode())
        for file in _some(files, _OPENED_FILES):
            last = max(os.path.getsize(file) - _BYTES_AT_A_PLACE, 0)
            with open(file, "rb") as stream:
                for place in range(_PLACES_IN_A_FILE if last else 1):
                    stream.seek(last * place // (_PLACES_IN_A_FILE - 1))
                    hasher.update(stream.read(_BYTES_AT_A_PLACE))
    except OSError:
        return None
    return hasher.hexdigest()


def _some(files: Sequence[Any], most: int) -> Sequence[Any]:
    return files if len(files) <= most else [files[at * (len(files) - 1) // (most - 1)] for at in range(most)]
