"""Measures a local file for its manifest, and checks one against that."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import xxhash
from safetensors import SafetensorError

from paceline.errors import UsageError
from paceline.storage.folder import Folder, attempt
from paceline.storage.manifest import Damaged, File


def measure(path: Path) -> File:
    """A file's size and checksum. It reads in small blocks, and lets other threads run between them."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128)
        return File(size=file.tell(), checksum=digest.hexdigest())


@contextmanager
def verified(folder: Folder, name: str, expected: File) -> Iterator[Path]:
    """A local path to one of a checkpoint's files, once that has matched its size and checksum.

    A file that does not match, or that the caller cannot decode, raises `Damaged`. A store that fails does not:
    that is a plain CheckpointError.
    """
    source = f"{folder.url}/{name}"
    remedy = "Check its permissions, and that its store can be reached."
    with attempt(f"read {source}", remedy), ExitStack() as stack:
        try:
            path = Path(folder.path(name))
            if not folder.is_local:
                path = Path(stack.enter_context(tempfile.TemporaryDirectory()), name)
                folder.fs.get_file(folder.path(name), str(path))
            if (size := path.stat().st_size) != expected.size:
                raise Damaged(source, f"it has {size} bytes, not {expected.size}")
            if measure(path) != expected:
                raise Damaged(source, "it does not match its checksum")
            yield path
        except FileNotFoundError:
            raise Damaged(source, "it is missing") from None
        except (SafetensorError, UsageError, KeyError) as error:
            raise Damaged(source, f"it cannot be decoded ({error!r})") from error


def check(folder: Folder, name: str, expected: File) -> None:
    """Raises `Damaged` unless the file is as its manifest says."""
    with verified(folder, name, expected):
        pass
