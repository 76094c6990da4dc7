"""A Paceline worker that fills a table with open ids, and notes its server's memory or the cost of deltas."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import torch

import paceline

_WIDTH, _STEP = 32, 50_000
_MAX_ROWS, _ROWS, _CHANGED = 1_000_000, 10_000_000, 100_000


def _train(session: paceline.Session, table: paceline.Embedding, ids: torch.Tensor, times: int = 1) -> None:
    for some in (ids * 0x2545F4914F6CDD1D).split(_STEP):  # Spread over all 64 bits.
        for _ in range(times):
            session.update(table(some).mean())


def memory(folder: Path, rounds: int) -> None:
    table, sizes = paceline.Embedding(None, _WIDTH, admit_after=2, max_rows=_MAX_ROWS), []
    with paceline.Session(table, torch.optim.Adagrad(table.parameters(), 0.01)) as session:
        for ids in torch.arange(rounds * _MAX_ROWS).split(_MAX_ROWS):
            _train(session, table, ids, times=2)
            [server] = (task.pid for task in session.link.status().tasks if task.role == "ps")
            sizes.append(psutil.Process(server).memory_info().rss)
        _hand_in(sizes, folder)


def deltas(folder: Path, rounds: int) -> None:
    table, served, figures = paceline.Embedding(None, _WIDTH), paceline.Embedding(None, _WIDTH), []
    follower, hook = paceline.Follower(folder / "run", served), paceline.hooks.Checkpoint(10**9, deltas=rounds)
    optimizer = paceline.optim.RowwiseAdagrad(table.parameters(), 0.01)
    with paceline.Session(table, optimizer, directory=folder / "run", hooks=[hook]) as session:
        for ids in [torch.arange(_ROWS), *(torch.randperm(_ROWS)[:_CHANGED] for _ in range(rounds))]:
            _train(session, table, ids)
            size = sum(file.stat().st_size for file in Path(session.save()).iterdir())
            began = time.perf_counter()
            follower.refresh()
            figures.append({"bytes": size, "seconds": time.perf_counter() - began})
        _hand_in(figures, folder)


def _hand_in(result: list[Any], folder: Path) -> None:
    """The job is ended from outside, so that it writes no last checkpoint."""
    (folder / "draft").write_text(json.dumps(result))
    (folder / "draft").replace(folder / "result")
    time.sleep(3600)


if __name__ == "__main__":
    part, folder, rounds = sys.argv[1:]
    {"memory": memory, "deltas": deltas}[part](Path(folder), int(rounds))
