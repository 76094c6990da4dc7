"""Trains a model with dropout while one worker hangs, as FOLDER/job.json says. It stops soon after that is over."""

import ctypes
import json
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1]))

import paceline
from paceline.hybrid.guards import piece
from paceline.worker.chaos import OwnFaults
from slicing.oracle import cut, hashed

EXAMPLES, BATCH, SLICES = 64, 16, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 14), nn.Linear(14, 8)

    def forward(self, x):
        return x + self.down(F.dropout(self.up(x).tanh(), 0.2, self.training))


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks, self.head = nn.Linear(6, 8), nn.Sequential(Block(), Block()), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def prepared():
    torch.manual_seed(0)
    model = Tower().double()
    data = torch.randn(EXAMPLES, 6).double(), torch.randint(3, (EXAMPLES,))
    return model, torch.optim.SGD(model.parameters(), 0.02, momentum=0.5), data


def plain(steps):
    """One process that runs the slices in turn."""
    model, optimizer, (inputs, targets) = prepared()
    for epoch, start in (divmod(step * BATCH, EXAMPLES) for step in range(steps)):
        optimizer.zero_grad()
        for number, rows in enumerate(cut(torch.arange(start, start + BATCH), SLICES)):
            torch.manual_seed(hashed("step", 0, 0, epoch, start, number))
            (F.cross_entropy(model(inputs[rows]), targets[rows]) / SLICES).backward()
        optimizer.step()
    return dict(model.state_dict())


def hang_in_sleep(folder):
    while not (folder / "wake").exists():
        time.sleep(0.1)


def hang_in_lock(folder):
    with (lock := threading.Lock()):
        lock.acquire()


def hang_in_c(folder):
    ctypes.PyDLL(None).sleep(3600)  # It keeps the GIL.


def count_flips(folder, index):
    """Notes how many bits each injection changes, before any guard can repair them."""
    inject = OwnFaults.inject

    def bits_of(model):
        held = [piece(weight).detach().flatten() for weight in model.parameters() if not weight.is_meta]
        return torch.cat(held).view(torch.int64)

    def counted(faults, model, step):
        before = bits_of(model)
        inject(faults, model, step)
        flipped = sum((each % 2**64).bit_count() for each in (before ^ bits_of(model)).tolist())
        (folder / f"flipped-{index}").write_text(str(flipped))

    OwnFaults.inject = counted


def main(folder):
    job, index = json.loads((folder / "job.json").read_text()), paceline.Cluster.detect().index
    with (folder / f"pids-{index}").open("a") as pids:
        print(os.getpid(), file=pids)
    is_restarted = len((folder / f"pids-{index}").read_text().split()) > 1
    model, optimizer, data = prepared()
    session, calm = None, 0
    count_flips(folder, index)

    def reach(point):
        is_due = session and index in job.get("workers", ()) and session.global_step >= job["step"]
        if is_due and point == job["point"] and not (folder / f"hung-{index}").exists():
            (folder / f"hung-{index}").touch()
            globals()[f"hang_in_{job['how']}"](folder)

    def loss(outputs, targets):
        if outputs.requires_grad:
            outputs.register_hook(lambda _: reach("backward"))
        return F.cross_entropy(outputs, targets)

    model.stem.register_forward_hook(lambda *_: reach("forward"))
    options = {} if job.get("is_async") else {"slices": SLICES}
    session = paceline.Session(model, optimizer, loss, directory=folder / "run", **options)
    with session:
        for _ in session.epochs(10**6):
            for inputs, targets in session.batches(data, BATCH, shuffle=False):
                reach("body")
                step = session.step(inputs, targets)
                time.sleep(0.05)  # Leaves the cores to the replacement.
                calm += step.applied and (is_restarted or (folder / "wake").exists())
                if calm >= 3:
                    session.request_stop()
    torch.save((dict(model.state_dict()), session.global_step), folder / f"result-{index}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
