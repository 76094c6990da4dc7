"""The link itself: a process that carries IP packets between TUN devices, late and at a fixed rate.

Each pair of hosts has a line of its own, each way. A packet waits for those before it, takes its time on
the line, and arrives half a round trip later. A full queue drops it, as a router's would.
"""

import heapq
import itertools
import mmap
import os
import select
import struct
import sys
import time
from collections import defaultdict
from contextlib import suppress

from benchmarks.link.recipes import BITS_PER_SECOND, ROUND_TRIP

COUNTER = struct.Struct("Q")
_QUEUE_SECONDS = 0.2
_PREFIX = struct.Struct("=BBHHHH")
"""The kernel's virtio_net_hdr, which stands before each packet. Its fourth field is the size of a segment."""


def wire_bytes(frame: bytes) -> int:
    """The kernel hands over a run of TCP segments as one packet. On a wire each has its own headers."""
    size, segment = len(frame) - _PREFIX.size, _PREFIX.unpack_from(frame)[3]
    if not segment:
        return size
    ip = 4 * (frame[_PREFIX.size] & 15)
    headers = ip + 4 * (frame[_PREFIX.size + ip + 12] >> 4)
    return size + headers * ((size - headers - 1) // segment)


def _destination(frame: bytes) -> int:
    """A host's index is the last byte of its IPv4 address, less one."""
    return frame[_PREFIX.size + 19] - 1 if frame[_PREFIX.size] >> 4 == 4 else -1


def carry(devices: list[int], counter: mmap.mmap) -> None:
    """Until standard input closes."""
    free: defaultdict[tuple[int, int], float] = defaultdict(float)
    flying: list[tuple[float, int, int, int, bytes]] = []
    order, carried = itertools.count(), 0
    while True:
        wait = max(flying[0][0] - time.monotonic(), 0) if flying else None
        for source in select.select([*devices, 0], [], [], wait)[0]:
            if source == 0:
                return
            frame, now = os.read(source, 2**17), time.monotonic()
            host = _destination(frame)
            if 0 <= host < len(devices) and free[source, host] < now + _QUEUE_SECONDS:
                size = wire_bytes(frame)
                free[source, host] = max(free[source, host], now) + 8 * size / BITS_PER_SECOND
                heapq.heappush(flying, (free[source, host] + ROUND_TRIP / 2, next(order), host, size, frame))
        while flying and flying[0][0] <= time.monotonic():
            _, _, host, size, frame = heapq.heappop(flying)
            carried += size
            counter[:] = COUNTER.pack(carried)
            os.write(devices[host], frame)


if __name__ == "__main__":
    # A real link does not wait for a free core. Without the privilege, the measured delay shows the cost.
    with suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    with open(sys.argv[1], "r+b") as file:
        carry([int(number) for number in sys.argv[2:]], mmap.mmap(file.fileno(), COUNTER.size))
