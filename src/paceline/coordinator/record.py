"""Finds out how the run in a directory is doing."""

import time

import msgspec

from paceline.coordinator import client
from paceline.coordinator.desk import RunRecord
from paceline.errors import CheckpointError
from paceline.protocol.status import Status
from paceline.storage.archive import RECORD, Archive
from paceline.storage.folder import Location

_FRESH_SECONDS = 60


def read_status(directory: Location) -> Status:
    """From the coordinator if the job runs and can be reached, else as it last wrote down."""
    archive = Archive(directory)
    data = archive.read_record()
    if data is None:
        raise CheckpointError(f"No job has run in {archive.directory}. Give the `directory` of a Session.")
    try:
        record = msgspec.json.decode(data, type=RunRecord)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CheckpointError(
            f"{archive.directory}/{RECORD} is damaged: {error}. The next run writes it anew."
        ) from None
    status = record.status
    if status.state not in ("finished", "failed"):
        fresh = time.time() - record.time < _FRESH_SECONDS
        if fresh and record.address and (live := client.status(record.address, timeout=1)):
            return live
        if record.address or not fresh:
            status.state, status.waiting = "stopped", ""
    if status.state not in ("starting", "training"):
        for task in status.tasks:
            if task.state not in ("finished", "left", "lost"):
                task.state = "finished" if status.state == "finished" else "stopped"
    return status
