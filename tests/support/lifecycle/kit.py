"""A small task, its plain-PyTorch oracle, and ways to break a run and to read what it left."""

import json
import os
import signal
import sys
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

import paceline

BATCH = 8


def examples(count, seed):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs[:, :3].argmax(1)


TRAIN, VALID = examples(80, 0), examples(37, 1)
"""An epoch has 10 steps."""


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def model_fn(params):
    net = network()
    return {
        "model": net,
        "optimizer": torch.optim.SGD(net.parameters(), params.get("lr", 0.1), momentum=0.5),
        "loss": F.cross_entropy,
        "metrics": {"accuracy": MulticlassAccuracy(3, average="micro")},
    }


def open_session(directory, *hooks, **options):
    return paceline.Session(**(model_fn({}) | options), directory=directory, hooks=hooks)


def train(session, steps=None, epochs=None):
    with session:
        if steps:
            session.request_stop(at_step=steps)
        for batch in session.batches(TRAIN, BATCH, epochs=epochs, shuffle=False):
            session.step(*batch)
    return session


def plain(steps):
    """For each step from 1, its training loss and accuracy, and the weights after it."""
    made, history = model_fn({}), {}
    for step, (x, y) in enumerate(islice(cycle(zip(*(t.split(BATCH) for t in TRAIN), strict=True)), steps), 1):
        outputs = made["model"](x)
        loss = F.cross_entropy(outputs, y)
        made["optimizer"].zero_grad()
        loss.backward()
        made["optimizer"].step()
        weights = {name: value.clone() for name, value in made["model"].state_dict().items()}
        history[step] = {"loss": loss.item(), "accuracy": accuracy(outputs, y), "weights": weights}
    return history


def accuracy(outputs, labels):
    return (outputs.argmax(1) == labels).float().mean().item()


@torch.no_grad()
def outputs_of(weights, inputs, net=None):
    net = network() if net is None else net
    net.load_state_dict(weights)
    return net.eval()(inputs)


def scores_of(weights, data=VALID, net=None):
    outputs = outputs_of(weights, data[0], net)
    return {"loss": F.cross_entropy(outputs, data[1]).item(), "accuracy": accuracy(outputs, data[1])}


def saved(directory):
    """The manifest and the weights of each checkpoint by step, read without Paceline."""
    found = {}
    for path in Path(directory).glob("checkpoints/*/manifest.json"):
        manifest = json.loads(path.read_text())
        assert manifest["step"] not in found
        found[manifest["step"]] = manifest, load_file(path.with_name("weights.safetensors"))
    return dict(sorted(found.items()))


def curves(folder):
    """The (step, value) points of each tag, on which both of TensorBoard's readers must agree."""
    # TensorBoard's own switch for reading without TensorFlow, which takes long to import.
    sys.modules.setdefault("tensorboard.compat.notf", ModuleType("notf"))
    from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

    old, new = (kind.EventAccumulator(str(folder)).Reload() for kind in (event_accumulator, plugin_event_accumulator))
    points = {tag: [(event.step, event.value) for event in old.Scalars(tag)] for tag in old.Tags()["scalars"]}
    assert {tag: [event.step for event in new.Tensors(tag)] for tag in new.Tags()["tensors"]} == {
        tag: [step for step, _ in curve] for tag, curve in points.items()
    }
    return points


def steps_in(folder, tag="loss"):
    return [step for step, _ in curves(folder)[tag]]


class Crashed(Exception):
    pass


class CrashAt(paceline.Hook):
    def __init__(self, step):
        self.step = step

    def after_step(self, session, step):
        if step.global_step == self.step:
            raise Crashed


def kill_once(mark, pid=None):
    with suppress(FileExistsError):
        Path(mark).touch(exist_ok=False)
        os.kill(pid or os.getpid(), signal.SIGKILL)


class KillAt(paceline.Hook):
    """The chief kills itself, or the first task of `role`, once it has reached `step`."""

    def __init__(self, step, mark, role=None):
        self.step, self.mark, self.role = step, mark, role

    def before_step(self, session):
        if session.is_chief and session.global_step >= self.step and not self.mark.exists():
            tasks = session.link.status().tasks
            kill_once(self.mark, self.role and next(task.pid for task in tasks if task.role == self.role))
