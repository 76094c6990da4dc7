"""The cases whose loop is of its own kind. Each has a `shared` and a `plain` form, as a Recipe has."""

import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import paceline
from maths import models
from maths.recipes import adam, descend, momentum, seeded, slices, state_of, whole_batches


class Case:
    tolerance = 1e-6
    warning = None


def start(build=models.mlp, optimizers=momentum):
    model = seeded(build)
    return model, optimizers(model)[0]


def joined(batches):
    return [torch.cat(arrays) for arrays in zip(*batches, strict=True)]


def moving_average(model):
    return AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.6))


@dataclass
class HandFed(Case):
    """Workers have batches of unequal sizes, and unequal numbers of them. The chief has the fewest."""

    by_update: bool = False
    accumulate: int = 1

    def batches(self, index):
        inputs, targets = models.points(200)
        sizes = [2 + (3 * index + number) % 5 for number in range(3 + 2 * index)]
        rows = (50 * index + torch.arange(sum(sizes))).split(sizes)
        return [(inputs[some], targets[some]) for some in rows]

    def shared(self, worker):
        model, optimizer = start()
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        with paceline.Session(model, optimizer, F.mse_loss, scheduler=scheduler, accumulate=self.accumulate) as session:
            for inputs, targets in self.batches(worker.index):
                if self.by_update:
                    session.update(F.mse_loss(model(inputs), targets), len(inputs))
                else:
                    session.step(inputs, targets)
        return state_of(model, optimizer)

    def plain(self, workers):
        model, optimizer = start()
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        fed = [self.batches(index) for index in range(workers)]
        for first in range(0, len(fed[-1]), self.accumulate):
            inputs, targets = joined(batch for own in fed for batch in own[first : first + self.accumulate])
            descend(F.mse_loss(model(inputs), targets), optimizer)
            scheduler.step()
        return state_of(model, optimizer)


class Skipping(Case):
    """A slice that holds a marked example is skipped with `continue`."""

    warning = "counts as skipped"

    def data(self):
        return *models.points(43), torch.isin(torch.arange(43), torch.tensor([0, 19, 41]))

    def shared(self, worker):
        model, optimizer = start()
        with paceline.Session(model, optimizer, F.mse_loss) as session:
            for inputs, targets, marked in session.batches(self.data(), 10, epochs=2, shuffle=False):
                if marked.any():
                    continue
                session.step(inputs, targets)
        return state_of(model, optimizer)

    def plain(self, workers):
        model, optimizer = start()
        for batch in whole_batches(self.data(), 10, shuffle=False) * 2:
            if kept := [part[:2] for part in slices(batch, workers) if not part[2].any()]:
                inputs, targets = joined(kept)
                descend(F.mse_loss(model(inputs), targets), optimizer)
        return state_of(model, optimizer)


class SittingOut(Case):
    """Each epoch ends on a batch that only one worker sees, and the others' averages must not miss it."""

    def shared(self, worker):
        model, optimizer = start()
        average, after_epochs = moving_average(model), []
        with paceline.Session(model, optimizer, F.mse_loss, state={"average": average}) as session:
            for _ in session.epochs(2):
                for batch in session.batches(models.points(), 10):
                    session.step(*batch)
                    average.update_parameters(model)
                after_epochs.append([state_of(model), state_of(average)])
        return state_of(model, optimizer) | {"epochs": after_epochs, "average": state_of(average)}

    def plain(self, workers):
        model, optimizer = start()
        average, after_epochs = moving_average(model), []
        for epoch in range(2):
            for inputs, targets in whole_batches(models.points(), 10, epoch):
                descend(F.mse_loss(model(inputs), targets), optimizer)
                average.update_parameters(model)
            after_epochs.append([state_of(model), state_of(average)])
        return state_of(model, optimizer) | {"epochs": after_epochs, "average": state_of(average)}


