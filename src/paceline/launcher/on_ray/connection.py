"""Connects the driver to a Ray cluster that is already running. It never starts one."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from paceline import addresses
from paceline.errors import ClusterError

_ANSWER_SECONDS = 10.0
_REMEDY = "Start one with `ray start --head`, or set RAY_ADDRESS to its head's HOST:PORT, and run on one of its nodes."


@contextmanager
def connected() -> Iterator[None]:
    """Connects to Ray for the block. A connection that the caller has made is used as it is, and left open."""
    if ray.is_initialized():
        if ray.util.client.ray.is_connected():
            raise ClusterError(f"Ray Client leaves the driver outside the cluster, out of the tasks' reach. {_REMEDY}")
        yield
        return
    _connect(os.environ.get("RAY_ADDRESS", "").strip() or "auto")
    try:
        yield
    finally:
        ray.shutdown()


def _connect(address: str) -> None:
    if address.lower() == "auto":
        address = "auto"
    else:
        if "://" in address or not address.rpartition(":")[2].isdecimal():
            raise ClusterError(f"RAY_ADDRESS is {address!r}, which is not the address of a cluster's head. {_REMEDY}")
        try:  # Ray itself would try for many minutes.
            socket.create_connection(addresses.split(address), _ANSWER_SECONDS).close()
        except OSError as error:
            raise ClusterError(f"No Ray cluster answers at {address}: {error}. {_REMEDY}") from None
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.WARNING)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise ClusterError(f"Cannot connect to a Ray cluster. {_REMEDY} Ray said:\n{error}") from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray puts its own in place
