"""A lone Session and a plain loop in one process, timed in short alternating blocks."""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import paceline
from benchmarks.scripts.torch_parts import build, loss_of, plain_step, shuffled, tensors
from benchmarks.workloads import WORKLOADS, Workload

_BLOCK_STEPS = 8


def _time_block(step: Callable[[], object]) -> float:
    step()  # Untimed: it brings this side's weights back into the processor's cache.
    start = time.perf_counter()
    for _ in range(_BLOCK_STEPS):
        step()
    return time.perf_counter() - start


def time_ratio(workload: Workload, seconds: float) -> float:
    """The Session's time over the plain loop's: the median over groups of four blocks."""
    data = tensors(workload)
    model, optimizer = build(workload)
    plain_batches = shuffled(data, workload.batch, seed=0)
    with paceline.Session(*build(workload), loss_of(workload), clip_norm=workload.clip_norm) as session:
        batches = iter(session.batches(data, workload.batch, epochs=None))

        def plain() -> None:
            plain_step(workload, model, optimizer, *next(plain_batches))

        def ours() -> None:
            session.step(*next(batches))

        def group() -> float:
            before, first, second, after = map(_time_block, (plain, ours, ours, plain))
            return (first + second) / (before + after)

        group()  # Warm-up.
        end = time.monotonic() + seconds
        ratios = [group()]
        while time.monotonic() < end:
            ratios.append(group())
    return statistics.median(ratios)


if __name__ == "__main__":
    name, folder, seconds = sys.argv[1:]
    draft = Path(folder, "draft")
    draft.write_text(str(time_ratio(WORKLOADS[name], float(seconds))))
    draft.replace(Path(folder, "ratio"))
