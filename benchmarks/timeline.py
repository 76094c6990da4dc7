"""Per-step timestamps: how a worker writes them, and the figures that they give."""

import fcntl
import os
import struct
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_RECORD = struct.Struct("dd")


class Recorder:
    """A worker's side. A restarted worker appends to what its predecessor wrote."""

    def __init__(self, folder: Path, index: int) -> None:
        self._steps = os.open(folder / f"{index}.steps", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._gate = os.open(folder / "gate", os.O_RDONLY)
        draft = folder / f"{index}.draft"
        draft.write_text(str(os.getpid()))
        draft.replace(folder / f"{index}.pid")

    def step(self, examples: int) -> None:
        """Note an applied step, with the examples that the whole job has trained on so far."""
        # Unbuffered, so that SIGKILL loses nothing. The monotonic clock is common to the host.
        os.write(self._steps, _RECORD.pack(time.monotonic(), examples))
        # The harness holds this lock while it is another job's turn.
        fcntl.flock(self._gate, fcntl.LOCK_SH)
        fcntl.flock(self._gate, fcntl.LOCK_UN)


@dataclass(frozen=True)
class Timeline:
    """One worker's steps, through all its restarts. `examples` falls where work was lost."""

    times: np.ndarray
    examples: np.ndarray

    @classmethod
    def read(cls, folder: Path, index: int) -> "Timeline":
        path = folder / f"{index}.steps"
        raw = path.read_bytes() if path.exists() else b""
        records = np.frombuffer(raw, count=len(raw) // _RECORD.size * 2).reshape(-1, 2)
        return cls(records[:, 0], records[:, 1])

    def steps_after(self, moment: float) -> int:
        return int((self.times > moment).sum())

    def rate(self, start: float, end: float) -> float:
        """Examples a second. A step that straddles an edge of the window counts in proportion."""
        first, last = np.interp([start, end], self.times, self.examples)
        return float(last - first) / (end - start)

    def longest_gap(self, start: float, end: float) -> float:
        """The longest time between two steps that overlaps the window, at its full length."""
        overlapping = (self.times[1:] > start) & (self.times[:-1] < end)
        return float(np.diff(self.times)[overlapping].max())
