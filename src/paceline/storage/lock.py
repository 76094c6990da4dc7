"""Keeps a second job out of a run's directory: a kernel lock on a disk that has them, a lease elsewhere."""

import errno
import fcntl
import os
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

import msgspec
import psutil

from paceline import addresses
from paceline.errors import CheckpointError
from paceline.storage.folder import UNSUPPORTED, Folder

LOCK = "lock.json"
LAPSE_SECONDS = 60.0
RENEW_SECONDS = 10.0


class LockOwner(msgspec.Struct, frozen=True):
    """The contents of `lock.json`: which process holds the lock, and when it last wrote the file."""

    host: str
    pid: int
    time: float
    token: str = ""
    address: str = ""
    """Its coordinator's address, unless that is loopback or a wildcard, which any host could have."""


def _this_process(time: float, token: str = "", address: str = "") -> LockOwner:
    return LockOwner(socket.gethostname(), os.getpid(), time, token, address)


def _is_unique(address: str) -> bool:
    host = addresses.split(address)[0]
    return not addresses.is_loopback(host) and host not in ("0.0.0.0", "::")


def _read_holder(data: bytes | None) -> LockOwner | None:
    try:
        return msgspec.json.decode(data or b"", type=LockOwner)
    except (ValueError, RecursionError):
        return None


def _in_use(folder: Folder, holder: LockOwner | None, advice: str = "") -> CheckpointError:
    who = f" (host {holder.host}, pid {holder.pid})" if holder else ""
    return CheckpointError(
        f"{folder.url} is in use by another job{who}. Stop that job, or use another directory.{advice}"
    )


def _lost(folder: Folder, holder: LockOwner | None = None) -> CheckpointError:
    cause = f"another job has it (host {holder.host}, pid {holder.pid})" if holder else f"{LOCK} was deleted"
    return CheckpointError(
        f"This job has lost its lock on {folder.url}, as {cause}, so it saves nothing more there. "
        "Stop a job before you delete its directory or start another in it."
    )


# The kernel lets a process take its own lock again, and drops the lock when the process closes any
# descriptor of the file. So the process notes what it holds, by (pid, device, inode), and looks before it
# opens. `_guard` covers `_held` and the opening.
_guard = threading.Lock()
_held: set[tuple[int, int, int]] = set()


def _key(status: os.stat_result) -> tuple[int, int, int]:
    return os.getpid(), status.st_dev, status.st_ino


class DiskLock:
    """A POSIX record lock: it ends with its process, and a forked child does not inherit it."""

    def __init__(self, folder: Folder, clock: Callable[[], float]) -> None:
        self._folder = folder
        holder = _this_process(clock())
        with _guard:
            with suppress(FileNotFoundError):
                if _key(os.stat(folder.path(LOCK))) in _held:
                    raise _in_use(folder, holder, " A session that is still open in this process counts.")
            self._descriptor = os.open(folder.path(LOCK), os.O_RDWR | os.O_CREAT, 0o666)
            try:
                self._key = _key(os.fstat(self._descriptor))
                self.renew()
                os.ftruncate(self._descriptor, 0)
                os.write(self._descriptor, msgspec.json.encode(holder))
            except BaseException:
                os.close(self._descriptor)
                raise
            _held.add(self._key)

    def renew(self, *, force: bool = False) -> None:
        """Takes the lock again, in case this process lost it by reading the file, as a backup would."""
        if not self._is_in_place():
            raise _lost(self._folder)
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            raise _in_use(self._folder, _read_holder(os.pread(self._descriptor, 4096, 0))) from None

    def release(self) -> None:
        """Gives the lock back, and leaves its file."""
        # The file stays: if it went, two jobs could each lock a different file of this name.
        with _guard:
            _held.discard(self._key)
            os.close(self._descriptor)

    def _is_in_place(self) -> bool:
        """A lock on a deleted file keeps nobody out. While the file is open, no other can get its inode."""
        try:
            return _key(os.stat(self._folder.path(LOCK))) == self._key
        except (FileNotFoundError, NotADirectoryError):
            return False


class LeaseLock:
    """A lease, for stores without kernel locks: a file that names its holder, and lapses unless it is renewed.

    Stores share no way to compare and swap, so two jobs that start in the same instant may both take it.
    The one that wrote first finds out when it renews or publishes.
    """

    def __init__(self, folder: Folder, clock: Callable[[], float], address: str = "") -> None:
        self._folder = folder
        self._clock = clock
        self._address = address if address and _is_unique(address) else ""
        self._token = secrets.token_hex(8)
        holder = self._holder()
        if holder and not self._is_dead(holder):
            left = holder.time + LAPSE_SECONDS - clock()
            if left > 0:
                raise _in_use(folder, holder, f" If that job is dead, its lock lapses in {left:.0f} s.")
        self._write()
        if (holder := self._holder()) and holder.token != self._token:
            raise _in_use(folder, holder)

    def renew(self, *, force: bool = False) -> None:
        """Raises if the lease is lost. Extends it if `RENEW_SECONDS` have passed, or with `force`."""
        age = self._clock() - self._renewed
        try:
            # A lease that is gone is not written anew: another job may have come and finished meanwhile.
            if (holder := self._holder()) is None or holder.token != self._token:
                raise _lost(self._folder, holder)
            if force or age >= RENEW_SECONDS:
                self._write()
        except CheckpointError:
            raise
        except Exception:
            if force or age >= LAPSE_SECONDS:  # a store may be away for as long as the lease lasts
                raise

    def release(self) -> None:
        """Deletes the lease, unless another job has taken it."""
        holder = self._holder()
        if holder and holder.token == self._token:
            self._folder.delete(LOCK)

    def _is_dead(self, holder: LockOwner) -> bool:
        """Only one coordinator can be at an address, so one that held the lock from ours has been replaced."""
        if self._address and holder.address == self._address:
            return True
        return holder.host == socket.gethostname() and not psutil.pid_exists(holder.pid)

    def _holder(self) -> LockOwner | None:
        return _read_holder(self._folder.read(LOCK, 4096))

    def _write(self) -> None:
        now = self._clock()
        self._folder.replace(LOCK, msgspec.json.encode(_this_process(now, self._token, self._address)))
        self._renewed = now


def take_lock(folder: Folder, clock: Callable[[], float], address: str) -> DiskLock | LeaseLock:
    """Locks the folder with a kernel lock if it can, and otherwise with a lease. Raises if another job has it."""
    if folder.is_local:
        try:
            return DiskLock(folder, clock)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, *UNSUPPORTED):  # NFS without its lock service, Lustre, some FUSE
                raise
    return LeaseLock(folder, clock, address)
