"""Notes that last as long as a job, for tasks that share no session, such as an evaluator and the chief."""

from paceline.cluster import Cluster
from paceline.coordinator import errands as e
from paceline.coordinator.courier import Courier
from paceline.coordinator.relay import find_store
from paceline.errors import UsageError
from paceline.settings import Settings
from paceline.storage.folder import Folder, Location

_GLANCE_SECONDS = 1.0


class Board:
    def __init__(self, cluster: Cluster) -> None:
        if cluster.coordinator is None:
            raise UsageError("This process is alone, so there is nobody to leave a note for.")
        self._address = cluster.coordinator
        self._courier = Courier(self._address, Settings.read())

    def post(self, key: str, note: bytes) -> None:
        e.put(self._courier.run, "final", f"board/{key}", note)

    def read(self, key: str) -> bytes | None:
        return e.get(self._courier.run, "final", f"board/{key}")

    def store(self, directory: Location) -> str | None:
        """A URL by which this task reaches the job's directory; None until the job has opened one."""
        store = find_store(self._courier.run, self._address, Folder.at(directory).url, None)
        return store.url if store else None

    def is_reachable(self) -> bool:
        return self._courier.run_within(e.Clock(), _GLANCE_SECONDS) is not None

    def close(self) -> None:
        self._courier.close()
