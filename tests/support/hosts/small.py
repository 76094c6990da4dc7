"""A small script that saves every other step in the directory that it is given, and keeps two checkpoints.

BALLAST=n adds a buffer of n bytes. LEAVE=n gives the session up at step n, and idles so that its host stays.
At a pause it saves, and says its own name and its server's, which only a task knows.
"""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
import torch.nn.functional as F

from hosts import pausing
from paceline.hooks import Checkpoint
from paceline.worker.process import WorkerProcess
from starting.train import BATCH, EPOCHS, INPUTS, TARGETS, build


class Session(pausing.Session):
    def pause(self):
        self.save()
        if (link := WorkerProcess.of(self.cluster).client) and (shard_map := link.view.shard_map):
            print("names", link.name, shard_map.names[0], shard_map.generation, file=sys.stderr)
        super().pause()


model, optimizer = build()
if size := int(os.environ.get("BALLAST", 0)):
    model.register_buffer("ballast", torch.arange(size // 4, dtype=torch.int32))
hooks = [Checkpoint(every_steps=2, keep=2)]
with Session(model, optimizer, F.mse_loss, hooks=hooks, directory=sys.argv[1]) as session:
    for _ in session.epochs(EPOCHS):
        for inputs, targets in session.batches((INPUTS, TARGETS), BATCH, shuffle=False):
            session.step(inputs, targets)
            if os.environ.get("LEAVE") == str(session.global_step):
                WorkerProcess.of(session.cluster).session.abandon(None)
                sys.exit(sys.stdin.read())
