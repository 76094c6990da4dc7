"""The work that every entry does, described without any framework."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar

import numpy as np

WORKERS = 2
LEARNING_RATE = 0.001
MOMENTUM = 0.9
ADAGRAD_RATE = 0.01
ADAMW_RATE = 3e-4
IDS_PER_EXAMPLE = 26


@dataclass(frozen=True)
class Layers:
    """Dense layers with ReLU between them, trained by cross-entropy on seeded noise."""

    widths: tuple[int, ...]
    batch: int
    """Examples per worker and step."""
    examples: int
    rows: int = 0
    """Of a table before the layers, if there is one. An example is then the sum of some rows."""
    id_range: int = 0
    """The ids stay below this, where it is given."""
    dropout: float = 0.0
    clip_norm: ClassVar[None] = None

    @property
    def layers(self) -> list[tuple[int, int]]:
        return list(pairwise(self.widths))

    @property
    def weight_bytes(self) -> int:
        return 4 * sum((inputs + 1) * outputs for inputs, outputs in self.layers)

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        if self.rows:
            inputs = (rng.random((self.examples, IDS_PER_EXAMPLE)) ** 4 * (self.id_range or self.rows)).astype(np.int64)
        else:
            inputs = rng.standard_normal((self.examples, self.widths[0]), dtype=np.float32)
        return inputs, rng.integers(self.widths[-1], size=self.examples)


@dataclass(frozen=True)
class Gpt:
    """GPT-2's architecture, which learns the next word of seeded noise. An example is one text."""

    blocks: int
    width: int
    words: int
    length: int
    batch: int = 8
    """Texts per worker and step."""
    examples: int = 4_096
    dropout: float = 0.0
    rows: ClassVar[int] = 0
    clip_norm: ClassVar[float] = 1.0

    @property
    def weight_bytes(self) -> int:
        return 4 * self.width * (self.words + self.length + self.blocks * (12 * self.width + 13) + 2)

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        texts = np.random.default_rng(0).integers(self.words, size=(self.examples, self.length + 1))
        return texts[:, :-1].copy(), texts[:, 1:].copy()


Workload = Layers | Gpt

WORKLOADS: dict[str, Workload] = {
    "mlp": Layers((784, 512, 512, 10), batch=128, examples=32_768),
    "wide": Layers((2048, 2048, 2048, 2048, 2048, 10), batch=32, examples=4_096),
    # Its backward pass takes about as long as its gradients need to cross the slow link.
    "deep": Layers((512, *[512] * 8, 10), batch=4_096, examples=32_768),
    # The model of the `link` suite. Over the slow link, its step is nearly all waiting.
    "small": Layers((784, 256, 128, 10), batch=1_024, examples=32_768),
    # With SGD's momentum, a checkpoint has 1 GiB.
    "huge": Layers((*[4096] * 9, 10), batch=4, examples=4_096),
    "embedding": Layers((32, 64, 10), batch=1_024, examples=131_072, rows=1_000_000),
    "gpt": Gpt(blocks=6, width=320, words=8_192, length=128),
}
# Larger tables, of which the same rows are touched.
WORKLOADS |= {
    f"embedding-{times}x": replace(WORKLOADS["embedding"], rows=times * 1_000_000, id_range=1_000_000)
    for times in (10, 200)
}
WORKLOADS |= {f"{name}-dropout": replace(WORKLOADS[name], dropout=0.1) for name in ("mlp", "gpt")}
DENSE = ["mlp", "wide"]
GPU_WORKLOADS = {
    # GPT-2's 50,257 words, padded to a multiple of 64 as is usual: an odd width slows the GPU's matrix products.
    "gpt-2": Gpt(blocks=12, width=768, words=50_304, length=1_024),
    "gpt-tiny": Gpt(blocks=1, width=64, words=64, length=8),
}
