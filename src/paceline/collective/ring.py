"""Sums dense gradients in memory that the workers of one host share.

There is one sum, in as many parts as workers. Each worker starts a part with its own gradient, and
then adds to each other part after its neighbour has. So all work at once, and in a fixed order.
"""

import os
import select
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import msgspec
import torch
from torch import Tensor

from paceline.collective.flats import bytes_for, make_flats
from paceline.collective.group import Collective, CollectiveFailed, pauses
from paceline.tensors import rules
from paceline.tracing import phases
from paceline.transport import shared_memory

_RELEASED, _PASSED, _DONE = b"rpd"

_SPIN_SECONDS = 0.002
"""An idle core takes longer to wake than most of these waits last."""


class _RingOffer(msgspec.Struct, array_like=True):
    """What a worker tells the others, so that they can open its shared memory and its pipe."""

    pid: int
    descriptor: int
    inode: int
    memory: shared_memory.Handle | None


class Ring:
    """The shared memory, and a pipe for each worker on which the others signal their progress. A `Reducer` owns it."""

    def __init__(self, rank: int, memory: memoryview, read_pipe: int, write_pipes: list[int], timeout: float) -> None:
        self.rank = rank
        self.size = len(write_pipes)
        header = _header(self.size)
        self.squares = memory[: 8 * self.size].cast("d")
        self.memory = memory[header:]
        self._read_pipe = read_pipe
        self._write_pipes = write_pipes
        self._timeout = timeout
        self._poller = select.poll()
        self._poller.register(read_pipe, select.POLLIN)
        self._received: Counter[int] = Counter()
        self._has_released = False

    @classmethod
    def connect(cls, collective: Collective, size: int, is_wanted: Callable[[], bool]) -> "Ring | None":
        """Maps `size` bytes on all ranks. None, on every rank, unless all are on one host that has the memory."""
        size += _header(collective.size)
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
            return cls(
                collective.rank, memory, os.dup(opened[0]), [os.dup(pipe) for pipe in write_pipes], collective.timeout
            )
        finally:
            for descriptor in opened:
                os.close(descriptor)

    def release(self) -> None:
        """Tells the others that this worker has finished reading the last sum."""
        if not self._has_released:
            self._signal_all(_RELEASED)
        self._has_released = True

    def begin(self, is_wanted: Callable[[], bool]) -> None:
        """Waits until no worker reads the last sum any more."""
        self.release()
        self._await(_RELEASED, self.size - 1, is_wanted)
        self._has_released = False

    def end(self, is_wanted: Callable[[], bool]) -> None:
        """Waits until every worker has added to every part."""
        self._signal_all(_DONE)
        self._await(_DONE, self.size - 1, is_wanted)

    def pass_on(self, is_wanted: Callable[[], bool]) -> None:
        """Gives this worker's part to the previous rank, and waits for that of the next rank."""
        os.write(self._write_pipes[self.rank - 1], bytes([_PASSED]))
        self._await(_PASSED, 1, is_wanted)

    def close(self) -> None:
        """Closes the pipes. The memory is unmapped when its last tensor is freed."""
        for descriptor in (self._read_pipe, *self._write_pipes):
            os.close(descriptor)

    def _signal_all(self, signal: int) -> None:
        for rank, pipe in enumerate(self._write_pipes):
            if rank != self.rank:
                os.write(pipe, bytes([signal]))

    def _await(self, signal: int, count: int, is_wanted: Callable[[], bool]) -> None:
        before = phases.enter("wait")
        waits, deadline = pauses(), time.monotonic() + self._timeout
        spins_until = time.monotonic() + _SPIN_SECONDS
        while self._received[signal] < count:
            spins = time.monotonic() < spins_until
            if self._poller.poll(0 if spins else 1000 * next(waits)):
                self._received.update(os.read(self._read_pipe, 4096))
            elif spins:
                os.sched_yield()
            elif time.monotonic() > deadline or not is_wanted():
                raise CollectiveFailed("A worker is late, or the membership changed.")
        self._received[signal] -= count
        phases.enter(before)


class RingSum:
    """Lays one set of dense gradients out in a `Ring` and sums them there. A `Reducer` uses it like a `BucketSum`."""

    def __init__(self, ring: Ring, parameters: Sequence[Tensor], indices: Sequence[int]) -> None:
        assert bytes_for(parameters, indices) <= len(ring.memory)
        self._ring = ring
        flats = make_flats(parameters, indices, ring.memory)
        self.views = {index: view for flat in flats for index, view in flat.views.items()}
        parts = list(zip(*(flat.parts(ring.size) for flat in flats), strict=True)) or [()] * ring.size
        order = parts[ring.rank :] + parts[: ring.rank]
        self._rounds = [
            [
                (index, start, stop, _elements(self.views[index], start, stop))
                for _, some in part
                for index, start, stop in some
            ]
            for part in order
        ]
        self._last = [tensor for tensor, _ in order[-1]]

    def finish(self, gradients: Mapping[int, Tensor], share: float, is_wanted: Callable[[], bool]) -> float:
        """Leaves the sums in `views`, and gives their squared norm."""
        ring = self._ring
        own = {index: _like(view, gradients[index]) for index, view in self.views.items() if index in gradients}
        ring.begin(is_wanted)
        for number, pieces in enumerate(self._rounds):
            if number:
                ring.pass_on(is_wanted)
            for index, start, stop, total in pieces:
                if index in own and number:
                    total.add_(_elements(own[index], start, stop), alpha=share)
                elif index in own:
                    torch.mul(_elements(own[index], start, stop), share, out=total)
                elif not number:
                    total.zero_()
        ring.squares[ring.rank] = rules.squared_norm(self._last)
        ring.end(is_wanted)
        return sum(ring.squares)

    def take(self, own: Mapping[int, Tensor], scale: float) -> dict[int, Tensor]:
        """Copies the sums, times `scale`, into the worker's own gradients: optimizers and scripts may change them."""
        taken = {}
        for index, view in self.views.items():
            target = own.get(index)
            if target is None or target.is_sparse or target.stride() != view.stride() or target.requires_grad:
                target = torch.empty_like(view)
            taken[index] = target.copy_(view) if scale == 1 else torch.mul(view, scale, out=target)
        self._ring.release()
        return taken


def _elements(tensor: Tensor, start: int, stop: int) -> Tensor:
    return tensor.as_strided((stop - start,), (1,), tensor.storage_offset() + start)


def _like(view: Tensor, gradient: Tensor) -> Tensor:
    if gradient.is_sparse or gradient.stride() != view.stride() or gradient.requires_grad:
        return torch.empty_like(view).copy_(gradient.detach().to_dense())
    return gradient


def _header(ranks: int) -> int:
    return -(-ranks // 8) * 64


def _open(offer: _RingOffer) -> int | None:
    """For reading too, so that a write never fails after its reader has died."""
    path = f"/proc/{offer.pid}/fd/{offer.descriptor}"
    try:
        return os.open(path, os.O_RDWR) if os.readlink(path) == f"pipe:[{offer.inode}]" else None
    except OSError:
        return None
