"""Trains a model whose result depends on the slices: in a Session, and in plain PyTorch that runs them in turn.

A model takes inputs and targets, and gives its loss.
"""

import copy

import torch

import paceline
from slicing.oracle import cut, hashed

EXAMPLES, BATCH = 51, 16
"""The last batch has 3 examples, so only one worker gets a slice of it."""


def prepared(build):
    """With momentum and decay, a weight that no slice has used differs from one whose gradient is 0."""
    torch.manual_seed(0)
    data = torch.randn(EXAMPLES, 6).double(), torch.randn(EXAMPLES, 6).double()
    model = build().double()
    return model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.1), data


def loss_of(model, inputs, targets):
    return model.loss(inputs, targets) if type(model).forward is torch.nn.Module.forward else model(inputs, targets)


def plain(build, slices, micro_batches=1, evaluates=False):
    model, optimizer, (inputs, targets) = prepared(build)
    losses = []
    for start in range(0, EXAMPLES, BATCH):
        rows = torch.arange(start, min(start + BATCH, EXAMPLES))
        optimizer.zero_grad()
        losses.append(0.0)
        for number, own in enumerate(cut(rows, slices)):
            torch.manual_seed(hashed("step", 0, 0, 0, start, number))
            for some in cut(own, micro_batches):
                loss = loss_of(model, inputs[some], targets[some]) * len(some) / len(rows)
                loss.backward()
                losses[-1] += loss.item()
        optimizer.step()
    result = {"weights": dict(model.state_dict()), "losses": losses}
    if evaluates:
        with torch.no_grad():
            result["rows"] = [model.eval()(x[None], y[None]).item() for x, y in zip(inputs[:7], targets, strict=False)]
    return result


def in_session(worker, build, strategy, by_update=False, evaluates=False, **options):
    model, optimizer, data = prepared(build)
    losses, result = [], {}
    with paceline.Session(model, optimizer, strategy=strategy, **options) as session:
        for batch in session.batches(data, BATCH, shuffle=False):
            step = session.update(loss_of(model, *batch), len(batch[0])) if by_update else session.step(tuple(batch))
            losses += [step.loss] * step.applied
        if evaluates:  # One at a time, so that each takes a path of its own.
            with torch.no_grad():
                rows = range(worker.index, 7, worker.count)
                result["rows"] = {row: model.eval()(data[0][row, None], data[1][row, None]).item() for row in rows}
    return result | {"weights": copy.deepcopy(dict(model.state_dict())), "losses": losses}


def assert_same(results, expected):
    """Worker 0 has a slice of every batch, and so sees every step."""
    torch.testing.assert_close(results[0]["losses"], expected["losses"], rtol=0, atol=1e-6)
    for result in results:
        torch.testing.assert_close(result["weights"], expected["weights"], rtol=0, atol=1e-7)
    if "rows" in expected:
        rows = {row: value for result in results for row, value in result["rows"].items()}
        torch.testing.assert_close(rows, dict(enumerate(expected["rows"])), rtol=0, atol=1e-6)