class Adversaries(Case):
    """Two updates on each batch, each for one optimizer. The second reuses a graph from before the first."""

    def train(self, batches, update):
        for noise, real in batches:
            fake = self.model["maker"](noise)
            judge = self.model["judge"]
            update((F.softplus(judge(fake.detach())) + F.softplus(-judge(real))).mean(), optimizer=self.both[1])
            update(F.softplus(-judge(fake)).mean(), optimizer=self.both[0])

    def build(self):
        self.model = seeded(lambda: nn.ModuleDict({"maker": models.mlp(), "judge": nn.Linear(3, 1).double()}))
        self.both = adam(self.model["maker"]) + momentum(self.model["judge"])

    def shared(self, worker):
        self.build()
        with paceline.Session(self.model, self.both) as session:
            self.train(session.batches(models.points(), 10, epochs=2), session.update)
        return state_of(self.model, *self.both)

    def plain(self, workers):
        self.build()
        for epoch in range(2):
            self.train(whole_batches(models.points(), 10, epoch), descend)
        return state_of(self.model, *self.both)


class TwoSessions(Case):
    """Adam's state passes from plain steps to a Session, to a second one, and back to a plain step."""

    def train(self, middle):
        (model, optimizer), data = start(optimizers=adam), models.points()
        descend(F.mse_loss(model(data[0]), data[1]), optimizer)
        middle(model, optimizer, data)
        middle(model, optimizer, data)
        descend(F.mse_loss(model(data[0]), data[1]), optimizer)
        return state_of(model, optimizer)

    def shared(self, worker):
        def middle(model, optimizer, data):
            with paceline.Session(model, optimizer, F.mse_loss) as session:
                for batch in session.batches(data, 10):
                    session.step(*batch)

        return self.train(middle)

    def plain(self, workers):
        def middle(model, optimizer, data):
            for inputs, targets in whole_batches(data, 10):
                descend(F.mse_loss(model(inputs), targets), optimizer)

        return self.train(middle)


class BatchNorm(Case):
    """Statistics are per slice, and the running ones are the slices' weighted mean, in the checkpoint too."""

    def build(self):
        return models.normalized(nn.BatchNorm1d)

    def shared(self, worker):
        model, optimizer = start(self.build)
        with paceline.Session(model, optimizer, F.mse_loss, directory=worker.folder / "run") as session:
            for batch in session.batches(models.points(), 10, epochs=2):
                session.step(*batch)
        return state_of(model, optimizer) | {"saved": dict(paceline.load_weights(worker.folder / "run"))}

    def plain(self, workers):
        model, optimizer = start(self.build)
        for epoch in range(2):
            for batch in whole_batches(models.points(), 10, epoch):
                before, loss, mean, variance = copy.deepcopy(dict(model[1].named_buffers())), 0, 0, 0
                for inputs, targets in slices(batch, workers):
                    for name, buffer in before.items():
                        setattr(model[1], name, buffer.clone())
                    share = len(inputs) / len(batch[0])
                    loss += share * F.mse_loss(model(inputs), targets)
                    mean += share * model[1].running_mean
                    variance += share * model[1].running_var
                descend(loss, optimizer)
                model[1].running_mean, model[1].running_var = mean, variance
        return state_of(model, optimizer) | {"saved": dict(model.state_dict())}


class CompiledNames(Case):
    def shared(self, worker):
        model, optimizer = start()
        compiled = torch.compile(model, backend="eager")
        with paceline.Session(compiled, optimizer, directory=worker.folder / "run") as session:
            live = session.state_dict()
        return {"live": dict(live), "saved": dict(paceline.load_weights(worker.folder / "run"))}

    def plain(self, workers):
        return {key: dict(start()[0].state_dict()) for key in ("live", "saved")}


LOOPS = {
    "hand_fed": HandFed(),
    "hand_fed_by_update": HandFed(by_update=True),
    "hand_fed_accumulate": HandFed(by_update=True, accumulate=2),
    "continue": Skipping(),
    "sitting_out_with_an_average": SittingOut(),
    "two_updates_on_a_batch": Adversaries(),
    "two_sessions": TwoSessions(),
    "batch_norm": BatchNorm(),
    "compiled_names": CompiledNames(),
}
