"""Trains until the file `go` appears. Then it finishes, or with the argument `crash` raises."""

import sys
import time
from pathlib import Path

import torch.nn.functional as F
from slope import BATCH, recipe

import paceline

model, optimizer, data = recipe()
with paceline.Session(model, optimizer, F.mse_loss, directory="run") as session:
    for inputs, targets in session.batches(data, BATCH, epochs=None):
        if session.step(inputs, targets).global_step == 1:
            print("training")
        if Path("go").exists():
            if sys.argv[1] == "crash":
                raise KeyError("planned")
            break
        time.sleep(0.05)
