"""The machine's events on the local disk, from which a restarted coordinator goes on as if nothing happened.

The file is a snapshot and the events since, each behind its length. It is flushed before any reply
is sent; a request that has had none is repeated by its task anyway. It is not synced: it outlives
the process, and a checkpoint outlives the host.
"""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from paceline.protocol.machine import Machine
from paceline.protocol.messages import Event, Ready, Request

_COMPACT_AFTER = 2 << 20
_HEAD = 8
"""Bytes before an entry: one that says whether it is abridged, then its length."""


class EventLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._encode = msgspec.msgpack.Encoder().encode
        self._file = path.open("ab")
        self._room = 0
        self._usual = (b"", b"")
        """The latest gradient's rates and flags. They grow with the model, and most gradients repeat them."""

    def recover(self) -> Machine:
        self.flush()
        entries = _entries(self._path.read_bytes())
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
        """`machine` has handled `event`."""
        is_abridged = False
        if isinstance(event, Request) and isinstance(ready := event.body, Ready):
            is_abridged, self._usual = (ready.rates, ready.present) == self._usual, (ready.rates, ready.present)
            if is_abridged:
                event = Request(event.sender, event.number, msgspec.structs.replace(ready, rates=b"", present=b""))
        self._room -= self._file.write(_framed(self._encode(event), is_abridged))
        if self._room < 0:
            self._compact(machine)

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _compact(self, machine: Machine) -> None:
        """The room grows with the snapshot, so that writing those takes a fixed share however large the job."""
        draft = self._path.with_suffix(".draft")
        self._room = _COMPACT_AFTER + draft.write_bytes(_framed(self._encode(machine), False))
        draft.replace(self._path)
        self._file.close()
        self._file, self._usual = self._path.open("ab"), (b"", b"")


def _framed(data: bytes, is_abridged: bool) -> bytes:
    return bytes([is_abridged]) + len(data).to_bytes(_HEAD - 1) + data


def _entries(data: bytes) -> Iterator[tuple[bool, bytes]]:
    start = _HEAD
    while (stop := start + int.from_bytes(data[start - _HEAD + 1 : start])) <= len(data):
        yield bool(data[start - _HEAD]), data[start:stop]
        start = stop + _HEAD
