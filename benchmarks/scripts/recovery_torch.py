"""An FSDP2 worker under torchrun, which saves with `async_save` and resumes from its last checkpoint."""

import os
import shutil
import sys
from concurrent.futures import Future
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh

from benchmarks.hybrid import BATCH
from benchmarks.scripts.hybrid_parts import Transformer, global_batches, note_checkpoint, note_passes
from benchmarks.scripts.hybrid_torch import shard_over, stepper
from benchmarks.scripts.train_ddp import connect
from benchmarks.timeline import Recorder
from benchmarks.workloads import WORKERS


class Checkpoints:
    """Folders named by their step. One is complete once it has its `.metadata`."""

    def __init__(self, folder: Path, model: Transformer, optimizer: torch.optim.Optimizer) -> None:
        self._folder, self._model, self._optimizer = folder, model, optimizer
        self._group = dist.new_group()  # The writing thread's collectives must not mix with those of training.
        # It lives on, so that each checkpoint is copied into the memory of the one before.
        self._stager = DefaultStager(StagingOptions(False, False, False, False))
        self._writing: Any = None

    def resume(self) -> int:
        """The step that the model and the optimizer are now at."""
        if step := max(self._complete(), default=0):
            dcp.load(state := self._state(), checkpoint_id=self._path(step))
            set_state_dict(
                self._model, self._optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
        return step

    def save(self, step: int) -> None:
        if self._writing:
            self._writing.result()
        self._writing = dcp.async_save(
            self._state(), checkpoint_id=self._path(step), process_group=self._group, async_stager=self._stager
        )
        if dist.get_rank() == 0:
            self._writing.add_done_callback(partial(self._on_written, step))

    def _on_written(self, step: int, writing: Future[Any]) -> None:
        writing.result()
        note_checkpoint(self._path(step), self._folder)
        for older in self._complete():
            if older < step:
                shutil.rmtree(self._path(older))

    def _state(self) -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(self._model, self._optimizer), strict=True))

    def _complete(self) -> list[int]:
        return [int(path.parent.name) for path in self._folder.glob("run/*/.metadata")]

    def _path(self, step: int) -> Path:
        return self._folder / "run" / str(step)


def train(width: int, folder: Path, save_every: int) -> None:
    rank, workers = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.set_num_threads(1)
    torch.manual_seed(rank % WORKERS)  # Replicas start alike.
    recorder = Recorder(folder, rank)
    connect(rank)
    with torch.device("meta"):
        model = Transformer(width)
    mesh = init_device_mesh("cpu", (workers // WORKERS, WORKERS), mesh_dim_names=("replicate", "shard"))
    optimizer = shard_over(model, mesh if workers > WORKERS else mesh["shard"])
    step = stepper(model, optimizer, lambda batch: batch.chunk(workers)[rank])
    checkpoints = Checkpoints(folder, model, optimizer)
    note_passes(model, folder, rank)
    for number, batch in islice(enumerate(global_batches(), 1), checkpoints.resume(), None):
        step(*batch)
        recorder.step(number * BATCH)
        if number % save_every == 0:
            checkpoints.save(number)


if __name__ == "__main__":
    width, folder, save_every = sys.argv[1:]
    train(int(width), Path(folder), int(save_every))
