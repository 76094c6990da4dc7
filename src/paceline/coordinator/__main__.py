"""Starts the coordinator's process. Launchers run this; people do not."""

import argparse
import os
import shutil
import signal
import socket
from pathlib import Path

from paceline import addresses
from paceline.coordinator.detached import forget_unless_claimed
from paceline.coordinator.service import Service
from paceline.settings import Settings
from paceline.termination import ENDINGS
from paceline.transport.listener import Listener


def main() -> None:
    """Serves on the inherited socket until the launcher ends it, or with `--detach` until the job is over."""
    parser = argparse.ArgumentParser(prog="python -m paceline.coordinator")
    parser.add_argument("--fd", type=int, required=True, help="an inherited socket that listens")
    parser.add_argument("--scratch", type=Path, required=True, help="a private folder that outlives this process")
    parser.add_argument("--detach", action="store_true", help="run in the background until no worker is to come")
    parser.add_argument("--address", default="", help="where tasks reach it, if not where it listens")
    arguments = parser.parse_args()
    # Workers that get these signals need the coordinator for their last checkpoint.
    for number in (*ENDINGS, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    settings = Settings.read()
    attempt = _become_supervised(arguments.scratch) if arguments.detach else None
    if attempt == 0:
        return

    inherited = socket.socket(fileno=arguments.fd)
    inherited.setblocking(False)
    host, port = inherited.getsockname()[:2]
    listener = Listener(addresses.join(host, port), settings.lease, descriptor=inherited.detach(), heartbeats=True)
    if attempt == 1:
        forget_unless_claimed(arguments.scratch, listener, settings.lease)
    job = os.environ.get("PACELINE_JOB", "").strip()
    Service(listener, arguments.scratch, settings, arguments.address, job).serve(until_over=arguments.detach)
    listener.close(linger=1)


def _become_supervised(scratch: Path) -> int:
    """Forks a supervisor, which keeps the port and replaces a killed coordinator.

    In a process that is to serve, it gives the number of the attempt, from 1. In the others it gives 0.
    """
    if os.fork():
        return 0
    os.setsid()
    attempt = 1
    while child := os.fork():
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL:
            shutil.rmtree(scratch)
            return 0
        attempt += 1
    return attempt


if __name__ == "__main__":
    main()
