"""Every optimizer of `torch.optim`, and the ways in which other people's keep their state."""

from functools import partial, wraps
from types import MethodType

import torch
from torch import nn, optim

from zoo.case import Case, ids


class CountsInGroups(optim.Optimizer):
    """As fused optimizers do. It adds the count itself."""

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for parameter in (p for p in group["params"] if p.grad is not None):
                parameter.data.sub_(parameter.grad * group["lr"] / group["count"])


class CountsInAttribute(optim.SGD):
    count = 0

    def step(self):
        self.count += 1
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = parameter.grad / self.count
        super().step()


class SavesItsHistory(optim.SGD):
    """Only its own `state_dict` knows of the history."""

    def __init__(self, parameters, lr=0.05, momentum=0.9):
        super().__init__(parameters, lr, momentum)
        self.history = {"steps": 0}

    def step(self):
        self.history["steps"] += 1
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = parameter.grad / self.history["steps"]
        super().step()

    def state_dict(self):
        return super().state_dict() | {"history": dict(self.history)}

    def load_state_dict(self, state):
        self.history = dict(state["history"])
        super().load_state_dict({key: state[key] for key in ("state", "param_groups")})


class ListsItsRates(optim.SGD):
    """It has no `state_dict` for the list."""

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, lr)
        self.rates = []

    def step(self):
        self.rates.append(self.param_groups[0]["lr"])
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = parameter.grad / sum(self.rates, 1)
        super().step()


class Bounded(optim.SGD):
    """It goes by an attribute of its own, and one of each parameter."""

    def __init__(self, parameters, lr=0.05, bounds=(-9.0, 9.0)):
        super().__init__(parameters, lr)
        self.bounds = bounds

    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data.clamp_(*self.bounds).mul_(getattr(parameter, "decay", 1))


def tagged(model, name="decay"):
    setattr(model[0].weight, name, 0.9)
    return Bounded(model.parameters())


def scheduled(optimizer):
    """Its `step` is in a scheduler's wrapper, and nothing else shows a schedule."""
    optim.lr_scheduler.StepLR(optimizer, 9)
    del optimizer.param_groups[0]["initial_lr"]
    return optimizer


def patched(model):
    optimizer = optim.SGD(model.parameters(), 0.05)
    step = optimizer.step
    optimizer.step = MethodType(wraps(optim.SGD.step)(lambda _: (step(), model[0].weight.data.mul_(0.9))), optimizer)
    return scheduled(optimizer)


def hooked(model):
    optimizer = optim.SGD(model.parameters(), 0.05)
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(model.parameters(), 0.01))
    return optimizer


def narrow_later(model, optimizer, epoch):
    optimizer.bounds = (-0.2, 0.2) if epoch == 2 else optimizer.bounds


def clear_state(model, optimizer, epoch):
    optimizer.state.clear()


def load_empty_state(model, optimizer, epoch):
    optimizer.load_state_dict(optim.Adam(model.parameters(), 0.05).state_dict())


class Lookahead(optim.Optimizer):
    """Wraps another, without calling `Optimizer.__init__`."""

    def __init__(self, parameters):
        self.inner, self.steps = optim.Adam(parameters, 0.05), 0
        self.slow = [parameter.detach().clone() for parameter in self.param_groups[0]["params"]]

    param_groups = property(lambda self: self.inner.param_groups)
    defaults = property(lambda self: self.inner.defaults)

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()
        self.steps += 1
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True) if self.steps % 3 == 0 else ():
            fast.data.copy_(slow.lerp_(fast.data, 0.5))

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "slow": self.slow, "steps": self.steps}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.slow, self.steps = [slow.clone() for slow in state["slow"]], state["steps"]


class SharesGroups(optim.Optimizer):
    """Wraps another as sharpness-aware minimization does, and has no `state_dict` for it."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.base = optim.Adam(self.param_groups)
        self.param_groups, self.defaults = self.base.param_groups, self.base.defaults

    def step(self):
        self.base.step()


class Normalizes(optim.SGD):
    """By the norm of all its gradients."""

    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        super().step()


class Langevin(optim.SGD):
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.01)


def matrices():
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh(), nn.Linear(8, 3, bias=False))


def using(kind, *arguments, **options):
    return Case(matrices, optimizer=lambda model: kind(model.parameters(), *arguments), **options)


WRAPS = "wraps another optimizer"
OPTIMIZERS = {
    name: using(kind, 0.05)
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
} | {
    "LBFGS": using(optim.LBFGS, refused="needs a closure"),
    "SparseAdam": Case(partial(nn.Embedding, 9, 4, sparse=True), ids(9, 2), lambda m: optim.SparseAdam(m.parameters())),
    "counts_in_groups": Case(matrices, optimizer=lambda m: CountsInGroups([{"params": p} for p in m.parameters()])),
    "counts_in_an_attribute": using(CountsInAttribute, 0.05),
    "saves_its_history": using(SavesItsHistory),
    "lists_its_rates": using(ListsItsRates),
    "tuple_setting": using(Bounded, 0.05, (-0.2, 0.2), warning_of_servers="its setting `bounds`"),
    "setting_changed_later": using(Bounded, opening=narrow_later, warning_of_servers="change of `bounds`"),
    "tagged_parameter": Case(matrices, optimizer=tagged, warning_of_servers="the attribute `decay`"),
    "scheduled_with_an_unread_tag": Case(matrices, optimizer=lambda model: scheduled(tagged(model, "is_initialized"))),
    "patched_step": Case(matrices, optimizer=patched, warning_of_servers="in place of its `step`"),
    "step_hook": Case(matrices, optimizer=hooked, warning_of_servers="its step pre-hook"),
    "state_cleared": using(optim.Adam, 0.05, opening=clear_state, warning_of_servers="does with its `state`"),
    "state_loaded": using(optim.Adam, 0.05, opening=load_empty_state, warning_of_servers="`state`"),
    "lookahead": using(Lookahead, refused_by_servers=WRAPS),
    "shares_groups": using(SharesGroups, refused_by_servers=WRAPS),
    "normalizes": using(Normalizes, 0.5, refused_by_servers="by the gradients of others"),
    "langevin": using(Langevin, 0.05, warning_of_servers="draws random numbers"),
}
