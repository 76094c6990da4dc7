"""The entries of the language model on the slow link with their settings, and what a worker reports."""

from dataclasses import dataclass

from benchmarks.workloads import Gpt

MODEL = Gpt(blocks=2, width=64, words=256, length=32, batch=8)
HEAD_WIDTH = 16
STEPS = 12_000
"""Of each worker."""
WARM_UP = 100


@dataclass(frozen=True)
class Entry:
    method: str
    """A `--strategy` of Paceline, or `ddp`."""
    rate: float
    """AdamW's highest. It rises over `WARM_UP` steps, and falls in a line to 0."""
    on_link: bool = True
    steps: int = STEPS
    """With fewer, its bytes and seconds are scaled up, and its loss is left out."""


_OUTER = "outer_lr=1,outer_momentum=0.5,compression=int4"
ENTRIES = {
    # Its loss does not depend on the link, and each of its steps costs the link the same.
    "lm-ddp": Entry("ddp", 4.5e-3, on_link=False),
    "lm-ddp-link": Entry("ddp", 4.5e-3, steps=100),
    "lm-streaming": Entry(f"diloco:interval_steps=400,fragments=2,{_OUTER}", 3e-3),
    "lm-overlapped": Entry(f"diloco:interval_steps=400,fragments=1,{_OUTER}", 3e-3),
    "lm-diloco": Entry(f"diloco:interval_steps=400,{_OUTER}", 3e-3),
}


@dataclass(frozen=True)
class Outcome:
    loss: float
    """In nats for each byte of the held-out text."""
    seconds: float
    waiting: float
    """The seconds that exchanges added."""
    bytes: int
    """On the link, both ways, with all headers."""
