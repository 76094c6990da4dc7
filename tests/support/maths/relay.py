"""One training run that is stopped, and taken up by another layout, again and again."""

import torch.nn.functional as F
from torch.optim import lr_scheduler

import paceline
from maths import models
from maths.loops import moving_average, start
from maths.recipes import adam, descend, state_of, whole_batches
from paceline.hooks import StopAtStep

EXAMPLES, EPOCHS, STEPS = 43, 4, 20


def _build():
    model, optimizer = start(optimizers=adam)
    each_step, each_epoch = lr_scheduler.ExponentialLR(optimizer, 0.95), lr_scheduler.StepLR(optimizer, 1, 0.7)
    return model, optimizer, each_step, each_epoch, moving_average(model)


def _outcome(model, optimizer, average, step):
    outcome = state_of(model, optimizer) | {"average": state_of(average), "global_step": step}
    if step < STEPS:
        del outcome["rates"]  # A stopped script still runs the rest of its epoch's body.
    return outcome


def shared(worker, last_step=None):
    model, optimizer, each_step, each_epoch, average = _build()
    steps = []
    with paceline.Session(
        model,
        optimizer,
        F.mse_loss,
        scheduler=each_step,
        state={"average": average, "each_epoch": each_epoch},
        hooks=[StopAtStep(last_step)] if last_step else [],
        directory=worker.folder / "run",
    ) as session:
        for _ in session.epochs(EPOCHS):
            for batch in session.batches(models.points(EXAMPLES), 10):
                steps.append(session.step(*batch).global_step)
                average.update_parameters(model)
            each_epoch.step()
    return _outcome(model, optimizer, average, session.global_step), steps


def plain(last_step):
    model, optimizer, each_step, each_epoch, average = _build()
    for epoch in range(EPOCHS):
        for inputs, targets in whole_batches(models.points(EXAMPLES), 10, epoch):
            if each_step.last_epoch < last_step:
                descend(F.mse_loss(model(inputs), targets), optimizer)
                each_step.step()
                average.update_parameters(model)
        each_epoch.step()
    return _outcome(model, optimizer, average, last_step)
