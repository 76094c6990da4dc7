"""A worker that predicts in passes: one to warm up, one for speed, and two for memory."""

import json
import re
import sys
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

import paceline
from benchmarks.scripts.torch_parts import build, tensors
from benchmarks.workloads import WORKLOADS, Workload


class Rows(Dataset):
    """Any number of rows in the same memory, so that only Paceline's own can grow."""

    def __init__(self, inputs: Tensor, count: int) -> None:
        self._inputs, self._count = inputs, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Tensor:
        return self._inputs[index % len(self._inputs)]


def _wide_rows(model: nn.Module, inputs: Tensor) -> Tensor:
    """Outputs as wide as the inputs. The model's own 10 numbers a row could pile up unseen."""
    return inputs.relu()


def passes(workload: Workload, folder: Path, batch: int, timed: int, few: int, many: int) -> None:
    model, _ = build(workload)
    inputs, _ = tensors(workload)
    figures = []
    with paceline.Session(model) as session:
        for count, fn in ((4 * batch, None), (timed, None), (few, _wide_rows), (many, _wide_rows)):
            Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark; see proc(5).
            start, received, last = time.monotonic(), 0, None
            for last in session.predict(Rows(inputs, count), batch, fn=fn):  # noqa: B007
                received += 1
            seconds = time.monotonic() - start
            peak = 1024 * int(re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])
            figures.append({"rows": received, "seconds": seconds, "peak": peak})
            if received:
                row = Rows(inputs, count)[count - 1]
                expected = (fn(model, row) if fn else model(row)).detach()
                torch.testing.assert_close(last, expected, rtol=1e-3, atol=1e-4)
        index = session.cluster.index
    (folder / f"{index}.draft").write_text(json.dumps(figures[1:]))
    (folder / f"{index}.draft").replace(folder / f"{index}.passes")


if __name__ == "__main__":
    name, folder, batch, *counts = sys.argv[1:]
    passes(WORKLOADS[name], Path(folder), int(batch), *map(int, counts))
