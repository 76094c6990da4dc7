"""The machine's events on the local disk, from which a restarted coordinator goes on as if nothing happened.

The file is a snapshot and the events since, each behind its length. An event is written before its
replies are sent. It is not synced: it outlives the process, and a checkpoint outlives the host.
"""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from paceline.protocol.machine import Machine
from paceline.protocol.messages import Event

_COMPACT_AFTER = 2 << 20


class EventLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._encoder = msgspec.msgpack.Encoder()
        self._file = path.open("ab", buffering=0)
        self._room = 0

    def recover(self) -> Machine:
        entries = _entries(self._path.read_bytes())
        snapshot = next(entries, None)
        machine = msgspec.msgpack.decode(snapshot, type=Machine) if snapshot else Machine()
        decoder: msgspec.msgpack.Decoder[Event] = msgspec.msgpack.Decoder(Event)
        for entry in entries:
            machine.handle(decoder.decode(entry))
        self._compact(machine)
        return machine

    def append(self, event: Event, machine: Machine) -> None:
        """`machine` has handled `event`."""
        self._room -= self._file.write(_framed(self._encoder.encode(event)))
        if self._room < 0:
            self._compact(machine)

    def close(self) -> None:
        self._file.close()

    def _compact(self, machine: Machine) -> None:
        draft = self._path.with_suffix(".draft")
        self._room = _COMPACT_AFTER + draft.write_bytes(_framed(self._encoder.encode(machine)))
        draft.replace(self._path)
        self._file.close()
        self._file = self._path.open("ab", buffering=0)


def _framed(data: bytes) -> bytes:
    return len(data).to_bytes(8) + data


def _entries(data: bytes) -> Iterator[bytes]:
    start = 8
    while (stop := start + int.from_bytes(data[start - 8 : start])) <= len(data):
        yield data[start:stop]
        start = stop + 8
