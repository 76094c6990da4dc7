"""How long a worker that joins with 1 GiB of state holds the others up, beside a plain transfer of as much."""

import json
import mmap
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import psutil

from benchmarks.entries import joining
from benchmarks.job import PATIENCE, Job
from benchmarks.report import print_table, spread
from benchmarks.rounds import Run, note
from benchmarks.workloads import WORKLOADS

_ENTRIES = {
    "join-loopback": (1, None),
    "join-10gbit": (1, "10gbit"),
    "join-2-senders": (2, None),
    "join-2-senders-10gbit": (2, "10gbit"),
}
"""The workers that have the state, and the link's rate."""
NAMES = list(_ENTRIES)
_BYTES = 2 * WORKLOADS["huge"].weight_bytes
_MIB = 2**20


def measure(run: Run) -> None:
    times, sizes = [], []
    for name in run.chosen(NAMES):
        note(f"starting {name}")
        senders, rate = _ENTRIES[name]
        with run.attempt(name, "huge"), _loopback_at(rate):
            columns = list(zip(*_rounds(senders, run.rounds or 2), strict=True))
            times.append([name, *(spread(column, ".2f") for column in columns[:6])])
            sizes.append([name, *(spread(column, ".2f") for column in columns[6:])])
    header = ["Entry", "Stall, s", "Plain TCP, s", "Ratio", "Plain TCP into new memory, s", "Next step, s"]
    print_table(f"A join of {_BYTES / 2**30:.2f} GiB", [*header, "A later step, s"], times)
    header = ["Entry", "Peak memory before", "During", "Disk before", "During"]
    print_table("The coordinator at that join, in MiB", header, sizes)


def _rounds(senders: int, count: int) -> list[list[float]]:
    entry = partial(joining, workers=senders + 1)
    with tempfile.TemporaryDirectory() as scratch, Job(entry, "huge", {"TMPDIR": scratch}) as job:
        job.wait_for("the job had stepped", lambda: len(_updates(job, senders, 0)) >= 2)
        joins = [_join(job, senders, Path(scratch)) for _ in range(count)]
    rows = []
    for stall, *rest in joins:
        into_new, into_used = _plain_transfers()
        rows.append([stall, into_used, stall / into_used, into_new, *rest])
    return rows


def _join(job: Job, index: int, scratch: Path) -> list[float]:
    """Kills the last worker, and watches its replacement join."""
    (coordinator,) = [process for process in job.members() if "paceline.coordinator" in process.cmdline()]
    killed, disk = _latest_start(job, index), [_size(scratch)]
    memory_before = _take_peak(coordinator)
    os.kill(killed["pid"], signal.SIGKILL)
    job.wait_for("the worker had restarted", lambda: _latest_start(job, index) != killed)
    opens = _latest_start(job, index)["opens"]

    def has_joined() -> bool:
        disk.append(_size(scratch))
        return len(_updates(job, index, opens)) >= 3

    job.wait_for("the worker had joined", has_joined)
    first, later, _ = _updates(job, index, opens)[:3]
    steps = [row for row in _notes(job, 0) if "began" in row]
    pairs = [(a, b) for a, b in pairwise(steps) if b["began"] > opens and a["ended"] < first["ended"]]
    before, after = max(pairs, key=lambda pair: pair[1]["began"] - pair[0]["ended"])
    times = [after["began"] - before["ended"], after["ended"] - after["began"], later["ended"] - later["began"]]
    return [*times, memory_before, _take_peak(coordinator), disk[0], max(disk)]


def _notes(job: Job, index: int) -> list[dict[str, float]]:
    path = job.folder / f"{index}.steps"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _latest_start(job: Job, index: int) -> dict[str, float]:
    return [row for row in _notes(job, index) if "pid" in row][-1]


def _updates(job: Job, index: int, since: float) -> list[dict[str, float]]:
    return [row for row in _notes(job, index) if row.get("applied") and row["began"] > since]


def _take_peak(process: psutil.Process) -> float:
    """Of resident memory, since the last call."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def _size(folder: Path) -> float:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(parent, name).stat().st_size
    return total / _MIB


def _plain_transfers() -> list[float]:
    """Seconds over one TCP connection: into newly allocated memory, as at a join, and then into the same again."""
    data, seconds = b"\x01" * _BYTES, []
    with (
        ThreadPoolExecutor(1, "sending") as thread,
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname(), PATIENCE) as sender,
        server.accept()[0] as receiver,
        mmap.mmap(-1, _BYTES, mmap.MAP_PRIVATE) as target,
    ):
        for _ in range(2):
            began = time.monotonic()
            sending = thread.submit(sender.sendall, data)
            received = 0
            while received < _BYTES:
                received += receiver.recv_into(memoryview(target)[received:])
            seconds.append(time.monotonic() - began)
            sending.result()
    return seconds


@contextmanager
def _loopback_at(rate: str | None) -> Iterator[None]:
    """The harness has a network namespace of its own, so this slows nothing else."""
    if rate is None:
        yield
        return
    shaping = ["dev", "lo", "root", "tbf", "rate", rate, "burst", "4mb", "latency", "50ms"]
    subprocess.run(["tc", "qdisc", "add", *shaping], check=True, timeout=30)
    try:
        yield
    finally:
        subprocess.run(["tc", "qdisc", "del", *shaping[:3]], check=True, timeout=30)
