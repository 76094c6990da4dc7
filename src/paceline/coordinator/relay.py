"""The run's directory on the coordinator's host, as the fsspec protocol `paceline://host:port/path`."""

import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

import fsspec
from fsspec.spec import AbstractBufferedFile

from paceline.coordinator import rpcs as e
from paceline.coordinator.files import MAX_READ, mark_of
from paceline.coordinator.rpc_client import RpcClient
from paceline.settings import Settings


class RunDirectory(NamedTuple):
    """One directory, as the coordinator names it and as this task reaches it."""

    original: str
    url: str

    def reach(self, path: str) -> str:
        """This task's name for a path that the coordinator has named."""
        return self.url + path.removeprefix(self.original) if path.startswith(self.original) else path

    def on_coordinator(self, path: str) -> str:
        """The coordinator's name for a path that this task has named."""
        return self.original + path.removeprefix(self.url) if path.startswith(self.url) else path


def find_directory(
    rpc: Callable[[e.RpcBody], e.RpcResult], address: str, directory: str | None, session: int | None
) -> RunDirectory | None:
    """None while the job has not settled on a directory. Without `session`, that of its latest one.

    `directory` is this task's own name for it, which is tried before the coordinator's. A server has none.
    """
    before = None
    # The mark changes when a session takes the lock. So a mismatch counts only if the coordinator's stood still.
    while (located := rpc(e.Locate(session))) != before:
        assert isinstance(located, e.Located)
        if located.directory is None:
            return None
        if "://" in located.directory:
            return RunDirectory(located.directory, located.directory)
        for path in (directory, located.directory):
            if path and "://" not in path and mark_of(path) == located.mark:
                return RunDirectory(located.directory, path)
        before = located
        relayed = RunDirectory(located.directory, f"paceline://{address}{located.directory}")
    return relayed


class RelayFileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Turns fsspec's calls into file requests, for a task that does not see the coordinator's disk."""

    protocol = "paceline"
    root_marker = "/"

    def __init__(self, address: str, **options: Any) -> None:
        super().__init__(**options)
        self._rpc_client = RpcClient(address, Settings.read())

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        if path.startswith("paceline://"):
            path = "/" + path.removeprefix("paceline://").partition("/")[2]
        return path.rstrip("/") or "/"

    @staticmethod
    def _get_kwargs_from_urls(path: str) -> dict[str, str]:
        return {"address": path.removeprefix("paceline://").partition("/")[0]}

    def close(self) -> None:
        """Ends the idle connections. The next call makes a new one."""
        self._rpc_client.close()

    def ask(self, action: e.FileAction, path: str, **details: Any) -> Any:
        """Makes one file request. Raises FileNotFoundError if the path is not there."""
        result = self._rpc_client.run(e.FileRequest(action, self._strip_protocol(path), **details))
        if isinstance(result, e.Chunk) and result.data is None:
            raise FileNotFoundError(path)
        return result

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        return [_details(entry) if detail else entry.path for entry in self.ask("list", path).entries]

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return _details(self.ask("look", path).entries[0])

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], UTC)

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: Any) -> bytes:
        """A small file comes in one answer, so it is whole even if it is being replaced."""
        if not start and len(data := bytes(self.ask("read", path, length=MAX_READ).data)) < MAX_READ:
            return data[:end]
        return bytes(super().cat_file(path, start, end, **options))

    def cp_file(self, path1: str, path2: str, **_: Any) -> None:
        """A hard link. That is as good as a copy, since the relay replaces files and never writes into one."""
        self.ask("link", path2, source=self._strip_protocol(path1))

    def rm_file(self, path: str) -> None:
        self.ask("delete", path)

    def rmdir(self, path: str) -> None:
        self.ask("delete", path)

    def _open(self, path: str, mode: str = "rb", **_: Any) -> "_RelayFile":
        return _RelayFile(self, path, mode)


class _RelayFile(AbstractBufferedFile):  # type: ignore[misc]
    """A file on the coordinator's host, read and written by RPC."""

    def _fetch_range(self, start: int, end: int) -> bytes:
        starts = range(start, end, MAX_READ)
        return b"".join(self.fs.ask("read", self.path, offset=at, length=end - at).data for at in starts)

    def _initiate_upload(self) -> None:
        self._upload = secrets.randbits(32)

    def _upload_chunk(self, final: bool = False) -> None:
        data = self.buffer.getvalue()
        for start in range(0, len(data) or 1, MAX_READ):
            action = "finish" if final and start + MAX_READ >= len(data) else "write"
            some = data[start : start + MAX_READ]
            self.fs.ask(action, self.path, offset=self.offset + start, data=some, upload=self._upload)


def _details(entry: e.FileEntry) -> dict[str, Any]:
    kind = "directory" if entry.is_folder else "file"
    return {"name": entry.path, "size": entry.size, "type": kind, "mtime": entry.modified}


fsspec.register_implementation("paceline", RelayFileSystem)
