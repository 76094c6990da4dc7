"""Memory that a worker shares with a server on its host.

It is a memfd: it has no name to leak, ignores a small /dev/shm, and is reached through the owner's
entry in /proc, which the kernel opens only to the same user.
"""

import fcntl
import mmap
import os
import secrets
import sys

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
