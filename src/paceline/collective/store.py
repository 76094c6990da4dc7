"""The key-value store through which a group's ranks find each other. `TCPStore` would listen everywhere."""

import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from paceline.protocol.view import JobAccess


class KeyNotGiven(dist.DistStoreError):
    """A wait in the store has ended without its key."""


class CoordinatorStore(dist.Store):
    """A `torch.distributed` store whose keys the coordinator keeps under `prefix`. All groups rendezvous in one."""

    def __init__(self, job: JobAccess, prefix: str, is_wanted: Callable[[], bool], timeout: float) -> None:
        super().__init__()
        self._job = job
        self._prefix = prefix
        self._is_wanted = is_wanted
        self._timeout = timeout

    def set(self, key: str, value: str | bytes) -> None:
        """Publishes a key to the other ranks."""
        self._job.put("store", f"{self._prefix}/{key}", value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        """Waits for a key. It raises on a timeout or if the group is not wanted, so that no connection is begun."""
        deadline, pause = time.monotonic() + self._timeout, 0.001
        while self._is_wanted():
            if (value := self._job.get("store", f"{self._prefix}/{key}")) is not None:
                return value
            if time.monotonic() > deadline:
                raise KeyNotGiven(f"No worker has set {key}.")
            time.sleep(pause)
            pause = min(2 * pause, 0.05)
        raise KeyNotGiven("The group has been given up.")

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """Waits for all keys, with the store's own timeout."""
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        """Whether all keys are set, without waiting."""
        return all(self._job.get("store", f"{self._prefix}/{key}") is not None for key in keys)
