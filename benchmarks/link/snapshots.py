"""Worker 0's weights at moments of a run, each with the time and the link's count of bytes."""

import mmap
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.link.relay import COUNTER
from benchmarks.workloads import WORKERS

_EXAMPLES_APART = 6_400
"""Of worker 0's. The same for every entry, since more looks at a noisy accuracy reach a target sooner."""
_FIELDS = 3 + WORKERS


@dataclass(frozen=True)
class Point:
    seconds: float
    bytes: int
    steps: int
    """Worker 0's."""
    examples: list[int]
    """For each worker."""
    accuracy: float


def prepare(folder: Path) -> None:
    np.zeros(WORKERS, np.int64).tofile(folder / "examples")


def path_of(folder: Path, number: int) -> Path:
    return folder / f"{number}.snapshot"


def take(path: Path, score: Callable[[np.ndarray], float]) -> Point:
    """Scores a snapshot, and deletes it."""
    data = path.read_bytes()
    path.unlink()
    seconds, carried, steps, *examples = np.frombuffer(data, np.float64, _FIELDS).tolist()
    weights = np.frombuffer(data, np.float32, offset=8 * _FIELDS)
    return Point(seconds, int(carried), int(steps), [int(count) for count in examples], score(weights))


class Photographer:
    """A worker's side. The clock and the count of bytes start when every worker has taken its first step."""

    def __init__(self, folder: Path, counter: Path, index: int, weights: Callable[[], np.ndarray]) -> None:
        self._folder, self._index, self._weights = folder, index, weights
        self._examples = np.memmap(folder / "examples", np.int64, "r+")
        with counter.open("rb") as file:
            self._counter = mmap.mmap(file.fileno(), COUNTER.size, access=mmap.ACCESS_READ)
        self._origin = (0.0, 0)
        self._steps = self._taken = self._due = 0

    def step(self, examples: int, has_exchanged: bool) -> None:
        self._steps += 1
        self._examples[self._index] += examples
        if self._steps == 1:
            while not self._examples.all():
                time.sleep(0.001)
            self._origin, self._due = self._now(), _EXAMPLES_APART
            (self._folder / "started").touch()
        elif self._index == 0 and has_exchanged and self._examples[0] >= self._due:
            self._due = (self._examples[0] // _EXAMPLES_APART + 1) * _EXAMPLES_APART
            fields = [*np.subtract(self._now(), self._origin), self._steps, *self._examples]
            draft = self._folder / "draft"
            draft.write_bytes(np.array(fields, np.float64).tobytes() + self._weights().tobytes())
            draft.replace(path_of(self._folder, self._taken))
            self._taken += 1

    def _now(self) -> tuple[float, int]:
        return time.monotonic(), COUNTER.unpack(self._counter)[0]
