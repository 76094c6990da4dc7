"""A folder on a local disk or in any fsspec store, with the few operations that checkpoints need."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from paceline.errors import CheckpointError, PacelineError, UsageError

Location = str | os.PathLike[str]
_S3 = ("s3://", "s3a://")
UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)
"""How a mount says that it lacks an operation."""


@contextmanager
def attempt(action: str, remedy: str = "Check the path, its permissions and the free space.") -> Iterator[None]:
    """Reports a failure as a CheckpointError. Each store raises its own kinds, so all are caught."""
    try:
        yield
    except PacelineError:
        raise
    except Exception as error:
        raise CheckpointError(f"Cannot {action}: {str(error) or type(error).__name__}. {remedy}") from error


def sync(path: Location) -> None:
    """Waits until a local file, or a local folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def _how_to_open(url: str) -> str:
    if url.startswith(_S3):
        return 'S3 needs the `s3` extra. Run `pip install ".[s3]"` in a clone of Paceline.'
    return "Check the URL, and install the fsspec package for its protocol."


@dataclass(frozen=True)
class Folder:
    """A path with its file system. Checkpoints, locks and hooks reach a run's files through it.

    It avoids fsspec's bulk calls, which would read the brackets in `runs/lr[0.1]` as a pattern.
    """

    fs: Any
    root: str
    """The path as `fs` knows it."""
    url: str
    """The path as people and other processes know it: absolute, or a URL."""

    @classmethod
    def at(cls, location: Location) -> "Folder":
        """The folder at a path or a URL. It need not exist."""
        text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
        if not isinstance(text, str) or not text.strip():
            raise UsageError(f"{location!r} names no directory. Use a path or a URL, such as 'runs/net'.")
        if "://" in text:
            with attempt(f"open {text}", _how_to_open(text)):
                fs, root = fsspec.url_to_fs(text)
            if not isinstance(fs, LocalFileSystem):
                protocol, _, rest = text.partition("://")
                return cls(fs, root.rstrip("/"), f"{protocol}://{rest.rstrip('/')}")
            text = root
        root = os.path.abspath(os.path.expanduser(text))
        return cls(LocalFileSystem(), root, root)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.fs, self.path(name), f"{self.url}/{name}")

    def sibling(self, name: str) -> "Folder":
        """Another folder in the same parent. For a link, that is the parent of what it points to."""
        return Folder.at((os.path.realpath(self.root) if self.is_local else self.url).rpartition("/")[0] or "/") / name

    @property
    def is_local(self) -> bool:
        """Whether it is on a mounted file system, so that `root` works as an ordinary path."""
        return isinstance(self.fs, LocalFileSystem)

    def path(self, name: str) -> str:
        """The path of an entry, as `fs` knows it."""
        return f"{self.root}/{name}"

    def create(self) -> None:
        """Makes the folder and its parents, unless they exist."""
        # S3 has no folders. s3fs would probe the bucket, which takes more rights, and make a misspelt one.
        if not self.url.startswith(_S3):
            self.fs.makedirs(self.root, exist_ok=True)

    def entries(self) -> dict[str, dict[str, Any]]:
        """fsspec's details of what is in the folder now, by name. A missing folder is empty."""
        self.fs.invalidate_cache()
        try:
            listed = {entry["name"].rstrip("/"): entry for entry in self.fs.ls(self.root, detail=True)}
        except (FileNotFoundError, NotADirectoryError):
            return {}
        return {path.rpartition("/")[2]: entry for path, entry in listed.items() if path != self.root}

    def read(self, name: str, limit: int = -1) -> bytes | None:
        """Up to `limit` bytes of one version of a file, or None if there is no such file."""
        self.fs.invalidate_cache()
        try:
            if not self.is_local:
                return self._download(name, limit)
            with open(self.path(name), "rb") as file:
                return file.read(limit)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _download(self, name: str, limit: int) -> bytes | None:
        """Reads in one request. An opened file takes two, and fails if the file is replaced between them."""
        fetch = partial(self.fs.cat_file, self.path(name), start=0, end=None if limit < 0 else limit)
        try:
            return bytes(fetch())
        except OSError as error:
            if not isinstance(error, PermissionError) and error.errno != errno.EINVAL:
                raise
        # S3 refuses a range of an empty file, and under rights to one prefix, a file that is not there.
        if (entry := self.entries().get(name)) is None:
            return None
        return bytes(fetch()) if entry["size"] else b""

    def replace(self, name: str, data: bytes) -> None:
        """Writes a small file so that a reader sees the old one or the new one, whole."""
        if not self.is_local:
            self.fs.pipe_file(self.path(name), data)  # an object store shows an upload only once it is whole
            return
        draft = Path(self.path(f".{name}.{secrets.token_hex(4)}"))
        try:
            draft.write_bytes(data)
            sync(draft)
            draft.replace(self.path(name))
        finally:
            draft.unlink(missing_ok=True)
        sync(self.root)

    def link(self, name: str, source: "Folder", old: str) -> None:
        """Gives this folder another's file without moving its bytes: a hard link, or a copy inside the store."""
        if self.is_local:
            os.link(source.path(old), self.path(name))
        else:
            self.fs.cp_file(source.path(old), self.path(name))

    def delete(self, name: str) -> None:
        """Deletes one file, if it exists."""
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path(name))

    def remove(self) -> None:
        """Deletes the folder and what it holds."""
        for name, entry in self.entries().items():
            if entry["type"] == "directory" and not entry.get("islink"):
                (self / name).remove()
            else:
                self.delete(name)
        if not self.url.startswith(_S3) and self.fs.exists(self.root):  # in an object store it went with its last file
            self.fs.rmdir(self.root)

    def last_change(self) -> float:
        """When anything in the folder was last written, in seconds since 1970."""
        paths = [self.path(name) for name in self.entries()] or [self.root]
        return float(max(self.fs.modified(path).timestamp() for path in paths))
