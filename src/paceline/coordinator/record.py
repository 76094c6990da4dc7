"""Finds out how the run in a directory is doing."""

import time
from collections import Counter

import msgspec

from paceline.coordinator import remote
from paceline.coordinator.core import RunRecord
from paceline.errors import CheckpointError, ClusterError
from paceline.protocol.coordinator.status import FaultTotal, Status
from paceline.storage.archive import RECORD, Archive
from paceline.storage.folder import Location

_FRESH_SECONDS = 60


def _decode(data: bytes) -> RunRecord:
    record = msgspec.json.decode(data, type=RunRecord)
    if not all(0 <= fault.time <= 1e11 for fault in record.status.faults):
        raise ValueError("a fault's time is no date")
    return record


def has_finished_without(directory: Location, address: str, role: str, index: int) -> bool:
    """Whether the job at `address` went on without this task or never saw it, and has finished since."""
    try:
        record = _decode(Archive(directory).read_record() or b"")
    except (ValueError, RecursionError, CheckpointError):
        return False
    states = [task.state for task in record.status.tasks if (task.role, task.index) == (role, index)]
    return record.address == address and record.status.state == "finished" and states in ([], ["lost"], ["left"])


def read_status(directory: Location) -> Status:
    """From the coordinator if the job runs and can be reached, else as it last wrote down."""
    archive = Archive(directory)
    data = archive.read_record()
    if data is None:
        raise CheckpointError(f"No job has run in {archive.directory}. Give the `directory` of a Session.")
    try:
        record = _decode(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{archive.directory}/{RECORD} is damaged: {error}. The next run writes it anew."
        ) from None
    status = record.status
    status.time = record.time
    if not status.totals:  # An earlier release kept none.
        counts = Counter((fault.kind, fault.role, fault.index) for fault in status.faults)
        status.totals = [FaultTotal(*key, count) for key, count in counts.items()]
    if status.state not in ("finished", "failed"):
        fresh = time.time() - record.time < _FRESH_SECONDS
        is_refused = False
        try:
            if fresh and record.address and (live := remote.status(record.address, timeout=1)):
                return live
        except ClusterError:
            is_refused = True  # Without the job's secret, the record is all there is.
        if not fresh or (record.address and not is_refused):
            status.state, status.waiting = "stopped", ""
    if status.state not in ("starting", "training"):
        status.waiting_seconds = 0.0
        for task in status.tasks:
            if task.state not in ("finished", "left", "lost"):
                task.state = "finished" if status.state == "finished" else "stopped"
    return status
