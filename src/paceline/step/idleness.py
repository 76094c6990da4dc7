"""Names workers that get no work, since a job then costs more than it gives and looks healthy."""

from collections.abc import Callable

from paceline.cluster import Cluster
from paceline.data.base import FileSource, Source
from paceline.protocol.worker.protocol import WorkerProtocol

_IDLE_BATCHES = 3
"""In a row. An epoch's last batch may well be too short for all."""


class Idleness:
    """The loader tells it of each call and batch."""

    def __init__(self, protocol: WorkerProtocol, cluster: Cluster, warn_once: Callable[[str], None]) -> None:
        self._protocol = protocol
        self._cluster = cluster
        self._warn_once = warn_once
        self._idle = 0
        self._has_worked = self._has_seen_start = False
        self._files: int | None = None
        """How many there are, if all the call's epochs have fewer than one for each worker."""
        self._first_step = 0

    def begin_call(self, source: Source, epochs: int | None) -> None:
        """Before its first batch."""
        self._idle, self._files = 0, None
        self._has_worked = self._has_seen_start = False
        if isinstance(source, FileSource) and epochs and self._protocol.view.current:
            files = source.length or 0
            self._files = files if files * epochs < self._cluster.num_workers else None
            self._first_step = self._protocol.view.step

    def note_batch(self, has_work: bool, is_first: bool) -> None:
        """After each batch in which this worker was to have a slice. One that joins late may see only the last."""
        self._has_seen_start |= is_first
        self._has_worked |= has_work
        self._idle = 0 if has_work else self._idle + 1
        if self._idle == _IDLE_BATCHES:
            self._warn_of_small_batches()

    def end_call(self) -> None:
        """After a call that has run to its end."""
        if self._has_worked:
            return
        if self._idle and self._has_seen_start:
            self._warn_of_small_batches()
        elif self._files and self._protocol.view.step > self._first_step:
            self._warn_once(
                f"Worker {self._cluster.index} has had no work, as {self._cluster.num_workers} workers share Shards "
                f"of {self._files} files. Split the data into more files, or use fewer workers."
            )

    def _warn_of_small_batches(self) -> None:
        self._warn_once(
            f"Worker {self._cluster.index} gets no work, as the batches cannot be cut, or have fewer than two examples "
            "for each slice. Use larger batches with their examples on the first axis, or fewer workers."
        )
