"""Reads the files that TensorBoard reads."""

import struct
from collections.abc import Iterator
from typing import Any


def events_in(data: bytes) -> Iterator[Any]:
    """The events in a file's bytes, without a last one that a kill has cut short.

    A record is a length of 8 bytes, a checksum of 4, the event and another checksum.
    """
    from tensorboard.compat.proto.event_pb2 import Event  # A run without summaries need not wait for it.

    start = 0
    while start + 12 <= len(data):
        stop = start + 12 + struct.unpack_from("<Q", data, start)[0]
        if stop + 4 > len(data):
            return
        yield Event.FromString(data[start + 12 : stop])
        start = stop + 4
