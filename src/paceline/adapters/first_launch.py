"""What a run keeps from its first launch. A script needs it before any session opens, to size its schedule."""

from collections.abc import Callable
from contextlib import suppress

import msgspec

from paceline.cluster import Cluster
from paceline.errors import CheckpointError
from paceline.storage.archive import Archive
from paceline.storage.folder import Folder
from paceline.worker.process import WorkerProcess

FILE = "first_launch.json"


class FirstLaunch(msgspec.Struct, frozen=True):
    """The contents of that file in the run's directory."""

    workers: int
    """The global batch is a device's batch times this."""
    log_versions: list[int | str | None] = []
    """Of Lightning's loggers."""


def has_checkpoint(directory: str | None) -> bool:
    """As far as this worker can see."""
    return directory is not None and bool(Archive(directory).manifests())


def agree(cluster: Cluster, directory: str | None, begin: Callable[[], FirstLaunch]) -> tuple[FirstLaunch, bool, bool]:
    """The chief reads it, or `begin`s a run that has no checkpoint.

    Also gives whether the job resumes a run, and whether this process is the one that has begun the job.
    """

    def on_chief() -> bytes:
        is_resumed = has_checkpoint(directory)
        launch = _read(Folder.at(directory)) if directory and is_resumed else begin()
        if directory and not is_resumed:
            Folder.at(directory).create()
            Folder.at(directory).replace(FILE, msgspec.json.encode(launch))
        return msgspec.json.encode((launch, is_resumed))

    data, is_own = WorkerProcess.of(cluster).from_chief(on_chief)
    launch, is_resumed = msgspec.json.decode(data, type=tuple[FirstLaunch, bool])
    return launch, is_resumed or has_checkpoint(directory), is_own


def _read(folder: Folder) -> FirstLaunch:
    with suppress(msgspec.MsgspecError):
        if data := folder.read(FILE):
            return msgspec.json.decode(data, type=FirstLaunch)
    raise CheckpointError(
        f"{folder.url} has checkpoints, but no readable {FILE}, which gives the global batch. Restore it, or write "
        '{"workers": N} there, with the workers of the first launch. To start afresh, use another directory.'
    )
