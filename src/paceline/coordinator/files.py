"""Serves a run's directory to the tasks whose hosts do not share the coordinator's disk."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from paceline.coordinator import rpcs as e
from paceline.errors import UsageError
from paceline.protocol.messages import Refused
from paceline.storage.folder import sync
from paceline.storage.lock import LOCK

MAX_READ = 16 << 20
_MAX_PATH = 4096
WITHOUT_SECRET = Refused(
    "CheckpointError",
    "This task does not see the chief's directory, and without PACELINE_SECRET the coordinator lets nobody at its "
    "files. Give every task the same directory as an absolute path, or set PACELINE_SECRET.",
)
"""Otherwise any user of the host could name a directory, and read and write it with this user's rights."""


def mark_of(directory: str) -> str:
    """Equal on two hosts only if they see one folder. Opening the lock would release it, so it is only looked at."""
    for path in (Path(directory, LOCK), Path(directory)):
        with suppress(OSError):
            status = path.stat()
            return f"{status.st_ino} {status.st_mtime_ns}"
    return ""


def serve_file(request: e.FileRequest, directories: Iterable[str]) -> e.RpcResult:
    """Carries out a request on a path inside one of `directories`, and refuses any other."""
    roots, only_looks = list(map(Path, directories)), request.action in ("list", "look")
    for text in [request.path, request.source] if request.action == "link" else [request.path]:
        if refusal := _refusal(text, roots, only_looks):
            return Refused("CheckpointError", refusal)
    path = Path(os.path.normpath(request.path))
    try:
        return _serve(request, path)
    except (FileNotFoundError, NotADirectoryError):
        return e.Chunk(None)
    except UsageError as error:
        return Refused("CheckpointError", str(error))
    except (OSError, ValueError, OverflowError) as error:
        text = f"The coordinator cannot use {path}: {error}. Check the permissions and the free space on its host."
        return Refused("CheckpointError", text)


def seek_within(file: BinaryIO, offset: int) -> None:
    """Seeks, but not beyond the end, where a write would make a file of any size from a few bytes."""
    size = file.seek(0, os.SEEK_END)
    if not 0 <= offset <= size:
        raise UsageError(f"The offset {offset} lies outside the {size} bytes that are there. Send chunks in order.")
    file.seek(offset)


def _refusal(text: str, roots: list[Path], only_looks: bool) -> str:
    if len(text) > _MAX_PATH:
        return f"A path has more than {_MAX_PATH} characters. Use a shorter one."
    path = Path(os.path.normpath(text))
    folders = [path, *path.parents] if only_looks else [] if path.name == LOCK else path.parents
    if not (path.is_absolute() and any(root in folders for root in roots)):
        return f"{path} is not a file of this job. Use a path in its directory."
    return ""


def _serve(request: e.FileRequest, path: Path) -> e.RpcResult:
    match request.action:
        case "look":
            return e.FileListing([_entry(path)])
        case "list":
            entries = []
            for child in path.iterdir():
                with suppress(FileNotFoundError):
                    entries.append(_entry(child))
            return e.FileListing(entries)
        case "read":
            with path.open("rb") as file:
                file.seek(request.offset)
                return e.Chunk(file.read(min(max(request.length, 0), MAX_READ)))
        case "write" | "finish":
            _write(request, path)
        case "link":
            _link(Path(os.path.normpath(request.source)), path)
        case "delete":
            path.rmdir() if path.is_dir() else path.unlink()
    return e.Stored()


def _entry(path: Path) -> e.FileEntry:
    status = path.stat()
    return e.FileEntry(str(path), status.st_size, path.is_dir(), status.st_mtime)


def _link(source: Path, path: Path) -> None:
    if path.exists() and path.samefile(source):
        return  # A repeat.
    path.parent.mkdir(parents=True, exist_ok=True)
    path.hardlink_to(source)
    sync(path.parent)


def _write(request: e.FileRequest, path: Path) -> None:
    """A file appears whole, as in an object store."""
    draft = path.with_name(f".{path.name}.{request.upload:x}")
    if request.offset and request.action == "finish" and path.exists() and not draft.exists():
        return  # A repeat.
    path.parent.mkdir(parents=True, exist_ok=True)
    with draft.open("r+b" if request.offset else "wb") as file:
        seek_within(file, request.offset)
        file.write(request.data)
    if request.action == "finish":
        sync(draft)
        draft.replace(path)
        sync(path.parent)
