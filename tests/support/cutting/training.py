"""The same few clipped steps and an evaluation, in plain PyTorch and in a Session."""

from collections.abc import Mapping
from functools import cache

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import paceline
from cutting.models import BATCH, PROBLEMS
from paceline.hybrid.guards import piece

CLIP, EPOCHS = 0.3, 2


def prepared(name, optimizer="sgd"):
    problem = PROBLEMS[name]
    torch.manual_seed(0)
    data = problem.data()
    model = problem.build()
    for layer in model.modules():
        if problem.frozen_statistics and isinstance(layer, nn.BatchNorm2d):
            layer.eval()
    loader = DataLoader(TensorDataset(*data) if isinstance(data, tuple) else data, BATCH, collate_fn=problem.collate)
    return model, optimizer_for(model, optimizer), problem.loss, loader


def optimizer_for(model, kind):
    if kind == "adam":  # A large eps, since Adam would blow up the rounding of a gradient that should be 0.
        return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def called(model, inputs):
    return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)


def mean_and_weight(loss, outputs, targets):
    result = loss(outputs, targets)
    return result if isinstance(result, tuple) else (result, len(targets))


def plain_step(model, optimizer, loss, inputs, targets):
    optimizer.zero_grad()
    mean, _ = mean_and_weight(loss, called(model, inputs), targets)
    mean.backward()
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad = parameter.grad.to_dense()
    # In float32, torch's own norm of ResNet's head is off by more than the tests allow.
    norm = nn.utils.get_total_norm([p.grad.double() for p in model.parameters() if p.grad is not None])
    nn.utils.clip_grads_with_norm_(model.parameters(), CLIP, norm.float())
    optimizer.step()
    return mean.item(), norm.item()


def plain_loss(model, loss, loader):
    with torch.no_grad():
        terms = [mean_and_weight(loss, called(model.eval(), inputs), targets) for inputs, targets in loader]
    return float(sum(mean * weight for mean, weight in terms) / sum(weight for _, weight in terms))


def state_of(model, optimizer):
    states = {name: dict(optimizer.state[p]) for name, p in model.named_parameters() if optimizer.state.get(p)}
    dense = {name: {key: value.to_dense() for key, value in state.items()} for name, state in states.items()}
    return {"weights": dict(model.state_dict()), "optimizer": dense}


@cache
def plain(name, optimizer="sgd", epochs=EPOCHS):
    model, optimizer, loss, loader = prepared(name, optimizer)
    steps = [plain_step(model, optimizer, loss, *batch) for _ in range(epochs) for batch in loader]
    return state_of(model, optimizer) | {"steps": steps, "loss": plain_loss(model, loss, loader)}


def in_session(worker, name, strategy, optimizer="sgd", epochs=EPOCHS, by_update=False, **options):
    model, optimizer, loss, loader = prepared(name, optimizer)
    steps = []
    with paceline.Session(model, optimizer, loss, strategy=strategy, clip_norm=CLIP, **options) as session:
        for inputs, targets in session.batches(loader, epochs=epochs):
            if by_update:
                step = session.update(*mean_and_weight(loss, called(model, inputs), targets))
            else:
                step = session.step(inputs, targets)
            steps += [(step.loss, step.grad_norm)] * step.applied
        score = session.evaluate(loader)["loss"]
        held = sum(own.numel() for own in map(piece, model.parameters()) if any(own.stride()))
        held /= sum(p.numel() for p in model.parameters())
    return state_of(model, optimizer) | {"steps": steps, "loss": score, "held": held, "placement": session.placement()}


def assert_equals_plain(results, expected):
    """Worker 0 has a slice of every batch, and so sees every step."""
    assert min(norm for _, norm in expected["steps"]) > CLIP
    assert_close(results[0]["steps"], expected["steps"], atol=1e-5, rtol=1e-5)
    for result in results:
        for part in ("weights", "optimizer", "loss"):
            assert_close(result[part], expected[part], atol=1e-5, rtol=1e-5)
