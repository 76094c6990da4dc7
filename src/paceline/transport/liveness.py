"""Decides when a task is dead. Silence alone never is: it has to be gone, or out of reach for a lease."""

import os
import socket
from collections.abc import Callable, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


def boot_id() -> str:
    """Changes when the host restarts."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{psutil.boot_time():.0f}"


def process_space() -> str:
    """Equal in two processes only if a pid means the same to both."""
    with suppress(OSError):
        return boot_id() + os.readlink("/proc/self/ns/pid")
    return socket.gethostname()


@dataclass
class _Peer:
    """When a task was last heard and probed, and since when it has been out of reach."""

    pid: int | None
    heard: float
    probed: float
    out_of_reach: float | None = None


class Liveness:
    """Heartbeats end a silent connection after 0.6 of the lease at most; the rest is for reconnecting.

    Its clock counts only time in which it was being ticked, so a stalled coordinator expires nobody.
    """

    def __init__(self, lease: float, is_connected: Callable[[str], bool], pid_of: Callable[[str], int | None]) -> None:
        """A task has a pid only if it is on this host."""
        self._lease = lease
        self._is_connected = is_connected
        self._pid_of = pid_of
        self._peers: dict[str, _Peer] = {}
        self._local: dict[str, _Peer] = {}
        self.now = 0.0
        self._probes_until = lease
        """No task can be out of reach unless a connection was lost, or has never been made."""

    def heard(self, name: str) -> None:
        """Notes a sign of life from a task."""
        if peer := self._peers.get(name):
            peer.heard, peer.out_of_reach = self.now, None

    def tick(self, elapsed: float, tasks: Set[str], has_lost_a_connection: bool = True) -> list[tuple[str, str]]:
        """Those of `tasks` that are lost, and why."""
        before, self.now = self.now, self.now + min(elapsed, self._lease / 10)
        if tasks != self._peers.keys():
            known = self._peers
            self._peers = {name: known.get(name) or _Peer(self._pid_of(name), self.now, self.now) for name in tasks}
            self._local = {name: peer for name, peer in self._peers.items() if peer.pid is not None}
            has_lost_a_connection = True
        if has_lost_a_connection:
            self._probes_until = self.now + self._lease
        probes = self.now <= self._probes_until
        lost = []
        long_ago = self.now - self._lease / 20
        for name, peer in (self._peers if probes else self._local).items():
            if peer.heard >= before:
                continue
            if peer.pid is not None and not _is_running(peer.pid):
                lost.append((name, "its process ended"))
            elif probes and peer.heard <= long_ago and peer.probed <= long_ago:
                peer.probed = self.now
                if self._is_connected(name):
                    peer.out_of_reach = None
                elif peer.out_of_reach is None:
                    peer.out_of_reach, self._probes_until = self.now, self.now + self._lease
                elif self.now - peer.out_of_reach >= self._lease * 0.25:
                    lost.append((name, "its lease ran out"))
        return lost


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True
