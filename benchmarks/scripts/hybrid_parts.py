"""The Transformer, the optimizer, the batches and the turns that the hybrid and recovery suites use."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.hybrid import BATCH, LAYERS, LENGTH, WORDS, peak_of
from benchmarks.timeline import Recorder

HEAD_WIDTH = 64


class Block(nn.Module):
    """Queries, keys and values have a layer each, so that PyTorch can split attention by heads."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        normal = self.attention_norm(x)
        heads = (f(normal).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2) for f in (self.query, self.key, self.value))
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.words = nn.Embedding(WORDS, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, WORDS)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.words(tokens))))


def adam(parameters: Iterable[Tensor] | Iterable[dict[str, list[Tensor]]]) -> torch.optim.Optimizer:
    return torch.optim.Adam(parameters, 1e-4, fused=True)


def next_word_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def global_batches() -> Iterator[tuple[Tensor, Tensor]]:
    for step in count():
        text = torch.randint(WORDS, (BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(step))
        yield text[:, :-1].contiguous(), text[:, 1:].contiguous()


def note_passes(model: nn.Module, folder: Path, index: int) -> None:
    """Notes when each forward pass begins. Call it once the model is cut, so that it precedes the first all-gather."""
    notes = (folder / f"{index}.passes").open("a", buffering=1)
    model.register_forward_pre_hook(lambda *_: print(time.monotonic(), file=notes), prepend=True)


def note_checkpoint(path: Path, folder: Path) -> None:
    """Notes that it is complete now, and its GiB."""
    size = sum(file.stat().st_size for file in path.iterdir()) / 2**30
    with (folder / "checkpoints").open("a") as notes:
        print(time.monotonic(), size, file=notes)


class Turns:
    """After each step, a worker notes the time and waits for a byte on its pipe. Make it before the model."""

    def __init__(self, folder: Path, index: int) -> None:
        os.mkfifo(path := folder / f"{index}.turns")
        self._pipe, self._recorder = os.open(path, os.O_RDWR), Recorder(folder, index)
        self._peaks, self._imported = folder / f"{index}.peaks", peak_of(os.getpid())

    def train(self, step: Callable[[Tensor, Tensor], float]) -> None:
        """One step a turn, for ever."""
        self._peaks.write_text(f"{self._imported} {peak_of(os.getpid())}")
        for number, batch in enumerate(global_batches(), 1):
            if not math.isfinite(loss := step(*batch)):
                raise SystemExit(f"The loss of step {number} is {loss}, so its time would mean nothing.")
            self._recorder.step(number * BATCH)
            os.read(self._pipe, 1)
