"""A strategy that a script defines itself, as CONTRIBUTING.md describes, trains as its rule says."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.testing import assert_close

import paceline
from paceline.backends.allreduce import AllReduceBackend
from paceline.protocol.spec import Mode
from paceline.strategies.base import Strategy
from paceline.strategies.local_updates import LocalUpdates

PERIOD, PERIODS = 3, 2


@dataclass(frozen=True)
class PartWay(LocalUpdates):
    """Every `period` steps, the center moves a `fraction` of the way to the mean of the workers' weights."""

    name = "part-way"
    period: int = 10
    fraction: float = 0.5

    def mode(self, workers, servers=0):
        return Mode(servers=servers > 0, period=self.period)

    def message(self, local, center, period):
        return (center - local) * self.fraction


class SignBackend(AllReduceBackend):
    def transform(self, gradients):
        return {index: gradient.sign() for index, gradient in gradients.items()}


@dataclass(frozen=True)
class Sign(Strategy):
    """The optimizer gets the sign of the whole batch's gradient."""

    name = "sign"

    def mode(self, workers, servers=0):
        return Mode(servers=False)

    def backend(self, context):
        return SignBackend(context)


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 1, bias=False).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def batch(worker, step):
    inputs = torch.randn(4, 3, generator=torch.Generator().manual_seed(100 * worker + step), dtype=torch.float64)
    return inputs, inputs.sum(1, keepdim=True)


def train():
    weights = []
    for strategy in (PartWay(PERIOD, 0.25), Sign()):
        model, optimizer = build()
        with paceline.Session(model, optimizer, mse_loss, strategy=strategy) as session:
            for step in range(PERIOD * PERIODS):
                session.step(*batch(session.cluster.index, step))
        weights.append(model.weight.detach())
    return weights


def plain_part_way(workers):
    model, optimizer = build()
    center = model.weight.detach().clone()
    for first in range(0, PERIOD * PERIODS, PERIOD):
        ends = []
        for worker in range(workers):
            model.load_state_dict({"weight": center})
            for inputs, targets in (batch(worker, step) for step in range(first, first + PERIOD)):
                optimizer.zero_grad()
                mse_loss(model(inputs), targets).backward()
                optimizer.step()
            ends.append(model.weight.detach().clone())
        center = center.lerp(torch.stack(ends).mean(0), 0.25)
    return center


def plain_sign(workers):
    model, optimizer = build()
    for step in range(PERIOD * PERIODS):
        inputs, targets = map(torch.cat, zip(*(batch(worker, step) for worker in range(workers)), strict=True))
        optimizer.zero_grad()
        mse_loss(model(inputs), targets).backward()
        model.weight.grad.sign_()
        optimizer.step()
    return model.weight.detach()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_strategy_from_one_file_gives_what_its_rule_gives_in_plain_pytorch(workers):
    results = [train()] if workers == 1 else paceline.launch(train, workers=workers)
    assert_close(results, [[plain_part_way(workers), plain_sign(workers)]] * workers)
