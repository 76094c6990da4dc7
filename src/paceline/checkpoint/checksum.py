"""Checks a checkpoint's file against its manifest."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import xxhash
from safetensors import SafetensorError

from paceline.errors import UsageError
from paceline.storage.folder import Folder, attempt
from paceline.storage.manifest import Damaged, File

_BLOCK = 1 << 20


@contextmanager
def reading(folder: Folder, name: str) -> Iterator[None]:
    """A file that is missing, or that cannot be decoded, raises `Damaged`. A store that fails does not."""
    source = f"{folder.url}/{name}"
    with attempt(f"read {source}", "Check its permissions, and that its store can be reached."):
        try:
            yield
        except FileNotFoundError:
            raise Damaged(source, "it is missing") from None
        except (SafetensorError, UsageError, KeyError) as error:
            raise Damaged(source, f"it cannot be decoded ({error!r})") from error


@contextmanager
def verified(folder: Folder, name: str, expected: File) -> Iterator[Path]:
    """As `reading`, with a local path to the file, once that has matched its size and checksum."""
    with reading(folder, name), ExitStack() as stack:
        path = Path(folder.path(name))
        if not folder.is_local:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), name)
            folder.fs.get_file(folder.path(name), str(path))
        with path.open("rb") as file:
            compare(folder, name, _measure(file), expected)
        yield path


def check(folder: Folder, name: str, expected: File) -> None:
    """Raises `Damaged` unless the file is as its manifest says. It keeps none of it."""
    folder.fs.invalidate_cache()
    with reading(folder, name), folder.fs.open(folder.path(name), "rb") as file:
        compare(folder, name, _measure(file), expected)


def compare(folder: Folder, name: str, found: File, expected: File) -> None:
    """Raises `Damaged` unless they are equal."""
    if found.size != expected.size:
        raise Damaged(f"{folder.url}/{name}", f"it has {found.size} bytes, not {expected.size}")
    if found != expected:
        raise Damaged(f"{folder.url}/{name}", "it does not match its checksum")


def _measure(file: BinaryIO) -> File:
    """It reads in small blocks, and lets other threads run between them."""
    digest = xxhash.xxh3_128()
    while block := file.read(_BLOCK):
        digest.update(block)
    return File(size=file.tell(), checksum=digest.hexdigest())
