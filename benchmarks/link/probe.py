"""Measures a link as a program sees it, over plain TCP, and checks the relay's count of bytes."""

import socket
import statistics
import subprocess
import sys
import time

from benchmarks.link.network import Network, address
from benchmarks.link.relay import COUNTER

_PORT = 7000
_PINGS = 25
_WARM_BYTES, _TIMED_BYTES = 4_000_000, 10_000_000


def describe(network: Network) -> str:
    command = (sys.executable, "-m", "benchmarks.link.probe")
    with subprocess.Popen(network.on(0, *command, "listen"), stdout=subprocess.PIPE, text=True) as listener:
        listener.stdout.readline()
        trip, back = subprocess.check_output(network.on(1, *command, "connect"), text=True, timeout=60).split()
        there = listener.stdout.readline()
    [carried] = COUNTER.unpack(network.counter.read_bytes())
    return (
        f"The link, measured over TCP: a round trip of {1000 * float(trip):.1f} ms, and {float(there) / 1e6:.1f} "
        f"Mbit/s of payload one way and {float(back) / 1e6:.1f} the other. With headers and acknowledgements it "
        f"counted {carried / (2 * (_WARM_BYTES + _TIMED_BYTES)):.3f} bytes for each byte of payload."
    )


def _receive(peer: socket.socket) -> float:
    """Bits a second, once TCP has found the rate."""
    peer.recv(_WARM_BYTES, socket.MSG_WAITALL)
    start = time.monotonic()
    return 8 * len(peer.recv(_TIMED_BYTES, socket.MSG_WAITALL)) / (time.monotonic() - start)


def _listen() -> None:
    with socket.create_server((address(0), _PORT)) as server:
        server.settimeout(60)
        print(flush=True)
        with server.accept()[0] as peer:
            for _ in range(_PINGS):
                peer.sendall(peer.recv(1))
            print(_receive(peer), flush=True)
            peer.sendall(bytes(_WARM_BYTES + _TIMED_BYTES))


def _connect() -> None:
    with socket.create_connection((address(0), _PORT)) as peer:
        trips = []
        for _ in range(_PINGS):
            start = time.monotonic()
            peer.sendall(b"?")
            peer.recv(1)
            trips.append(time.monotonic() - start)
        peer.sendall(bytes(_WARM_BYTES + _TIMED_BYTES))
        print(statistics.median(trips), _receive(peer))


if __name__ == "__main__":
    {"listen": _listen, "connect": _connect}[sys.argv[1]]()
