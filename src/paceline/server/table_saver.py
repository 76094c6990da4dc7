"""Writes a server's rows into a checkpoint's folder, on threads, while the server goes on training."""

import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from paceline.checkpoint.tables import write_pieces
from paceline.coordinator.client import CoordinatorClient
from paceline.coordinator.relay import find_directory
from paceline.errors import CheckpointError, PacelineError
from paceline.protocol.messages import Refused
from paceline.server import messages as s
from paceline.storage.folder import Folder, attempt
from paceline.tensors.tables.rows import RowBlock


class TableSaver:
    """The SaveRows requests that a server is working on."""

    def __init__(self, client: CoordinatorClient, coordinator: str) -> None:
        self._client = client
        self._coordinator = coordinator
        self._threads = ThreadPoolExecutor(2, "paceline-save-rows")
        self._saving: dict[tuple[str, int], tuple[bytes, s.ShardRequest, Future[s.Answer]]] = {}
        self._closing = False

    def start(self, peer: bytes, request: s.ShardRequest, pieces: Iterator[RowBlock]) -> None:
        """Begins writing `pieces` where `request` says."""
        assert isinstance(request.body, s.SaveRows)
        future = self._threads.submit(self._save, request.body, pieces)
        self._saving[request.task, request.number] = (peer, request, future)

    def finished(self) -> list[tuple[bytes, s.ShardRequest, s.Answer]]:
        """The saves that have ended since the last call, each with its peer, request and answer."""
        done = [self._saving.pop(key) for key, (*_, future) in list(self._saving.items()) if future.done()]
        return [(peer, request, future.result()) for peer, request, future in done]

    def close(self) -> None:
        """Cuts short the saves that are under way, and waits for their threads."""
        self._closing = True
        self._threads.shutdown()

    def _save(self, save: s.SaveRows, pieces: Iterator[RowBlock]) -> s.Answer:
        try:
            directory = find_directory(self._client.rpc, self._coordinator, None, None)
            inside = os.path.normpath(save.folder.removeprefix(f"{directory.original}/")) if directory else ".."
            if directory is None or inside.startswith(("/", "..")) or ":" in inside or "/" in save.prefix:
                raise CheckpointError(f"{save.folder} is not in this job's directory, where its servers may write.")
            folder = Folder.at(f"{directory.url}/{inside}")
            with attempt(f"write rows to {folder.url} from a server"):
                return s.Saved(write_pieces((piece for piece in pieces if not self._closing), folder, save.prefix))
        except PacelineError as error:
            return Refused("CheckpointError", str(error))
