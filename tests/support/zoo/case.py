"""One case of the zoo, written twice: with a Session that is stopped and resumed, and in plain PyTorch."""

import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field

import torch
from torch import optim

import paceline
from paceline.hooks import StopAtStep
from slicing.oracle import cut, hashed, seed_all

EXAMPLES, BATCH, EPOCHS, STOP = 24, 11, 3, 4
"""A batch has uneven slices, and an epoch's last one is too short to be shared. The stop is in mid-epoch."""


def numbers(*shape):
    return lambda: torch.randn(EXAMPLES, *shape, dtype=torch.float64)


def ids(count, *shape):
    return lambda: torch.randint(count, (EXAMPLES, *shape))


def descent(model):
    return optim.SGD(model.parameters(), 0.05)


def momentum(model):
    return optim.SGD(model.parameters(), 0.05, momentum=0.9)


def mean_over_examples(model, inputs):
    outputs = model(inputs)
    outputs = (outputs[0] if isinstance(outputs, tuple) else outputs).flatten(1)
    return (outputs - torch.linspace(-1, 1, outputs.shape[1])).square().mean()


@dataclass(frozen=True)
class Case:
    model: Callable
    inputs: Callable = field(default_factory=lambda: numbers(6))
    optimizer: Callable = momentum
    loss: Callable = mean_over_examples
    """It may call `backward` itself, for a part of the loss."""
    opening: Callable = lambda model, optimizer, epoch: None
    ending: Callable = lambda model: None
    """After each epoch that no stop has cut short."""
    plain_model: Callable | None = None
    is_joined: bool = False
    """The result is that of whole batches."""
    refused: str | None = None
    refused_by_servers: str | None = None
    warning: str | None = None
    """It is given on every layout, beside the right result."""
    warning_of_servers: str | None = None
    """It says why the result is another."""
    tolerance: float = 1e-9

    def refusal(self, servers):
        return self.refused or (self.refused_by_servers if servers else None)

    def build(self, seed, plain=False):
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        warnings.filterwarnings("ignore", category=FutureWarning)
        torch.manual_seed(5)
        inputs = self.inputs()
        torch.manual_seed(seed)
        model = (self.plain_model if plain and self.plain_model else self.model)().to(self.dtype(inputs))
        return model.train(), self.optimizer(model), inputs

    def dtype(self, inputs):
        return inputs.dtype if inputs.is_floating_point() else torch.float64

    def run(self, directory, seed, hooks=(), reach=lambda point: None, **options):
        """The final state dict, or the text of a refusal."""
        model, optimizer, inputs = self.build(seed)
        try:
            # It closes even after a refusal. If the workers left instead, the next case might have another chief.
            with closing(paceline.Session(model, optimizer, directory=directory, seed=0, hooks=hooks, **options)) as s:
                for epoch in s.epochs(EPOCHS):
                    self.opening(model, optimizer, epoch)
                    for (some,) in s.batches((inputs,), BATCH, shuffle=False):
                        optimizer.zero_grad()
                        reach("body")
                        s.update(self.loss(model, some))
                    if not s.should_stop:
                        self.ending(model)
        except (paceline.UsageError, paceline.MismatchError) as error:
            return str(error)
        return state_of(model)

    def shared(self, worker):
        """Only the chief starts from the weights of the plain run."""
        directory = worker.folder / "run"
        for options in ({"hooks": [StopAtStep(last_step=STOP)], "slices": 2}, {}):
            if isinstance(result := self.run(directory, worker.index, **options), str):
                return result
        return result, dict(paceline.load_weights(directory))

    def plain(self, slices=2):
        model, optimizer, inputs = self.build(0, plain=True)
        steps = 0
        for epoch in range(EPOCHS):
            self.opening(model, optimizer, epoch)
            for start in range(0, EXAMPLES, BATCH):
                optimizer.zero_grad()
                self._slices_in_turn(
                    model, cut(inputs[start : start + BATCH], 1 if self.is_joined else slices), epoch, start
                )
                steps += 1
                torch.manual_seed(hashed("optimizer", 0, steps))
                optimizer.step()
            self.ending(model)
        return state_of(model)

    def _slices_in_turn(self, model, slices, epoch, start):
        """By the rules of docs/data.md for random draws, buffers, and parameters that a pass writes."""
        before, after, gradients = tensors_of(model), [], {}
        shares = [len(own) / sum(map(len, slices)) for own in slices]
        for number, (own, share) in enumerate(zip(slices, shares, strict=True)):
            put(model, before)
            model.zero_grad()
            seed_all(hashed("step", 0, epoch, start, number))
            self.loss(model, own).backward()
            after.append(tensors_of(model))
            for parameter in model.parameters():
                if parameter.grad is not None:
                    term = parameter.grad * share
                    gradients[parameter] = term + gradients[parameter] if parameter in gradients else term
        parameters = dict(model.named_parameters())
        put(model, {
            name: merged(before[name] if name in parameters else None, [own[name] for own in after], shares)
            for name in after[0]
        })  # fmt: skip
        for parameter in model.parameters():
            parameter.grad = gradients.get(parameter)


def merged(before, values, shares):
    """Over all slices; or for a parameter, over those that changed an element."""
    if not values[0].is_floating_point() or all(torch.equal(value, values[0]) for value in values):
        return values[0]
    if before is None:
        return sum(value * share for value, share in zip(values, shares, strict=True))
    weights = [(value != before).to(value.dtype) * share for value, share in zip(values, shares, strict=True)]
    mean = sum(value * weight for value, weight in zip(values, weights, strict=True)) / sum(weights)
    return torch.where(sum(weights) > 0, mean, before)


def tensors_of(model):
    return {name: tensor.detach().clone() for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def put(model, values):
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name in values and tensor.shape == values[name].shape and not torch.equal(tensor, values[name]):
            tensor.data.copy_(values[name])


def state_of(model):
    state = getattr(model, "_orig_mod", model).state_dict()
    return {name: value.clone() if isinstance(value, torch.Tensor) else value for name, value in state.items()}
