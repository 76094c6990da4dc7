"""A run in which one worker is late with its first gradient, and the weights count the examples."""

import torch
from torch import nn, optim

import paceline
from maths.replay import wait_for

EXAMPLES, BATCH_SIZE = 96, 4


def straggle(strategy, late_by, worker):
    """An update takes 1/n from the weight of each of its n examples. The last worker is the late one."""
    model = nn.ParameterDict({"tally": torch.zeros(EXAMPLES, dtype=torch.float64)})
    is_slow, steps = worker.index == worker.count - 1, []
    with paceline.Session(model, optim.SGD(model.parameters(), 1.0), strategy=strategy) as session:
        for numbers in session.batches(torch.arange(EXAMPLES), BATCH_SIZE):
            loss = model["tally"][numbers].mean()
            if is_slow and not steps:
                (worker.folder / "holding").touch()
                wait_for(worker.folder / "overtaken")
            wait_for(worker.folder / "holding")
            step = session.update(loss)
            steps.append((numbers.tolist(), step.reason, step.global_step))
            if step.global_step >= late_by:
                (worker.folder / "overtaken").touch()
    return steps, model["tally"].detach(), session.global_step


def fall_behind(limit, worker):
    """Worker 1 submits gradients that are 0, 1, 2, ... updates old. Gives why each was not applied."""
    model, reasons = nn.ParameterDict({"weight": torch.zeros(())}), []
    strategy = paceline.Async(max_staleness=limit)
    with paceline.Session(model, optim.SGD(model.parameters(), 1.0), strategy=strategy) as session:
        for age in range(4):
            if worker.index == 1:
                session.state_dict()
                loss = model["weight"] * 100
                (worker.folder / f"computed {age}").touch()
                wait_for(worker.folder / f"aged {age}")
                reasons.append(session.update(loss).reason)
            else:
                wait_for(worker.folder / f"computed {age}")
                session.state_dict()
                reasons += [session.update(model["weight"] * 1).reason for _ in range(age)]
                (worker.folder / f"aged {age}").touch()
    return reasons, model["weight"].item()
