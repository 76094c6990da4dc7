"""Notes that last as long as a job, for tasks that share no session, such as an evaluator and the chief."""

from paceline.cluster import Cluster
from paceline.coordinator import rpcs as e
from paceline.coordinator.relay import find_directory
from paceline.coordinator.rpc_client import RpcClient
from paceline.errors import UsageError
from paceline.settings import Settings
from paceline.storage.folder import Folder, Location

_PROBE_SECONDS = 1.0


class JobNotes:
    """A task's access to the notes, which lie in the coordinator's blob store."""

    def __init__(self, cluster: Cluster) -> None:
        if cluster.coordinator is None:
            raise UsageError("This process is alone, so there is nobody to leave a note for.")
        self._address = cluster.coordinator
        self._rpc_client = RpcClient(self._address, Settings.read())

    def post(self, key: str, note: bytes) -> None:
        """Leaves a note, in place of any with that key."""
        e.put(self._rpc_client.run, "final", f"notes/{key}", note)

    def read(self, key: str) -> bytes | None:
        """None if no task has posted that key."""
        return e.get(self._rpc_client.run, "final", f"notes/{key}")

    def store(self, directory: Location, session: int | None = None) -> str | None:
        """A URL by which this task reaches a session's directory, by default the latest's; None until there is one."""
        store = find_directory(self._rpc_client.run, self._address, Folder.at(directory).url, session)
        return store.url if store else None

    def is_reachable(self) -> bool:
        """Whether the coordinator answers within about a second."""
        return self._rpc_client.run_within(e.Clock(), _PROBE_SECONDS) is not None

    def close(self) -> None:
        """Ends the connections."""
        self._rpc_client.close()
