"""Writes a server's rows and dense pieces into a checkpoint's folder, on threads, while the server goes on training."""

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from paceline.checkpoint.frozen import FrozenWriter
from paceline.checkpoint.piece_files import write_part
from paceline.checkpoint.pieces import Part
from paceline.checkpoint.tables import write_pieces
from paceline.coordinator.client import CoordinatorClient
from paceline.coordinator.relay import find_directory
from paceline.errors import CheckpointError, PacelineError
from paceline.protocol.messages import Refused
from paceline.server import messages as s
from paceline.server.pieces import part_name
from paceline.storage.folder import Folder, attempt
from paceline.tensors.tables.rows import RowBlock

_NICENESS = 10
"""Beside a busy thread, this still gets a tenth of a core."""


class Saver:
    """The SaveRows and SavePieces requests that a server is working on."""

    def __init__(self, client: CoordinatorClient, coordinator: str) -> None:
        self._client = client
        self._coordinator = coordinator
        self._threads = ThreadPoolExecutor(2, "paceline-save", _yield_to_training)
        self._saving: dict[tuple[str, int], tuple[bytes, s.ShardRequest, Future[s.Answer]]] = {}
        self._frozen_writers: dict[int, FrozenWriter] = defaultdict(FrozenWriter)
        self._closing = False

    def start(self, peer: bytes, request: s.ShardRequest, pieces: Iterator[RowBlock] | Part) -> None:
        """Begins writing `pieces` where `request` says."""
        future = self._threads.submit(self._save, request, pieces)
        self._saving[request.task, request.number] = (peer, request, future)

    def finished(self) -> list[tuple[bytes, s.ShardRequest, s.Answer]]:
        """The saves that have ended since the last call, each with its peer, request and answer."""
        done = [self._saving.pop(key) for key, (*_, future) in list(self._saving.items()) if future.done()]
        return [(peer, request, future.result()) for peer, request, future in done]

    def close(self) -> None:
        """Cuts short the saves of rows that are under way, and waits for the threads."""
        self._closing = True
        self._threads.shutdown()

    def _save(self, request: s.ShardRequest, pieces: Iterator[RowBlock] | Part) -> s.Answer:
        try:
            if isinstance(save := request.body, s.SavePieces):
                assert isinstance(pieces, Part)
                run, folder = self._reach(save.folder, "")
                name, frozen_writer = part_name(request.shard), self._frozen_writers[request.shard]
                with attempt(f"write pieces to {folder.url} from a server"):
                    return s.Saved(write_part(pieces, name, folder, save.frozen, frozen_writer, run))
            assert isinstance(save, s.SaveRows) and not isinstance(pieces, Part)
            _, folder = self._reach(save.folder, save.prefix)
            with attempt(f"write rows to {folder.url} from a server"):
                return s.Saved(write_pieces((piece for piece in pieces if not self._closing), folder, save.prefix))
        except PacelineError as error:
            return Refused("CheckpointError", str(error))

    def _reach(self, path: str, prefix: str) -> tuple[str, Folder]:
        """The run's directory, and the folder that the coordinator names so, as this server reaches them."""
        directory = find_directory(self._client.rpc, self._coordinator, None, None)
        inside = os.path.normpath(path.removeprefix(f"{directory.original}/")) if directory else ".."
        if directory is None or inside.startswith(("/", "..")) or ":" in inside or "/" in prefix:
            raise CheckpointError(f"{path} is not in this job's directory, where its servers may write.")
        return directory.url, Folder.at(f"{directory.url}/{inside}")


def _yield_to_training() -> None:
    """Lowers this thread's priority, so that it writes while the server waits for gradients."""
    if sys.platform == "linux":  # Elsewhere only a whole process has one.
        with suppress(OSError):
            thread = threading.get_native_id()
            os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + _NICENESS)
