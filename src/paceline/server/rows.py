"""Reads a snapshot of a table from the servers, or has them write it. It may be used from any one thread."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing

from paceline.checkpoint.tables import Files, Storable
from paceline.server import messages as s
from paceline.server.connection import ShardConnection
from paceline.storage.folder import Folder
from paceline.tensors import codec
from paceline.tensors.tables.rows import RowBlock, RowsLost, Spec

Source = tuple[Callable[[], ShardConnection], Callable[[], bool]]
"""For one shard: how to connect to the server that has its snapshot, and whether that is still worth waiting for."""


class ServerRows(Storable):
    """A table whose rows stay in the servers' snapshots until they are read or saved."""

    def __init__(
        self,
        spec: Spec,
        steps: int,
        touched: int,
        which: s.Snapshotted,
        sources: list[Source],
        on_coordinator: Callable[[str], str],
    ) -> None:
        super().__init__(spec, steps, touched)
        self._which = which
        self._sources = sources
        self._on_coordinator = on_coordinator

    def blocks(self) -> Iterator[RowBlock]:
        for connect, is_there in self._sources:
            with closing(connect()) as connection:
                yield from read_pieces(connection, self._which, is_there)

    def save_to(self, folder: Folder, prefix: str, since: int | None = None) -> Files:
        """All servers write at once, each its own rows."""
        files: Files = {}
        with ExitStack() as stack:
            connections = [stack.enter_context(closing(connect())) for connect, _ in self._sources]
            for shard, connection in enumerate(connections):
                connection.send(s.SaveRows(self._which, self._on_coordinator(folder.url), f"{prefix}-{shard}", since))
            for connection, (_, is_there) in zip(connections, self._sources, strict=True):
                if not isinstance(saved := connection.wait(is_there), s.Saved):
                    raise _lost()
                files |= saved.files
        return files


def read_pieces(connection: ShardConnection, which: s.Snapshotted, is_there: Callable[[], bool]) -> Iterator[RowBlock]:
    """One server's rows of a table's snapshot, block by block. Raises RowsLost if the server is lost."""
    while True:
        connection.send(s.NextRows(which))
        answer = connection.wait(is_there)
        if isinstance(answer, s.Gone):
            raise _lost()
        if not isinstance(answer, s.AddRows):
            return
        yield RowBlock(*codec.unpack(answer.piece, connection.channel.receive_rest()))


def _lost() -> RowsLost:
    return RowsLost("A server was lost while its rows of a table were being read. Try again once the job goes on.")
