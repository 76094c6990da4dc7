"""Trains the tower under the launcher's strategy. Arguments: a folder, and faults as WORKER:STEP:SIGNAL or :abort."""

import os
import signal
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

import paceline
from cutting.training import CLIP, prepared, state_of
from faults import nccl
from paceline.hooks import Checkpoint

folder, index = Path(sys.argv[1]), paceline.Cluster.detect().index
model, optimizer, loss, loader = prepared("tower", "adam")
if os.environ.get("TEST_NCCL"):
    nccl.prepare(index, cut=True)


def strike(*_):
    """In the middle of a pass, so that the peers are left waiting inside a collective."""
    for fault in sys.argv[2:]:
        worker, step, name = fault.split(":")
        if (int(worker), int(step)) == (index, session.global_step) and not (folder / fault).exists():
            (folder / fault).touch()
            nccl.abort_next_sum() if name == "abort" else os.kill(os.getpid(), signal.Signals[name])


model.blocks[0].register_forward_hook(strike)
options = {"clip_norm": CLIP, "directory": folder / "run", "hooks": [Checkpoint(every_steps=2)]}
with paceline.Session(model, optimizer, loss, **options) as session:
    for _ in session.epochs(4):
        for inputs, targets in session.batches(loader):
            session.step(inputs, targets)
        score = session.evaluate(loader)["loss"]
torch.save(state_of(model, optimizer) | {"loss": score}, folder / f"result-{index}")
