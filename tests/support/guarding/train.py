"""Trains a model with dropout and BatchNorm once for each case in FOLDER/job.json, through that case's silent faults.

A fault is [kind, worker, step]. "scale" and "nan" spoil the worker's gradient once, and "always nan" whenever the step
is even. "flip" changes one bit of a weight after that step, and "early flip" just before the next. "kill" strikes at
the next retry.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1]))

import paceline
from paceline.hooks import Checkpoint
from paceline.hybrid.guards import piece
from slicing.oracle import cut, hashed

EXAMPLES, BATCH, SLICES = 96, 24, 4
FACTORS = {"scale": 65536.0, "nan": torch.nan, "always nan": torch.nan}
ODD_EXAMPLE = 61


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.BatchNorm1d(8), nn.Linear(8, width), nn.Linear(width, 8)

    def forward(self, x):
        return x + self.down(F.dropout(self.up(self.norm(x)).tanh(), 0.2, self.training))


class Tower(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.stem, self.head = nn.Linear(6, 8), nn.Linear(8, 3)
        self.blocks = nn.Sequential(Block(width), Block(width))

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def prepared(case):
    """The targets' second column weights each example's loss. One example may have an `odd` weight."""
    torch.manual_seed(0)
    model, inputs = Tower(case.get("width", 14)).double(), torch.randn(EXAMPLES, 6).double()
    targets = torch.stack([torch.randint(3, (EXAMPLES,)), torch.ones(EXAMPLES)], 1).double()
    targets[ODD_EXAMPLE, 1] = float(case.get("odd", 1))
    return model, torch.optim.AdamW(model.parameters(), 0.002, eps=1e-4), (inputs, targets)


def loss_of(outputs, targets):
    return (F.cross_entropy(outputs, targets[:, 0].long(), reduction="none") * targets[:, 1]).mean()


def plain(case, steps=None):
    """One process that runs the slices in turn, and skips an update that is not finite."""
    model, optimizer, (inputs, targets) = prepared(case)
    for epoch, start in (divmod(n * BATCH, EXAMPLES) for n in range(steps or case["epochs"] * EXAMPLES // BATCH)):
        before, after = [buffer.clone() for buffer in model.buffers()], []
        optimizer.zero_grad()
        for number, rows in enumerate(cut(torch.arange(start, start + BATCH), SLICES)):
            torch.manual_seed(hashed("step", 0, 0, epoch, start, number))
            (loss_of(model(inputs[rows]), targets[rows]) / SLICES).backward()
            after.append([buffer.clone() for buffer in model.buffers()])
            for buffer, value in zip(model.buffers(), before, strict=True):
                buffer.copy_(value)
        if model.head.weight.grad.isfinite().all():
            for buffer, *values in zip(model.buffers(), *after, strict=True):
                buffer.copy_(sum(values) / SLICES if buffer.is_floating_point() else values[0])
            optimizer.step()
    return dict(model.state_dict())


class Faults:
    """A file marks each that has struck, so that a restarted script does not repeat it."""

    def __init__(self, folder, faults):
        index = paceline.Cluster.detect().index
        self._folder, self._own = folder, [(kind, step) for kind, worker, step in faults if worker == index]
        self.step = 0

    def strikes(self, kinds):
        for kind, step in self._own:
            mark = self._folder / f"{kind}-{step}"
            is_due = self.step >= step and (self.step % 2 == 0 if kind == "always nan" else not mark.exists())
            if kind in kinds and is_due:
                mark.touch()
                return kind
        return None

    def loss(self, outputs, targets):
        """Only the gradient is spoilt, so that the loss gives no hint."""
        if outputs.requires_grad and (kind := self.strikes(FACTORS)):
            outputs.register_hook(lambda gradient: gradient * FACTORS[kind])
        return loss_of(outputs, targets)

    def flip(self, model, kind="flip"):
        if self.strikes([kind]):
            piece(model.blocks[1].down.weight).detach().view(-1).view(torch.int64)[3] ^= 1 << 50


def train(folder, case):
    folder.mkdir(exist_ok=True)
    model, optimizer, data = prepared(case)
    faults = Faults(folder, case.get("faults", []))
    options = {"hooks": [Checkpoint(every, keep=None)], "directory": folder} if (every := case.get("every")) else {}
    options["state"] = {"seen": (seen := paceline.State(total=0.0))}
    with paceline.Session(model, optimizer, faults.loss, slices=SLICES, clip_norm=None, **options) as session:
        for inputs, targets in session.batches(data, BATCH, epochs=case["epochs"], shuffle=False):
            faults.step = session.global_step
            faults.flip(model, "early flip")
            if case.get("own loop"):
                session.backward(faults.loss(model(inputs), targets))
                optimizer.step()
            else:
                session.step(inputs, targets)
            if session.last_step.reason == "retry" and faults.strikes(["kill"]):
                os.kill(os.getpid(), signal.SIGKILL)
            if session.last_step.applied:
                faults.step = session.global_step
                faults.flip(model)
                seen.total += piece(model.blocks[1].down.weight).sum().item() if case.get("reads weights") else 0.0
        if case.get("chief edits") and session.is_chief:
            model.head.weight.data.mul_(2)
    torch.save((dict(model.state_dict()), seen.total), folder / f"result-{session.cluster.index}")
    if session.is_chief:
        status = session._runtime.client.status()
        alerts = [[fault.kind, fault.index, fault.step, fault.what] for fault in status.faults]
        (folder / "alerts.json").write_text(json.dumps(alerts))


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for name, case in json.loads((root / "job.json").read_text())["cases"].items():
        train(root / name, case)
