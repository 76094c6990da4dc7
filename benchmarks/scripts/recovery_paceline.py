"""A Paceline worker that trains the Transformer under the command line's strategy, through deaths and checkpoints."""

import sys
import time
from itertools import islice
from pathlib import Path

import torch

import paceline
from benchmarks.hybrid import BATCH
from benchmarks.scripts.hybrid_parts import (
    Transformer,
    adam,
    global_batches,
    next_word_loss,
    note_checkpoint,
    note_passes,
)
from benchmarks.timeline import Recorder


class NoteCheckpoints(paceline.Hook):
    chief_only = True

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def after_save(self, session: paceline.Session, path: str) -> None:
        note_checkpoint(Path(path), self._folder)


def train(width: int, folder: Path, save_every: int) -> None:
    torch.set_num_threads(1)
    index = paceline.Cluster.detect().index
    recorder = Recorder(folder, index)
    data = tuple(map(torch.cat, zip(*islice(global_batches(), 100), strict=True)))
    with torch.device("meta"):
        model = Transformer(width)
    optimizer = adam(model.parameters())
    while (folder / "hold").exists():  # The harness keeps a replacement out, to time the others' steps without it.
        time.sleep(0.05)
    hooks = [paceline.hooks.Checkpoint(every_steps=save_every or None, keep=1), NoteCheckpoints(folder)]
    with paceline.Session(model, optimizer, next_word_loss, directory=folder / "run", hooks=hooks) as session:
        note_passes(model, folder, index)
        for tokens, targets in session.batches(data, BATCH, epochs=None):
            if session.step(tokens, targets).applied:
                recorder.step(session.global_step * BATCH)


if __name__ == "__main__":
    width, folder, save_every = sys.argv[1:]
    train(int(width), Path(folder), int(save_every))
