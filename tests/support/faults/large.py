"""A job whose state takes many pieces to send, with the faults of FOLDER/job.json wired in."""

import json
import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
import torch.nn.functional as F
from torch import nn

import paceline
from faults.plan import At, Injector
from paceline import fault_points

STEPS, BATCH = 24, 6


def build(seed=0):
    """The model, its optimizer, an average of its last layer, and the data."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 1500), nn.Tanh(), nn.Linear(1500, 1500), nn.Tanh(), nn.Linear(1500, 3))
    model[0].weight.data = model[0].weight.data.t().contiguous().t()
    model.unused = nn.Parameter(torch.zeros(16 << 20, dtype=torch.bfloat16), requires_grad=False)
    average = torch.optim.swa_utils.AveragedModel(model[4])
    draws = torch.Generator().manual_seed(0)
    data = torch.randn(STEPS * BATCH, 8, generator=draws), torch.randint(3, [STEPS * BATCH], generator=draws)
    return model, torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9), average, data


def outcome(model, optimizer, average):
    weights = {name: value for name, value in model.state_dict().items() if name != "unused"}
    return weights, optimizer.state_dict()["state"], average.state_dict()


def plain():
    model, optimizer, average, (inputs, labels) = build()
    for x, y in zip(inputs.split(BATCH), labels.split(BATCH), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        average.update_parameters(model[4])
    return outcome(model, optimizer, average)


def train(folder):
    index = paceline.Cluster.detect().index
    plan = [At(**fault) for fault in json.loads((folder / "job.json").read_text())["plan"]]
    injector, points = Injector(plan, folder, index), []
    fault_points.listeners += [points.append, injector.reach]
    model, optimizer, average, data = build(seed=index)
    unseen = model.unused.detach().view(torch.int16).numpy()
    with paceline.Session(model, optimizer, F.cross_entropy, state={"average": average}) as session:
        points.clear()
        for x, y in session.batches(data, BATCH, shuffle=False):
            injector.reach("body")
            if session.global_step == 1:
                unseen[:] = index + 1  # The replicas now differ.
            if injector.holds("worker 2 joining"):
                time.sleep(0.3)
            if session.step(x, y).applied:
                average.update_parameters(model[4])
    about = {"pid": os.getpid(), "sent": points.count("send piece"), "unused": [int(unseen.min()), int(unseen.max())]}
    torch.save((outcome(model, optimizer, average), about), folder / f"result-{index}")


if __name__ == "__main__":
    train(Path(sys.argv[1]))
