"""The work that every entry does, described without any framework."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

WORKERS = 2
LEARNING_RATE = 0.001
MOMENTUM = 0.9


@dataclass(frozen=True)
class Workload:
    """Dense layers with ReLU between them, trained by cross-entropy on seeded noise."""

    widths: tuple[int, ...]
    batch: int
    """Examples per worker and step."""
    examples: int

    @property
    def layers(self) -> list[tuple[int, int]]:
        return list(pairwise(self.widths))

    @property
    def weight_bytes(self) -> int:
        return 4 * sum((inputs + 1) * outputs for inputs, outputs in self.layers)

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        inputs = rng.standard_normal((self.examples, self.widths[0]), dtype=np.float32)
        return inputs, rng.integers(self.widths[-1], size=self.examples)


WORKLOADS = {
    "mlp": Workload((784, 512, 512, 10), batch=128, examples=32_768),
    "wide": Workload((2048, 2048, 2048, 2048, 2048, 10), batch=32, examples=4_096),
}
