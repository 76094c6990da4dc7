"""Trains until its second worker has met each of its fates, come back, and taken three more steps.

The arguments are a folder that all hosts see, and the fates: `process`, `parent` (an actor) or `host`.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch.nn.functional as F
from slope import BATCH, recipe

import paceline

shared, fates = Path(sys.argv[1]), sys.argv[2:]
index = paceline.Cluster.detect().index
with open(shared / f"lives-{index}", "a") as lives:
    life = lives.tell()
    lives.write("x")


def meet(fate):
    if fate == "host":
        print(f"take my host, {os.environ.get('TEST_NODE')}")
    else:
        os.kill(os.getpid() if fate == "process" else os.getppid(), signal.SIGKILL)
    time.sleep(200)


model, optimizer, data = recipe()
steps = 0
with paceline.Session(model, optimizer, F.mse_loss, directory="run") as session:
    for inputs, targets in session.batches(data, BATCH, epochs=None, shuffle=False):
        steps += session.step(inputs, targets).applied
        if (index, steps) == (0, 1):
            print("training")
        if index > 0 and steps == 3:
            meet(fates[life]) if life < len(fates) else session.request_stop()
        time.sleep(0.05)
seen = {"steps": session.global_step, "weights": model.weight.flatten().tolist(), "cwd": os.getcwd()}
print("result", json.dumps(seen | {"gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}))
