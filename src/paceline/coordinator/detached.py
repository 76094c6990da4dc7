"""Starts the coordinator where no launcher does: detached, so that it outlives the chief that started it."""

import errno
import socket
import subprocess
import sys
import tempfile

from paceline.errors import ClusterError


def ensure_running(address: str) -> None:
    """Does nothing if the port is taken: by the coordinator, or by something that will fail to answer."""
    host, _, port = address.rpartition(":")
    try:
        listener = socket.create_server((host, int(port)), backlog=4096)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return
        raise ClusterError(f"The chief cannot listen on {address}: {error}. List an address of its own host.") from None
    with listener:
        descriptor, scratch = listener.fileno(), tempfile.mkdtemp(prefix="paceline-")
        command = [
            sys.executable,
            "-m",
            "paceline.coordinator",
            "--fd",
            str(descriptor),
            "--scratch",
            scratch,
        ]
        subprocess.run(
            [*command, "--detach"],
            pass_fds=[descriptor],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            check=True,
        )
