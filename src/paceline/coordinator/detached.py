"""Starts the coordinator where no launcher does: detached, so that it outlives the chief that started it."""

import errno
import hashlib
import logging
import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from paceline import addresses
from paceline.cluster import Cluster
from paceline.coordinator.event_log import EventLog
from paceline.coordinator.remote import status
from paceline.errors import ClusterError
from paceline.transport.listener import Listener
from paceline.transport.liveness import boot_id

_log = logging.getLogger("paceline")


def ensure_running(cluster: Cluster, lease: float) -> None:
    """Starts a coordinator at the cluster's address, unless one answers there."""
    assert cluster.coordinator is not None
    if listener := _take_port(cluster, lease):
        with listener:
            scratch = _scratch_of(cluster.coordinator, cluster.job)
            options = ["--fd", str(listener.fileno()), "--scratch", str(scratch), "--address", cluster.coordinator]
            subprocess.run(
                [sys.executable, "-m", "paceline.coordinator", *options, "--detach"],
                pass_fds=[listener.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PACELINE_JOB": cluster.job},
                check=True,
            )


def wait_for_other_tasks(address: str, lease: float) -> None:
    """Keeps a finished chief alive, since a container or a Slurm step would take the coordinator with it."""
    began = time.monotonic()
    notice = 3 * lease
    while (now := status(address, timeout=0.5)) and (left := [task for task in now.tasks if task.connected]):
        if now.state == "training" and any((task.role, task.index) == ("worker", 0) for task in left):
            return  # Another process has taken this one's place.
        if time.monotonic() - began > notice:
            _log.warning(
                "The chief has finished, and waits for %s %d on %s.", left[0].role, left[0].index, left[0].host
            )
            notice *= 2
        time.sleep(0.05)


def forget_unless_claimed(scratch: Path, listener: Listener, lease: float) -> None:
    """Deletes a log that was left behind, unless one of its tasks connects and so shows that it is this job's."""
    events = EventLog(scratch / "events")
    tasks = list(events.recover().tasks)
    events.close()
    deadline = time.monotonic() + lease / 2
    while tasks and time.monotonic() < deadline:
        if any(listener.send(name.encode(), b"") for name in tasks):
            return
        time.sleep(0.05)
    for path in scratch.iterdir():
        if path.name != "boot":
            path.unlink()


def _take_port(cluster: Cluster, lease: float) -> socket.socket | None:
    """None if a coordinator has it."""
    assert cluster.coordinator is not None
    address = cluster.coordinator_listen_address
    deadline = time.monotonic() + lease / 2
    while True:
        try:
            return addresses.listen(address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise ClusterError(
                    f"The chief cannot listen on {address}: {error}. List an address of its own host."
                ) from None
        if status(cluster.coordinator, timeout=1):
            return None
        if time.monotonic() > deadline:
            raise ClusterError(
                f"Cannot start the coordinator: the port of {address} is in use by another program. "
                "End it, or list another port (PACELINE_PORT under torchrun, srun and mpirun)."
            )


def _scratch_of(address: str, job: str) -> Path:
    """The same folder each time, so that the log outlives a container's restart. It does not outlive a reboot."""
    name = hashlib.sha256(f"{address} {job}".encode()).hexdigest()[:16]
    scratch = Path(tempfile.gettempdir(), f"paceline-{os.getuid()}-{name}")
    scratch.mkdir(0o700, exist_ok=True)
    found = scratch.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o007:
        raise ClusterError(f"{scratch} is not a private folder of this user. Remove it, or set TMPDIR.")
    boot = scratch / "boot"
    if not boot.exists() or boot.read_text() != boot_id():  # The log is not synced, so its end may be missing.
        shutil.rmtree(scratch)
        scratch.mkdir(0o700)
        boot.write_text(boot_id())
    return scratch
