"""Runs cases of the zoo under a layout, and adds those that only a cut model finds hard."""

import copy
from dataclasses import replace
from functools import partial

import torch
from safetensors.torch import save_file
from torch import nn, optim

import paceline
from paceline.hooks import StopAtStep
from zoo.case import BATCH, EPOCHS, STOP, Case, ids, mean_over_examples, state_of
from zoo.habits import HABITS, ActNorm, head
from zoo.layers import after_linear
from zoo.optimizers import matrices, using


class Centering(nn.Module):
    """Its own forward pass writes the bias of a block."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 6), nn.Linear(6, 3)

    def forward(self, inputs):
        self.first.bias.data.lerp_(inputs.mean(0), 0.1)
        return self.last(self.first(inputs))


class Counting(optim.SGD):
    """It counts its steps in its group, in an attribute, and in a history that only its own state dict knows."""

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, lr)
        self.count, self.history = 0, {"steps": 0}

    def step(self):
        (group,) = self.param_groups
        group["count"] = group.get("count", 0) + 1
        self.count += 1
        self.history["steps"] += 1
        for parameter in group["params"]:
            if parameter.grad is not None:
                parameter.grad = 3 * parameter.grad / (group["count"] + self.count + self.history["steps"])
        super().step()

    def state_dict(self):
        return super().state_dict() | {"history": dict(self.history)}

    def load_state_dict(self, state):
        self.history = dict(state["history"])
        super().load_state_dict({key: state[key] for key in ("state", "param_groups")})


class KeepsAList(optim.SGD):
    """Its velocities are in an attribute."""

    def step(self):
        parameters = [parameter for parameter in self.param_groups[0]["params"] if parameter.grad is not None]
        olds = getattr(self, "velocities", [0] * len(parameters))
        self.velocities = [0.9 * old + parameter.grad for old, parameter in zip(olds, parameters, strict=True)]
        for parameter, velocity in zip(parameters, self.velocities, strict=True):
            parameter.data.sub_(0.05 * velocity)


def tied():
    model = nn.Sequential(nn.Embedding(40, 6, max_norm=1.0), nn.Linear(6, 6), nn.Linear(6, 40, bias=False))
    model[2].weight = model[0].weight
    return model


def adversarial(model, inputs):
    """A bare backward pass whose gradient the script uses for the inputs, and drops for the weights."""
    inputs = inputs.clone().requires_grad_()
    mean_over_examples(model, inputs).backward()
    model.zero_grad()
    return mean_over_examples(model, inputs.detach() + inputs.grad)


def with_a_head(name, width):
    """So that a second stage has weights."""
    return replace(HABITS[name], model=lambda: HABITS[name].model().append(nn.Linear(width, 2)))


OWN = {
    **{name: with_a_head(name, 6) for name in ("temperature_set", "buffer_registered_late", "buffer_that_was_empty")},
    "unsaved_buffer": with_a_head("unsaved_buffer", 4),
    "initialized_at_once": after_linear(partial(ActNorm, at=1)),
    "counting": using(Counting),
    "written_outside_its_block": Case(Centering),
    "keeps_a_list": using(KeepsAList, 0.05),
    "tied_max_norm": Case(tied, ids(40, 3)),
    "gradient_dropped": replace(head, loss=adversarial),
}


def stopped_and_resumed(worker, case, strategy, stop=STOP):
    """The final weights and the checkpoint's, or the text of a refusal. Only the chief starts from the plain run's."""
    options = {"directory": worker.folder / "run", "seed": 0, "slices": 2, "strategy": strategy}
    for hooks in ([StopAtStep(last_step=stop)], []):
        model, optimizer, inputs = case.build(worker.index)
        optimizer.is_elementwise = True
        try:
            with paceline.Session(model, optimizer, of_outputs, hooks=hooks, **options) as session:
                for epoch in session.epochs(EPOCHS):
                    case.opening(model, optimizer, epoch)
                    for (some,) in session.batches((inputs,), BATCH, shuffle=False):
                        optimizer.zero_grad()
                        session.update(case.loss(model, some)) if strategy.shard else session.step(some, some)
        except paceline.UsageError as error:
            return str(error)
    return [state_of(model), dict(paceline.load_weights(options["directory"]))]


def of_outputs(outputs, _):
    return mean_over_examples(lambda _: outputs, None)


def warm_average(worker, strategy):
    """The weights of the model, of its copy and of a teacher, and what they should be."""
    torch.manual_seed(1)
    pretrained, teacher = matrices().state_dict(), matrices()
    expected = [dict(pretrained), dict(pretrained), state_of(teacher)]
    save_file(pretrained, path := worker.folder / f"start-{worker.index}.safetensors")
    torch.manual_seed(2 + worker.index)
    model = matrices()
    state = {"average": copy.deepcopy(model), "teacher": teacher}
    optimizer = optim.SGD(model.parameters(), 0.1)
    with paceline.Session(model, optimizer, of_outputs, strategy=strategy, warm_start=path, state=state):
        return [state_of(module) for module in (model, *state.values())], expected
