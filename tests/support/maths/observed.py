"""The cases that have no plain form: each reports what its worker saw."""

import torch
import torch.nn.functional as F
from torch import nn

import paceline
from maths import models
from maths.loops import start
from maths.ordinary import OPTIMIZERS
from paceline.hooks import StopAtStep


def dropout_masks(worker):
    """For each way of feeding the model. Every worker has seeded its script alike."""
    data = models.points(24)
    own = [tuple(array[worker.index :: worker.count] for array in data)] * 3

    def draw(by_hand, by_update):
        model, optimizer = start(lambda: nn.Sequential(nn.Linear(4, 64), nn.Dropout(), nn.Linear(64, 3)).double())
        masks = []
        model[1].register_forward_hook(lambda module, inputs, output: masks.append(output[0].bool().tolist()))
        with paceline.Session(model, optimizer, F.mse_loss) as session:
            for inputs, targets in own if by_hand else session.batches(data, 24, epochs=3):
                if by_update:
                    session.update(F.mse_loss(model(inputs), targets))
                else:
                    session.step(inputs, targets)
        return masks

    return {"batches": draw(False, True), "hand_fed_step": draw(True, False), "hand_fed_update": draw(True, True)}


def homes(worker):
    """Where the largest weight lives, under each optimizer."""
    found = {}
    for name, kind in OPTIMIZERS.items():
        model = models.mlp(bias=False)
        with paceline.Session(model, kind(model.parameters())) as session:
            found[name] = session.placement().parameters["0.weight"]
    return found


def shuffles(worker):
    """The examples of each step, over one call for each of two epochs."""
    (model, optimizer), seen = start(), {}
    with paceline.Session(model, optimizer, F.mse_loss) as session:
        for _ in range(2):
            for inputs, targets, numbers in session.batches((*models.points(), torch.arange(23)), 10):
                seen[session.step(inputs, targets).global_step] = numbers.tolist()
    return seen


def autocast_types(worker):
    types = {}
    for precision in ("bf16", "fp16"):
        model, optimizer = start(lambda: models.mlp().float())
        inner = []
        model[0].register_forward_hook(lambda module, inputs, output, inner=inner: inner.append(output.dtype))
        with paceline.Session(model, optimizer, precision=precision):
            outer = model(torch.ones(2, 4)).dtype
        model(torch.ones(2, 4))
        types[precision] = (*inner, outer)
    return types


def loss_scales(worker):
    """One slice of the second batch overflows. The run stops after the third batch, and resumes."""
    inputs, targets = models.points(60, dtype=torch.float32)
    targets[23] = 1e9

    def train(hooks):
        (model, optimizer), scales, reasons = start(lambda: nn.Linear(4, 3)), [], []
        with paceline.Session(
            model, optimizer, precision="fp16", directory=worker.folder / "run", hooks=hooks
        ) as session:
            for some, their_targets in session.batches((inputs, targets), 12, shuffle=False):
                loss = F.mse_loss(model(some), their_targets) / 100
                loss.register_hook(lambda scale: scales.append(scale.item()))
                reasons.append(session.update(loss).reason)
        return list(zip(scales, reasons, strict=True))

    return train([StopAtStep(2)]), train([])


OBSERVED = {case.__name__: case for case in (dropout_masks, homes, shuffles, autocast_types, loss_scales)}
