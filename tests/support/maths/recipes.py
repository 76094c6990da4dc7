"""One ordinary training loop, written twice: with a Session, and in plain PyTorch on whole batches."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import optim

import paceline
from maths import models
from paceline.data.order import order


def adam(model):
    return [optim.Adam(model.parameters(), 0.05)]


def momentum(model):
    """Unlike Adam, it shows a gradient that is off by a factor."""
    return [optim.SGD(model.parameters(), 0.1, momentum=0.9)]


def seeded(build, seed=0):
    torch.manual_seed(seed)
    return build()


def whole_batches(data, size, epoch=0, shuffle=True):
    indices = order(0, epoch, len(data[0])) if shuffle else torch.arange(len(data[0]))
    return [tuple(array[rows] for array in data) for rows in indices.split(size)]


def slices(batch, workers):
    """As docs/data.md states them."""
    parts = min(workers, max(1, len(batch[0]) // 2))
    return list(zip(*(array.tensor_split(parts) for array in batch), strict=True))


def descend(loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def state_of(model, *optimizers):
    """Weights, buffers, optimizer state and rates, under the names of the uncompiled model."""
    model = getattr(model, "_orig_mod", model)
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {
        "weights": {name: tensor.clone() for name, tensor in model.state_dict().items()},
        "optimizers": [
            {
                names[parameter]: {key: _dense(value) for key, value in state.items()}
                for parameter, state in optimizer.state.items()
                if state
            }
            for optimizer in optimizers
        ],
        "rates": [[float(group["lr"]) for group in optimizer.param_groups] for optimizer in optimizers],
    }


def _dense(value):
    return value.to_dense().clone() if isinstance(value, torch.Tensor) else value


@dataclass(frozen=True)
class Recipe:
    model: Callable = models.mlp
    optimizers: Callable = momentum
    data: Callable = models.points
    loss: Callable = F.mse_loss
    scheduler: Callable = lambda optimizers: []
    options: dict = field(default_factory=dict)
    shuffle: bool = True
    source: Callable | None = None
    """Makes the arguments of `batches` from the arrays."""
    by_update: bool = False
    before_step: Callable = lambda model, optimizers, step: None
    plain_model: Callable | None = None
    tolerance: float = 1e-6
    warning: str | None = None

    def shared(self, worker):
        """Every worker but the chief starts from other weights than the plain run."""
        model, data, steps = seeded(self.model, worker.index), self.data(), {}
        optimizers = self.optimizers(model)
        arguments = self.source(data) if self.source else (data, 10)
        scheduler, is_checked = self.scheduler(optimizers), False
        with paceline.Session(model, optimizers, self.loss, scheduler=scheduler, **self.options) as session:
            for inputs, targets in session.batches(*arguments, epochs=2, shuffle=self.shuffle and None):
                self.before_step(model, optimizers, session.global_step)
                if self.by_update:
                    loss = self.loss(model(inputs), targets)
                    step = session.update(*loss) if isinstance(loss, tuple) else session.update(loss)
                else:
                    step = session.step(inputs, targets)
                if step.applied:
                    steps[step.global_step] = [step.loss, step.grad_norm]
                else:
                    assert step.reason in ("accumulating", "nonfinite", "retry"), step
                assert not (is_checked and step.applied), "only a batch that is not finite may come again"
                is_checked = step.reason == "retry" or (is_checked and step.reason == "accumulating")
        return state_of(model, *optimizers) | {"global_step": session.global_step, "some": steps}

    def plain(self, workers):
        model, data, steps = seeded(self.plain_model or self.model), self.data(), {}
        optimizers = self.optimizers(model)
        schedulers = self.scheduler(optimizers)
        half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.options.get("precision"))
        scaler = torch.amp.GradScaler("cpu", enabled=half == torch.float16)
        for epoch in range(2):
            for inputs, targets in whole_batches(data, 10, epoch, self.shuffle):
                self.before_step(model, optimizers, len(steps))
                model.zero_grad()
                before = copy.deepcopy(model.state_dict())
                with torch.autocast("cpu", half, enabled=half is not None):
                    outputs = model(inputs)
                loss = self.loss(outputs.float() if half else outputs, targets)
                loss, weight = loss if isinstance(loss, tuple) else (loss, 1)
                scaler.scale(loss).backward()
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                gradients = [p.grad.to_dense() for p in model.parameters() if p.grad is not None]
                norm = torch.cat([gradient.abs().double().flatten() for gradient in gradients]).norm()
                if not (weight and loss.isfinite() and norm.isfinite()):
                    scaler.update()
                    model.load_state_dict(before)  # A skipped batch leaves no trace in the buffers.
                    continue
                if "clip_norm" in self.options:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), self.options["clip_norm"])
                for each in (*optimizers, *schedulers):
                    each.step()
                scaler.update()
                steps[len(steps) + 1] = [loss.item(), norm.item()]
        return state_of(model, *optimizers) | {"global_step": len(steps), "some": steps}
