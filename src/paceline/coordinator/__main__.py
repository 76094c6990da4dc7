"""Starts the coordinator's process. Launchers run this; people do not."""

import argparse
import os
import shutil
import signal
import socket
from pathlib import Path

from paceline.coordinator.service import Service
from paceline.settings import Settings
from paceline.transport.listener import Listener


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m paceline.coordinator")
    parser.add_argument("--fd", type=int, required=True, help="an inherited socket that listens")
    parser.add_argument("--scratch", type=Path, required=True, help="a private folder that outlives this process")
    parser.add_argument("--detach", action="store_true", help="run in the background until no worker is to come")
    arguments = parser.parse_args()
    # Workers that get these signals need the coordinator for their last checkpoint.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    settings = Settings.read()
    if arguments.detach and not _become_supervised(arguments.scratch):
        return

    inherited = socket.socket(fileno=arguments.fd)
    inherited.setblocking(False)
    host, port = inherited.getsockname()[:2]
    listener = Listener(f"{host}:{port}", settings.lease, descriptor=inherited.detach(), heartbeats=True)
    Service(listener, arguments.scratch, settings).serve(until_over=arguments.detach)
    listener.close(linger=1)
    listener.socket.context.term()  # Waits for the servers' last answers to leave.


def _become_supervised(scratch: Path) -> bool:
    """True in the process that is to serve. Its parent keeps the port, and replaces it if it is killed."""
    if os.fork():
        return False
    os.setsid()
    while child := os.fork():
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL:
            shutil.rmtree(scratch)
            return False
    return True


if __name__ == "__main__":
    main()
