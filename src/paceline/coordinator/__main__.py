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
    parser.add_argument(
        "--scratch", type=Path, required=True, help="a private folder that outlives this process"
    )
    parser.add_argument(
        "--detach", action="store_true", help="run in the background until no worker is to come"
    )
    arguments = parser.parse_args()
    if arguments.detach:
        if os.fork():
            return
        os.setsid()
    # Workers that get these signals need the coordinator for their last checkpoint.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    settings = Settings.read()
    inherited = socket.socket(fileno=arguments.fd)
    inherited.setblocking(False)
    host, port = inherited.getsockname()[:2]
    listener = Listener(f"{host}:{port}", settings.lease, descriptor=inherited.detach(), heartbeats=True)
    Service(listener, arguments.scratch, settings).serve(until_over=arguments.detach)
    listener.close(linger=1)
    shutil.rmtree(arguments.scratch)


if __name__ == "__main__":
    main()
