"""Memory that a worker shares with a server on its host, and a pipe by which the server says that it has written.

The memory is a memfd: it has no name to leak, ignores a small /dev/shm, and is reached through the owner's
entry in /proc, which the kernel opens only to the same user.
"""

import fcntl
import mmap
import os
import secrets
import select
import sys
import weakref
from contextlib import suppress

from msgspec import Struct

_NAME = "paceline"
_HEADER = 64


class Handle(Struct, frozen=True, array_like=True):
    """What another process on this host needs in order to attach to the memory."""

    pid: int
    descriptor: int
    nonce: bytes
    """Reading it back through the mapping proves that the two processes share a host."""


def create(size: int) -> tuple[Handle, memoryview] | None:
    """None where there is no such memory, or too little. Close the descriptor once the peer has attached."""
    if sys.platform != "linux":
        return None
    descriptor = os.memfd_create(_NAME, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.fchmod(descriptor, 0o600)
        os.posix_fallocate(descriptor, 0, _HEADER + size)  # An error now, and not SIGBUS at the first write.
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        memory = mmap.mmap(descriptor, _HEADER + size)
    except OSError:
        os.close(descriptor)
        return None
    nonce = secrets.token_bytes(16)
    memory[: len(nonce)] = nonce
    return Handle(os.getpid(), descriptor, nonce), memoryview(memory)[_HEADER:]


def attach(handle: Handle, size: int) -> memoryview | None:
    """None if the handle is from another host, or is not what `create` made."""
    path = f"/proc/{handle.pid}/fd/{handle.descriptor}"
    try:
        if not os.readlink(path).startswith(f"/memfd:{_NAME} "):
            return None
        with open(path, "r+b", buffering=0) as file:
            memory = mmap.mmap(file.fileno(), _HEADER + size)
    except (OSError, ValueError):
        return None
    return memoryview(memory)[_HEADER:] if memory[:16] == handle.nonce else None


class PipeReader:
    """Takes numbers from another process on this host. Unlike a message, they pass through no other thread."""

    def __init__(self) -> None:
        self._descriptor, writing = os.pipe()  # With a writer of its own, it never reads as ended.
        for descriptor in (self._descriptor, writing):
            weakref.finalize(self, os.close, descriptor)
        self.address = (self._descriptor, os.fstat(self._descriptor).st_ino)
        """For `PipeWriter.open`."""
        self._poller = select.poll()
        self._poller.register(self._descriptor, select.POLLIN)

    def latest(self, timeout: float) -> int | None:
        """The last of the numbers that have come since the previous call, or None after `timeout` seconds."""
        if not self._poller.poll(timeout * 1000):
            return None
        return int.from_bytes(os.read(self._descriptor, 4096)[-8:])


class PipeWriter:
    """The other process's end of a `PipeReader`."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def open(cls, pid: int, address: tuple[int, int]) -> "PipeWriter | None":
        """None unless the process has that pipe. It opens for reading too, so that a write survives its death."""
        path = f"/proc/{pid}/fd/{address[0]}"
        with suppress(OSError):
            if os.readlink(path) == f"pipe:[{address[1]}]":
                return cls(os.open(path, os.O_RDWR | os.O_NONBLOCK))
        return None

    def send(self, number: int) -> None:
        """Never waits. If the pipe is full, the number is lost."""
        with suppress(BlockingIOError):
            os.write(self._descriptor, number.to_bytes(8))
