"""What people's own layers and scripts do: write parameters, change the model, edit buffers, run backward passes."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune

from zoo.case import Case, descent, ids, mean_over_examples
from zoo.layers import Calls, after_linear, normalized
from zoo.optimizers import WRAPS, SharesGroups

WIDE = 1500
"""So many rows of six doubles are more than Paceline copies at every step."""
CHANGED = "while the Session was open, which this strategy cannot follow"


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("passes", torch.tensor(0))

    def count(self):
        self.passes += 1
        return int(self.passes)


class ActNorm(Counted):
    """Sets its shift from the data, in one pass."""

    def __init__(self, at):
        super().__init__()
        self.shift, self.at = nn.Parameter(torch.zeros(6)), at

    def forward(self, inputs):
        if self.count() == self.at:
            self.shift.data.copy_(-inputs.detach().mean(0))
        return inputs + self.shift


class Codebook(Counted):
    """Once, it replaces some codes with examples. Which ones depends on the slice."""

    def __init__(self, codes, at, through_data):
        super().__init__()
        self.codes, self.at, self.through_data = nn.Parameter(torch.randn(codes, 6)), at, through_data

    def forward(self, inputs):
        if self.count() == self.at:
            with torch.no_grad():
                (self.codes.data if self.through_data else self.codes)[torch.randperm(len(self.codes))[:2]] = inputs[:2]
        return (inputs @ self.codes.T).softmax(1) @ self.codes


class PowerIteration(nn.Linear):
    """Spectral normalization as it was first written, with its vector in a parameter that `.data` replaces."""

    def __init__(self):
        super().__init__(6, 6)
        self.u = nn.Parameter(torch.randn(6), requires_grad=False)

    def forward(self, inputs):
        self.u.data = F.normalize(self.weight.data @ (self.weight.data.T @ self.u.data), dim=0)
        return super().forward(inputs) / (self.u.clone() @ self.weight).norm()


class Centered(nn.Module):
    """Keeps a running mean in a frozen parameter, through a view that it took when it was first run."""

    def __init__(self):
        super().__init__()
        self.center, self.view = nn.Parameter(torch.zeros(6), requires_grad=False), None

    def forward(self, inputs):
        self.view = self.center.detach().numpy() if self.view is None else self.view
        self.view += 0.1 * (inputs.detach().mean(0).numpy() - self.view)
        return inputs - self.center


class RegistersLate(Counted):
    def __init__(self, placeholder):
        super().__init__()
        if placeholder != "nothing":
            self.register_buffer("typical", placeholder)

    def forward(self, inputs):
        passes = self.count()
        if getattr(self, "typical", None) is None or not self.typical.numel():
            self.register_buffer("typical", inputs.new_ones(6))
        elif passes > 1:
            self.typical = self.typical.lerp(inputs.detach().mean(0), 0.3)
        return inputs - self.typical


class RandomFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("waves", torch.randn(6, 4), persistent=False)

    def forward(self, inputs):
        return (inputs @ self.waves).sin()


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("temperature", torch.tensor(1.0))

    def forward(self, inputs):
        return inputs / self.temperature


class Renamed(nn.Module):
    """Its state dict hides a level, and has a number that is no tensor of the model."""

    def __init__(self):
        super().__init__()
        self.inner = normalized()
        self.register_state_dict_post_hook(self.hide)
        self.register_load_state_dict_pre_hook(self.show)

    @staticmethod
    def hide(module, state, prefix, _):
        for key in [key for key in state if key.startswith(f"{prefix}inner.")]:
            state[key.replace("inner.", "")] = state.pop(key)
        state[f"{prefix}version"] = torch.tensor(3)

    @staticmethod
    def show(module, state, prefix, *_):
        del state[f"{prefix}version"]
        for key in [key for key in state if key.startswith(prefix)]:
            state[f"{prefix}inner.{key.removeprefix(prefix)}"] = state.pop(key)

    def forward(self, inputs):
        return self.inner(inputs)


def cool(model, optimizer, epoch):
    next(layer for layer in model if isinstance(layer, Tempered)).temperature.fill_(1.5**epoch)


def heat(model, *_):
    model[1].temperature.add_(0.25)


def reset_statistics(model, optimizer, epoch):
    model[1][1].reset_running_stats()


def prune_later(model, optimizer, epoch):
    if epoch >= 1 and not prune.is_pruned(model):
        prune.l1_unstructured(model[0], "weight", 0.4)


def normalize_later(model, optimizer, epoch):
    if epoch >= 1 and len(optimizer.param_groups) == 1:
        parametrizations.weight_norm(model[0])
        optimizer.add_param_group({"params": model[0].parametrizations.parameters()})


def replace_head(model, optimizer, epoch):
    if epoch >= 1 and model[1].out_features == 2:
        model[1] = nn.Linear(6, 3).double()
        model[1].load_state_dict({"weight": torch.eye(3, 6), "bias": torch.zeros(3)})
        optimizer.add_param_group({"params": model[1].parameters(), "lr": 0.02})


def widen_head(model, optimizer, epoch):
    if epoch >= 1 and len(model[1].weight) == 2:
        model[1].weight.data = torch.cat([model[1].weight.data, torch.eye(1, 6).double()])
        model[1].weight.grad = None


def in_two_passes(model, inputs):
    mean_over_examples(model, 2 * inputs).backward()
    return mean_over_examples(model, inputs)


def with_a_penalty(model, inputs):
    inputs = inputs.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(inputs).tanh().sum(), inputs, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def compiled(build):
    return torch.compile(build(), backend="eager", dynamic=True)


def many_habits():
    return nn.Sequential(
        nn.Embedding(40, 6, max_norm=1.0), Calls(None, lambda _, x: x.mean(1)), Tempered(), ActNorm(at=2),
        PowerIteration(), RegistersLate(None), checkpoint_wrapper(normalized()), RandomFeatures(),
    )  # fmt: skip


synchronized = after_linear(
    partial(nn.SyncBatchNorm, 6), plain_model=after_linear(partial(nn.BatchNorm1d, 6)).model, is_joined=True
)
head = after_linear(partial(nn.Linear, 6, 2))
HABITS = {
    "initialized_by_the_first_batch": after_linear(partial(ActNorm, at=1)),
    "initialized_later": after_linear(partial(ActNorm, at=7)),
    "codes_replaced": after_linear(partial(Codebook, 8, at=7, through_data=False)),
    "many_codes_replaced_at_first": after_linear(partial(Codebook, WIDE, at=1, through_data=False)),
    "many_codes_replaced_through_data": after_linear(partial(Codebook, WIDE, at=7, through_data=True)),
    "power_iteration": after_linear(PowerIteration),
    "power_iteration_compiled": Case(partial(compiled, PowerIteration), plain_model=PowerIteration),
    "written_through_a_view": after_linear(Centered),
    "buffer_registered_late": after_linear(partial(RegistersLate, "nothing")),
    "buffer_that_was_none": after_linear(partial(RegistersLate, None)),
    "buffer_that_was_empty": after_linear(lambda: RegistersLate(torch.empty(0))),
    "unsaved_buffer": after_linear(RandomFeatures),
    "own_state_dict": after_linear(Renamed),
    "temperature_set": after_linear(Tempered, opening=cool),
    "temperature_raised_around_each_epoch": after_linear(Tempered, opening=heat, ending=heat),
    "statistics_reset": after_linear(normalized, opening=reset_statistics),
    "pruned_later": replace(head, opening=prune_later, refused_by_servers=CHANGED),
    "normalized_later": replace(head, opening=normalize_later, refused_by_servers=CHANGED),
    "head_replaced": replace(head, opening=replace_head, refused_by_servers=CHANGED),
    "head_widened": after_linear(
        partial(nn.Linear, 6, 2, bias=False), opening=widen_head, optimizer=descent, refused_by_servers=CHANGED
    ),
    "head_replaced_under_a_wrapper": replace(
        head, opening=replace_head, optimizer=lambda model: SharesGroups(model.parameters()), refused_by_servers=WRAPS
    ),
    "many_habits": Case(many_habits, ids(40, 3), opening=cool),
    "two_backward_passes": after_linear(normalized, loss=in_two_passes),
    "gradient_penalty": after_linear(normalized, loss=with_a_penalty),
    "gradient_penalty_through_shared_statistics": replace(synchronized, loss=with_a_penalty),
}
