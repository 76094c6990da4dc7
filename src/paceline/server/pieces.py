"""Has the servers write their own pieces of a checkpoint. It may be used from any one thread."""

import logging
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing

from paceline import fault_points
from paceline.checkpoint.frozen import FrozenWriter
from paceline.checkpoint.piece_files import write_part
from paceline.checkpoint.pieces import PieceWriters
from paceline.checkpoint.tables import Files
from paceline.errors import CheckpointError
from paceline.server import messages as s
from paceline.server.connection import ShardConnection
from paceline.server.rows import Source
from paceline.server.shard_copy import Shapes, ShardCopy
from paceline.storage.folder import Folder
from paceline.storage.manifest import CHECKPOINTS
from paceline.tensors import codec
from paceline.tensors.tables.rows import RowsLost

_log = logging.getLogger("paceline")


class ServerPieces(PieceWriters):
    """The servers that have set aside a worker's snapshot of log `index`, when it read their outlines."""

    def __init__(
        self, sources: list[Source], index: int, wholes: Shapes, frozen: Collection[str],
        on_coordinator: Callable[[str], str],
    ) -> None:  # fmt: skip
        self._sources = sources
        self._index = index
        self._wholes = wholes
        self._frozen = sorted(frozen)
        self._on_coordinator = on_coordinator

    def save_to(self, folder: Folder) -> Files:
        """All servers write at once. For one that cannot, as without the store's credentials, this worker does."""
        files: Files = {}
        with ExitStack() as stack:
            connections = [stack.enter_context(closing(connect())) for connect, _ in self._sources]
            with fault_points.around(save := s.SavePieces(self._index, self._on_coordinator(folder.url), self._frozen)):
                for connection in connections:
                    connection.send(save)
            for shard, (connection, (_, is_there)) in enumerate(zip(connections, self._sources, strict=True)):
                try:
                    saved = connection.wait(is_there)
                except CheckpointError as error:
                    files |= self._save_here(shard, connection, folder)
                    _log.warning(
                        "This worker wrote shard %d of a checkpoint, as its server could not. %s", shard, error
                    )
                    continue
                if not isinstance(saved, s.Saved):
                    raise _lost()
                files |= saved.files
        return files

    def _save_here(self, shard: int, connection: ShardConnection, folder: Folder) -> Files:
        _, is_there = self._sources[shard]
        connection.send(s.ReadUnsaved(self._index))
        if not isinstance(read := connection.wait(is_there), s.Install):
            raise _lost()
        copy = ShardCopy(read.layout, codec.unpack(read.state, connection.channel.receive_rest()), b"", [])
        connection.send(s.Release(unsaved=True))
        connection.wait(is_there)
        run = folder.url.rpartition(f"/{CHECKPOINTS}/")[0]
        return write_part(copy.apart(self._wholes)[1], part_name(shard), folder, self._frozen, FrozenWriter(), run)


def part_name(shard: int) -> str:
    """In the names of a shard's files."""
    return f"ps{shard}"


def _lost() -> RowsLost:
    return RowsLost("A server was lost while it wrote its pieces of a checkpoint. Try again once the job goes on.")
