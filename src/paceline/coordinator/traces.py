"""Brings each task's recorded phases onto the coordinator's clock, and leaves them in its blob store."""

import time
from collections.abc import Callable

import msgspec

from paceline.coordinator import rpcs as e
from paceline.tracing import Span, phases

Rpc = Callable[[e.RpcBody], e.RpcResult]


def clock_offset(rpc: Rpc) -> float:
    """What to add to this task's clock, from the quickest of a few round trips."""
    trips = []
    for _ in range(5):
        sent, told = time.perf_counter(), rpc(e.Clock())
        assert isinstance(told, e.Time)
        trip = time.perf_counter() - sent
        trips.append((trip, told.seconds - sent - trip / 2))
    return min(trips)[1]


def submit_trace(rpc: Rpc, trace: str, task: str, extra: list[Span] | None = None) -> None:
    """Ends this task's recording, if there is one, and stores it. `extra` are spans inside its phases."""
    if (spans := phases.take()) is not None:
        offset = clock_offset(rpc)
        moved = [(name, began + offset, ended + offset) for name, began, ended in spans + (extra or [])]
        e.put(rpc, "final", f"trace/{trace}/{task}", msgspec.msgpack.encode(moved))


def collect(rpc: Rpc, trace: str, task: str) -> list[Span] | None:
    """The spans that `task` has submitted; None until it has."""
    data = e.get(rpc, "final", f"trace/{trace}/{task}")
    return None if data is None else msgspec.msgpack.decode(data, type=list[Span])
