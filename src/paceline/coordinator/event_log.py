"""The machine's events on the local disk, from which a restarted coordinator goes on as if nothing happened.

The file is a snapshot and the events since, each behind its length. It is flushed before any reply
is sent; a request that has had none is repeated by its task anyway. It is not synced: it outlives
the process, and a checkpoint outlives the host. While the disk is full, the log is in memory alone.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from paceline.protocol.coordinator.machine import Machine
from paceline.protocol.messages import Event, Ready, Request

_log = logging.getLogger("paceline")
_COMPACT_AFTER = 2 << 20
_HEAD = 8
"""Bytes before an entry: one that says whether it is abridged, then its length."""


class EventLog:
    """The log in memory, and as much of it on disk as fits. `Service` appends to it and recovers from it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._draft = path.with_suffix(".draft")
        self._encode = msgspec.msgpack.Encoder().encode
        self._data = bytearray(path.read_bytes() if path.exists() else b"")
        self._file: BinaryIO | None = None
        self._written = self._limit = 0
        self._has_warned = False
        self._usual = (b"", b"")
        """The latest gradient's rates and flags. They grow with the model, and most gradients repeat them."""

    def recover(self) -> Machine:
        """Rebuilds the machine from the snapshot and the events, and begins a new log with it."""
        entries = _entries(bytes(self._data))
        _, snapshot = next(entries, (False, b""))
        machine = msgspec.msgpack.decode(snapshot, type=Machine) if snapshot else Machine()
        decoder: msgspec.msgpack.Decoder[Event] = msgspec.msgpack.Decoder(Event)
        usual = (b"", b"")
        for is_abridged, entry in entries:
            event = decoder.decode(entry)
            if isinstance(event, Request) and isinstance(ready := event.body, Ready):
                ready.rates, ready.present = usual = usual if is_abridged else (ready.rates, ready.present)
            machine.handle(event)
        self._compact(machine)
        return machine

    def append(self, event: Event, machine: Machine) -> None:
        """Adds an event that `machine` has handled. A log that has grown long is replaced by a snapshot."""
        is_abridged = False
        if isinstance(event, Request) and isinstance(ready := event.body, Ready):
            is_abridged = (ready.rates, ready.present) == self._usual
            self._usual = (ready.rates, ready.present)
            if is_abridged:
                event = msgspec.structs.replace(event, body=msgspec.structs.replace(ready, rates=b"", present=b""))
        self._data += _framed(self._encode(event), is_abridged)
        if len(self._data) > self._limit:
            self._compact(machine)

    def flush(self) -> None:
        """Writes the new events to the file."""
        try:
            while self._file and self._written < len(self._data):
                self._written += self._file.write(self._data[self._written :])
        except OSError as error:
            self._give_up_file(error)

    def close(self) -> None:
        """Flushes and closes the file."""
        self.flush()
        self._close_file()

    def _close_file(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _compact(self, machine: Machine) -> None:
        """The room grows with the snapshot, so that writing those takes a fixed share however large the job."""
        self._data = bytearray(_framed(self._encode(machine), False))
        self._usual = (b"", b"")
        self._limit = _COMPACT_AFTER + 2 * len(self._data)
        self._close_file()
        try:
            self._written = self._draft.write_bytes(self._data)
            self._draft.replace(self._path)
            self._file = self._path.open("ab", buffering=0)
        except OSError as error:
            self._give_up_file(error)

    def _give_up_file(self, error: OSError) -> None:
        """Until the next snapshot. A file that lacks events would mislead a restarted coordinator."""
        self._close_file()
        for path in (self._path, self._draft):
            with suppress(FileNotFoundError):
                path.unlink()
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "The coordinator cannot write to %s: %s. Training goes on, but if the coordinator dies, the job goes "
                "back to its last checkpoint. Free some space there, or set TMPDIR.",
                self._path.parent,
                error.strerror,
            )


def _framed(data: bytes, is_abridged: bool) -> bytes:
    return bytes([is_abridged]) + len(data).to_bytes(_HEAD - 1) + data


def _entries(data: bytes) -> Iterator[tuple[bool, bytes]]:
    start = _HEAD
    while (stop := start + int.from_bytes(data[start - _HEAD + 1 : start])) <= len(data):
        yield bool(data[start - _HEAD]), data[start:stop]
        start = stop + _HEAD
