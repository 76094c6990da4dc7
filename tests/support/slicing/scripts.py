"""Scripts as users write them. Each takes a function that it calls at the points where a fault may come."""

import math
import time
from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn

import paceline
from paceline.hooks import Checkpoint, StopAtStep
from slicing.recipes import RECIPES


def nothing(point):
    pass


def classify(reach=nothing, recipe="images", form="update", slow=0.0, largest=None, stop=None, epochs=3, **options):
    """With `slow`, worker 1 sleeps so long for each slice."""
    own, reasons = RECIPES[recipe](), Counter()
    hooks = [StopAtStep(last_step=stop)] if stop else []
    hooks += [Checkpoint(every_steps=options.pop("save_every"))] if "save_every" in options else []
    with paceline.Session(own.model, own.optimizer, own.loss, hooks=hooks, **options) as session:
        for _ in session.epochs(epochs):
            for inputs, targets in session.batches(own.data, own.batch):
                assert len(targets) <= (largest or own.batch), "out of memory"
                reach("body")
                time.sleep(slow * (session.cluster.index == 1))
                own.optimizer.zero_grad()  # Left over from the plain script.
                if form == "step":
                    step = session.step(inputs, targets)
                else:
                    step = session.update(*own.loss(own.model(inputs), targets))
                reasons[step.reason] += 1
    return own.model.state_dict(), dict(reasons)


def zoo(reach, directory, name):
    """Only the first chief starts from the plain run's weights, and has its unsaved buffers."""
    from zoo.habits import HABITS  # It takes a second to import.

    is_first = paceline.Cluster.detect().index == 0 and not (began := directory.with_name("began")).exists()
    if is_first:
        began.touch()
    return HABITS[name].run(directory, 0 if is_first else 1, reach=reach), None


class Gan:
    """Its noise is part of the data, so that its result does not depend on the slices."""

    def __init__(self):
        torch.manual_seed(0)
        self.data = (torch.randn(96, 3).double(), torch.randn(96, 2).double())
        self.maker = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 3)).double()
        self.critic = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()
        self.maker.register_buffer("passes", torch.tensor(0))
        self.model = nn.ModuleDict({"maker": self.maker, "critic": self.critic})
        self.optimizers = [torch.optim.Adam(part.parameters(), 0.02) for part in (self.critic, self.maker)]

    def turn(self, real, noise, update):
        self.maker.passes += 1
        fake = self.maker(noise)
        yield update(F.softplus(-self.critic(real)).mean() + F.softplus(self.critic(fake.detach())).mean(), 0)
        yield update(F.softplus(-self.critic(fake)).mean(), 1)


def gan(reach=nothing, stop=None, **options):
    own, reasons = Gan(), []
    hooks = [StopAtStep(last_step=stop)] if stop else []
    with paceline.Session(own.model, own.optimizers, hooks=hooks, **options) as session:

        def update(loss, number):
            reach(("first", "second")[number])
            return session.update(loss, optimizer=own.optimizers[number]).reason

        for real, noise in session.batches(own.data, 12, epochs=2, shuffle=False):
            reasons.append(tuple(own.turn(real, noise, update)))
    return own.model.state_dict(), reasons


def plain_gan():
    own = Gan()

    def update(loss, number):
        own.optimizers[number].zero_grad()
        loss.backward()
        own.optimizers[number].step()

    for real, noise in 2 * list(zip(*(column.split(12) for column in own.data), strict=True)):
        list(own.turn(real, noise, update))
    return own.model.state_dict()


def early_stopping(reach=nothing, at_top=False, keeps_state=False, loop="epochs", stop=None, **options):
    """It stops after 5 epochs of 7 steps, by a count of the epochs that were no better than the first."""
    own, begun = RECIPES["images"](), []
    progress = paceline.State(best=math.inf, bad_epochs=0)
    options["hooks"] = [StopAtStep(last_step=stop)] if stop else []
    with paceline.Session(
        own.model, own.optimizer, own.loss, state=progress if keeps_state else None, **options
    ) as session:
        for epoch in session.epochs(9) if loop == "epochs" else range(9):
            if at_top and progress.bad_epochs >= 4:
                break
            begun.append(epoch)
            for inputs, targets in session.batches(own.data, own.batch):
                reach("body")
                session.step(inputs, targets)
            progress.bad_epochs += epoch >= progress.best
            progress.best = min(progress.best, epoch)
            if not at_top and progress.bad_epochs >= 4:
                break
    return own.model.state_dict(), {"step": session.global_step, "begun": begun}


class Averaging(torch.optim.SGD):
    """As a schedule-free optimizer, it keeps other weights in the model for evaluating than for training."""

    is_elementwise = True

    def __init__(self, parameters, lr):
        super().__init__(parameters, lr, momentum=0.5)
        self.param_groups[0]["is_training"] = False

    @torch.no_grad()
    def switch(self, is_training):
        group = self.param_groups[0]
        if group["is_training"] != is_training:
            group["is_training"] = is_training
            for parameter in group["params"]:
                parameter.mul_(1.25 if is_training else 0.8)


class Unfreezing:
    """Its opening code reads and adds groups, switches the optimizer's mode, and edits weights, buffers and moments."""

    def __init__(self):
        torch.manual_seed(0)
        self.data = (torch.randn(32, 4).double(), torch.randn(32, 1).double())
        self.model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, 1)).double()
        self.model.register_buffer("temperature", torch.tensor(1.0).double())
        self.optimizer = Averaging(self.model[2].parameters(), 0.05)
        self.progress = paceline.State(openings=0)

    def open(self, epoch):
        self.optimizer.switch(True)
        self.progress.openings += 1
        if self.progress.openings == 2:
            self.optimizer.add_param_group({"params": self.model[0].requires_grad_().parameters(), "lr": 0.01})
        elif epoch > 1:
            self.optimizer.param_groups[1]["lr"] *= 2
        self.model[2].weight.data.mul_(0.9)
        self.model.temperature *= 1.1
        self.optimizer.state.clear()

    def loss(self, inputs, targets):
        return F.mse_loss(self.model(inputs) / self.model.temperature.clone(), targets)


def unfreezing(reach=nothing, stop=None, epochs=4, loop="epochs", lost_at=None, every_steps=None, **options):
    """At `lost_at`, a point and a step, it saves and fails."""
    own = Unfreezing()
    hooks = [StopAtStep(last_step=stop)] if stop else []
    hooks += [Checkpoint(every_steps=every_steps)] if every_steps else []
    with paceline.Session(own.model, own.optimizer, hooks=hooks, state={"own": own.progress}, **options) as session:

        def pass_by(point):
            reach(point)
            if lost_at == (point, session.global_step):
                session.save()
                raise InterruptedError

        for epoch in session.epochs(epochs) if loop == "epochs" else range(epochs):
            own.open(epoch)
            pass_by("opened")
            for inputs, targets in session.batches(own.data, 8, shuffle=False):
                reach("body")
                session.update(own.loss(inputs, targets))
                pass_by("stepped")
            own.optimizer.switch(False)
            pass_by("closed")
            if session.should_stop:
                break
    return own.model.state_dict(), session.global_step


def plain_unfreezing(epochs=4):
    own = Unfreezing()
    for epoch in range(epochs):
        own.open(epoch)
        for inputs, targets in zip(*(column.split(8) for column in own.data), strict=True):
            own.model.zero_grad()
            own.loss(inputs, targets).backward()
            own.optimizer.step()
        own.optimizer.switch(False)
    return own.model.state_dict()
