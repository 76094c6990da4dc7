"""What `paceline check` tells the script's Session, through the environment, and what the Session writes back."""

import os
from pathlib import Path
from typing import Any, Literal

import msgspec
import xxhash
from msgspec import Struct

VARIABLE = "PACELINE_CHECK"


class Way(Struct, frozen=True):
    """One run of the script."""

    folder: str
    """For the run's directories and its records."""
    steps: int
    """The script is ended after so many."""
    kill_at: int | None = None
    parts: int = 0
    """To test the loss: the number of parts to cut each batch into, with no noise and no batch statistics."""

    @classmethod
    def of_this_process(cls) -> "Way | None":
        """None unless `paceline check` has started it."""
        return msgspec.json.decode(text, type=cls) if (text := os.environ.get(VARIABLE)) else None

    def in_place_of(self, url: str) -> str:
        """The scratch folder that stands for one of the script's."""
        return url if url.startswith(self.folder) else f"{self.folder}/run-{xxhash.xxh32_hexdigest(url.encode())}"

    def write(self, name: str, record: "StepRecord | ScriptFacts") -> None:
        """Whole or not at all, since the writer may be killed."""
        scratch = Path(self.folder, f"writing-{os.getpid()}")
        scratch.write_bytes(msgspec.msgpack.encode(record))
        scratch.replace(Path(self.folder, name))

    def read(self, pattern: str, kind: type[Any]) -> list[Any]:
        """The records whose names match."""
        return [
            msgspec.msgpack.decode(path.read_bytes(), type=kind) for path in sorted(Path(self.folder).glob(pattern))
        ]


class Sketch(Struct, array_like=True):
    """A few numbers that change with any element of a tensor, so that no run has to store its weights."""

    sums: list[float]
    """Of consecutive stretches of the elements, under fixed random signs."""
    stretch: int
    rms: float
    epsilon: float
    """Of its type; 0 if it has to agree exactly."""


Kind = Literal["weight", "buffer", "optimizer", "state", "variable"]


class StepRecord(Struct):
    """The job's state after one step, or before the first."""

    step: int
    loss: float | None
    sketches: dict[Kind, dict[str, Sketch]]
    gradients: dict[str, float]
    """Each parameter's root mean square."""
    variables: dict[str, str]
    """The script's own numbers, schedulers and generators, as text."""


class ScriptFacts(Struct):
    """What one process has seen the script do. It serves only to name a cause."""

    strategy: str = ""
    is_synchronous: bool = True
    is_pytorch: bool = True
    has_stages: bool = False
    epsilon: float = 0.0
    """Of the coarsest type that the model computes in."""
    has_fixed_slices: bool = False
    slices: dict[int, set[str]] = {}
    """Digests of the data, by step."""
    draws: set[str] = set()
    """What the steps drew from: "torch", "global" for NumPy or `random`, and the names of the script's generators."""
    has_padding: bool = False
    has_files: bool = False
