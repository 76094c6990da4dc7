"""The memory that the workers of one host share, and the signals by which they take turns in it."""

import os
import select
import time
from collections.abc import Callable

import msgspec

from paceline.collective.group import SPIN_SECONDS, Collective, CollectiveFailed, pauses
from paceline.tracing import phases
from paceline.transport import shared_memory

WINDOW_BYTES = 4 << 20
_SLOT_BYTES, _LENGTH = 1 << 14, 8
_PASSED, _DONE, _POSTED = 0, 1, 2
"""Signals. `_POSTED` and the number after it are for the two sets of slots."""


class _RingOffer(msgspec.Struct, array_like=True):
    """What a worker tells the others, so that they can open its shared memory and its pipe."""

    pid: int
    descriptor: int
    inode: int
    memory: shared_memory.Handle | None


class Ring:
    """Two buffers for sums, two slots a worker for messages, and a pipe on which each hears of the others' progress.

    The two take turns. No worker can be a whole turn ahead, so none overwrites what another still reads.
    """

    def __init__(self, collective: Collective, memory: memoryview, read_pipe: int, write_pipes: list[int]) -> None:
        self.rank = collective.rank
        self.size = size = collective.size
        self._group = collective.group
        self.buffers = [memory[:WINDOW_BYTES], memory[WINDOW_BYTES : 2 * WINDOW_BYTES]]
        slots = [memory[2 * WINDOW_BYTES + at * _SLOT_BYTES :][:_SLOT_BYTES] for at in range(2 * size)]
        self._slots = [slots[:size], slots[size:]]
        self.turn = 0
        """The buffer for the next window."""
        self._posts = 0
        self._read_pipe = read_pipe
        self._write_pipes = write_pipes
        self._others = [pipe for rank, pipe in enumerate(write_pipes) if rank != self.rank]
        self._poller = select.poll()
        self._poller.register(read_pipe, select.POLLIN)
        self._received = [0] * (_POSTED + 2)

    @classmethod
    def connect(cls, collective: Collective, is_wanted: Callable[[], bool]) -> "Ring | None":
        """None, on every rank, unless all are on one host that has the memory."""
        size = 2 * (WINDOW_BYTES + collective.size * _SLOT_BYTES)
        created = shared_memory.create(size) if collective.rank == 0 else None
        opened = [*os.pipe(), *([created[0].descriptor] if created else [])]
        try:
            own = _RingOffer(os.getpid(), opened[0], os.fstat(opened[0]).st_ino, created[0] if created else None)
            gathered = collective.gather(msgspec.msgpack.encode(own), is_wanted)
            offers = [msgspec.msgpack.decode(data, type=_RingOffer) for data in gathered]
            memory = shared_memory.attach(offers[0].memory, size) if offers[0].memory else None
            write_pipes = [pipe for offer in offers if memory and (pipe := _open(offer)) is not None]
            opened += write_pipes
            is_ready = memory is not None and len(write_pipes) == len(offers)
            if set(collective.gather(bytes([is_ready]), is_wanted)) != {b"\1"}:
                return None
            assert memory is not None
            return cls(collective, memory, os.dup(opened[0]), [os.dup(pipe) for pipe in write_pipes])
        finally:
            for descriptor in opened:
                os.close(descriptor)

    def pass_on(self, is_wanted: Callable[[], bool]) -> None:
        """Gives this worker's part to the previous rank, and waits for that of the next rank."""
        os.write(self._write_pipes[self.rank - 1], bytes([_PASSED]))
        self._await(_PASSED, 1, is_wanted)

    def end(self, is_wanted: Callable[[], bool]) -> None:
        """Waits until every worker has added to every part."""
        self.turn = 1 - self.turn
        self._signal_all(_DONE)
        self._await(_DONE, self.size - 1, is_wanted)

    def post(self, data: bytes) -> None:
        """Leaves a message for all, or only its length if it does not fit."""
        self._posts += 1
        framed = len(data).to_bytes(_LENGTH) + data * (_LENGTH + len(data) <= _SLOT_BYTES)
        self._slots[self._posts % 2][self.rank][: len(framed)] = framed
        self._signal_all(_POSTED + self._posts % 2)

    def collect(self, is_wanted: Callable[[], bool]) -> list[bytes]:
        """Every worker's message, by rank. Empty if one did not fit."""
        self._await(_POSTED + self._posts % 2, self.size - 1, is_wanted)
        slots = self._slots[self._posts % 2]
        stops = [_LENGTH + int.from_bytes(slot[:_LENGTH]) for slot in slots]
        fits = max(stops) <= _SLOT_BYTES
        return [bytes(slot[_LENGTH:stop]) for slot, stop in zip(slots, stops, strict=True)] if fits else []

    def close(self) -> None:
        """Closes the pipes. The memory is unmapped when its last tensor is freed."""
        for descriptor in (self._read_pipe, *self._write_pipes):
            os.close(descriptor)

    def _signal_all(self, signal: int) -> None:
        for pipe in self._others:
            os.write(pipe, bytes([signal]))

    def _await(self, signal: int, count: int, is_wanted: Callable[[], bool]) -> None:
        received = self._received
        if received[signal] < count:
            before, waits = phases.enter("wait"), None
            spins_until = time.monotonic() + SPIN_SECONDS
            while received[signal] < count:
                waits = waits or (pauses(self._group) if time.monotonic() > spins_until else None)
                if self._poller.poll(1000 * next(waits) if waits else 0):
                    for each in os.read(self._read_pipe, 4096):
                        received[each] += 1
                elif waits is None:
                    os.sched_yield()
                elif not is_wanted():
                    raise CollectiveFailed("The membership changed.")
            phases.enter(before)
        received[signal] -= count


def _open(offer: _RingOffer) -> int | None:
    """For reading too, so that a write never fails after its reader has died."""
    path = f"/proc/{offer.pid}/fd/{offer.descriptor}"
    try:
        return os.open(path, os.O_RDWR) if os.readlink(path) == f"pipe:[{offer.inode}]" else None
    except OSError:
        return None
