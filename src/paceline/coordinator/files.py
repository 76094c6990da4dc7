"""Serves a run's directory to the tasks whose hosts do not share the coordinator's disk."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from paceline.coordinator import errands as e
from paceline.protocol.messages import Refused
from paceline.storage.folder import sync
from paceline.storage.lock import LOCK

MAX_READ = 16 << 20


def mark_of(directory: str) -> str:
    """Equal on two hosts only if they see one folder. Opening the lock would release it, so it is only looked at."""
    for path in (Path(directory, LOCK), Path(directory)):
        with suppress(OSError):
            status = path.stat()
            return f"{status.st_ino} {status.st_mtime_ns}"
    return ""


def serve_file(request: e.File, homes: Iterable[str]) -> e.Outcome:
    path = Path(os.path.normpath(request.path))
    is_lock = path.name == LOCK and request.action not in ("list", "look")
    if is_lock or not any(path.is_absolute() and path.is_relative_to(home) for home in homes):
        return Refused("CheckpointError", f"{request.path} is not a file of this job. Use a path in its directory.")
    try:
        return _serve(request, path)
    except (FileNotFoundError, NotADirectoryError):
        return e.Chunk(None)
    except (OSError, ValueError, OverflowError) as error:
        text = f"The coordinator cannot use {path}: {error}. Check the permissions and the free space on its host."
        return Refused("CheckpointError", text)


def _serve(request: e.File, path: Path) -> e.Outcome:
    match request.action:
        case "look":
            return e.Listing([_entry(path)])
        case "list":
            entries = []
            for child in path.iterdir():
                with suppress(FileNotFoundError):
                    entries.append(_entry(child))
            return e.Listing(entries)
        case "read":
            with path.open("rb") as file:
                file.seek(request.offset)
                return e.Chunk(file.read(min(max(request.length, 0), MAX_READ)))
        case "write" | "finish":
            _write(request, path)
        case "delete":
            path.rmdir() if path.is_dir() else path.unlink()
    return e.Stored()


def _entry(path: Path) -> e.FileEntry:
    status = path.stat()
    return e.FileEntry(str(path), status.st_size, path.is_dir(), status.st_mtime)


def _write(request: e.File, path: Path) -> None:
    """A file appears whole, as in an object store."""
    draft = path.with_name(f".{path.name}.{request.upload:x}")
    if request.offset and request.action == "finish" and path.exists() and not draft.exists():
        return  # A repeat.
    path.parent.mkdir(parents=True, exist_ok=True)
    with draft.open("r+b" if request.offset else "wb") as file:
        file.seek(request.offset)
        file.write(request.data)
    if request.action == "finish":
        sync(draft)
        draft.replace(path)
        sync(path.parent)
