"""The work that every entry does, described without any framework."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

WORKERS = 2
LEARNING_RATE = 0.001
MOMENTUM = 0.9
ADAGRAD_RATE = 0.01
IDS_PER_EXAMPLE = 26


@dataclass(frozen=True)
class Workload:
    """Dense layers with ReLU between them, trained by cross-entropy on seeded noise."""

    widths: tuple[int, ...]
    batch: int
    """Examples per worker and step."""
    examples: int
    rows: int = 0
    """Of a table before the layers, if there is one. An example is then the sum of some rows."""
    id_range: int = 0
    """The ids stay below this, where it is given."""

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


WORKLOADS = {
    "mlp": Workload((784, 512, 512, 10), batch=128, examples=32_768),
    "wide": Workload((2048, 2048, 2048, 2048, 2048, 10), batch=32, examples=4_096),
    # Its backward pass takes about as long as its gradients need to cross the slow link.
    "deep": Workload((512, *[512] * 8, 10), batch=4_096, examples=32_768),
    # With SGD's momentum, a checkpoint has 1 GiB.
    "huge": Workload((*[4096] * 9, 10), batch=4, examples=4_096),
    "embedding": Workload((32, 64, 10), batch=1_024, examples=131_072, rows=1_000_000),
}
# Larger tables, of which the same rows are touched.
WORKLOADS |= {
    f"embedding-{times}x": replace(WORKLOADS["embedding"], rows=times * 1_000_000, id_range=1_000_000)
    for times in (10, 200)
}
DENSE = ["mlp", "wide"]
