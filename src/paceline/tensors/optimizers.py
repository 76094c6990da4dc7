"""Describes a user's optimizer as data, and builds the same optimizer from that on a server."""

import importlib
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn, optim

from paceline.errors import PacelineWarning, UsageError
from paceline.tensors import tree
from paceline.tensors.modes import own_generator
from paceline.tensors.own_state import OwnState, data_attributes, inner_optimizers, options_of
from paceline.tensors.tables.updates import RULES

_ELEMENTWISE = {
    optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop,
    optim.Adadelta, optim.Adagrad, optim.ASGD, optim.Rprop, optim.SparseAdam,
}  # fmt: skip


class OptimizerSpec(Struct, frozen=True, array_like=True):
    """An optimizer's class, by module and name, and its encoded defaults. A worker sends it to the servers."""

    module: str
    name: str
    defaults: bytes


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """Whether it gives the same on a tensor's pieces as on the whole. Adafactor and Muon do not."""
    return getattr(optimizer, "is_elementwise", type(optimizer) in _ELEMENTWISE)


def moves_only_given_rows(kind: type[optim.Optimizer], options: dict[str, Any]) -> bool:
    """Whether the rows that a sparse gradient lacks stay as they are."""
    plain = not options.get("momentum") and not options.get("weight_decay")
    return plain and kind in RULES


def recipe_of(optimizer: optim.Optimizer) -> OptimizerSpec:
    """The spec from which `find` and `build` make the same optimizer in another process."""
    kind = type(optimizer)
    return OptimizerSpec(kind.__module__, kind.__qualname__, tree.dumps(options_of(optimizer.defaults)))


def find(spec: OptimizerSpec) -> type[optim.Optimizer]:
    """The class that `spec` names: an optimizer in a loaded module or our own, so a message picks no other code."""
    if spec.module.startswith("paceline.keras."):
        importlib.import_module(spec.module)
    found: Any = sys.modules.get(spec.module)
    for part in spec.name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, optim.Optimizer):
        return found
    in_script = spec.module == "__main__" or "<locals>" in spec.name
    remedy = "Move it to the top level of a module, and pass" if in_script else "Pass"
    raise UsageError(
        f"The servers do not have the optimizer {spec.module}.{spec.name}. {remedy} "
        f"`--import {'MODULE' if in_script else spec.module}` to `paceline run` or `paceline serve`. "
        "Under launch, define it outside the function, or pass imports=."
    )


def build(kind: type[optim.Optimizer], spec: OptimizerSpec, groups: Sequence[dict[str, Any]]) -> optim.Optimizer:
    """An optimizer of the class `kind` over `groups`, for the CPU, whatever device the original was made for."""
    accepted = inspect.signature(kind).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    defaults = {key: value for key, value in tree.loads(spec.defaults).items() if key in accepted or takes_any}
    return kind([for_cpu(group) for group in groups], **for_cpu(defaults))


def for_cpu(options: dict[str, Any]) -> dict[str, Any]:
    """A copy of a group's options with `capturable` off, which only accelerators support."""
    return options | {"capturable": False} if options.get("capturable") else options.copy()


def check_runs_on_servers(optimizer: optim.Optimizer, servers: int) -> None:
    """Takes steps with a rebuilt optimizer on tiny tensors, so that it fails now and not after a commit."""
    if own_check := getattr(optimizer, "check_runs_on_servers", None):
        own_check()
        return
    name = type(optimizer).__name__
    remedy = "Use AllReduce, under which each worker runs the optimizer itself."
    if inner_optimizers(optimizer):
        raise UsageError(f"{name} wraps another optimizer, which the servers cannot build. {remedy}")
    try:
        trial, own, settings = _trial(optimizer, scales=[1.0])
        tree.flatten(list(trial.state.values()))
        _, beside = tree.flatten(own.save())
    except Exception as error:
        raise UsageError(
            f"The servers cannot run {name}, built from its defaults and groups: {error!r}. {remedy}"
        ) from error
    learned = own.save().get("attributes", {})
    for key, value in _settings(optimizer).items():
        if not key.startswith("_") and key not in learned and settings.get(key, value) != value:
            raise UsageError(
                f"{name} keeps {key}={value!r} outside its `defaults`, so the servers would miss it. {remedy}"
            )
    if not all(isinstance(key, Tensor) for key in trial.state) or any(tensor.dim() for tensor in beside.values()):
        raise UsageError(f"{name} keeps state that belongs to no parameter, which shards cannot share. {remedy}")
    if own.is_known:
        return
    if not tree.same(*(_moved(optimizer, [1.0], seed) for seed in (0, 1))):
        text = f"{name} draws random numbers, which on servers differ from run to run. To repeat a run: {remedy}"
        warnings.warn(text, PacelineWarning, stacklevel=2)
    if servers > 1 and not tree.same(*(_moved(optimizer, [1.0, scale], seed=0) for scale in (1.0, -100.0))):
        raise UsageError(
            f"{name} moves a parameter by the gradients of others, which may be on another server. "
            f"Use one server. Or: {remedy}"
        )


def missed_by_a_copy(optimizer: optim.Optimizer) -> Iterator[str]:
    """In words, what it may go by that one built from its recipe lacks. It has passed `check_runs_on_servers`."""
    fresh, learned = _trial(optimizer, [1.0], steps=0)[0], _trial(optimizer, [1.0])[1].save().get("attributes", {})
    functions = {name: value for name, value in vars(optimizer).items() if inspect.isfunction(value) and name != "step"}
    for name, value in (data_attributes(optimizer) | functions).items():
        built = getattr(fresh, name, None)
        if name in functions and value.__code__ is getattr(built, "__code__", None):
            continue
        if name not in learned and not tree.same(value, built):
            yield f"its setting `{name}`"

    asked: set[str] = set()

    class AskedParameter(nn.Parameter):
        """Notes the attributes that the optimizer looks for."""

        def __getattr__(self, name: str) -> Any:
            asked.add(name)
            raise AttributeError(name)

    with suppress(Exception):
        _trial(optimizer, [1.0], wrap=lambda tensor: AskedParameter(tensor, requires_grad=False))
    tags = {name for group in optimizer.param_groups for parameter in group["params"] for name in vars(parameter)}
    yield from (f"the attribute `{name}` of its parameters" for name in sorted(tags & asked))


def check_runs_in_parts(optimizer: optim.Optimizer, has_replicas: bool) -> None:
    """Raises if the optimizer cannot run on the workers of a cut model, each of which has some of the gradients."""
    name, remedy = type(optimizer).__name__, "Use AllReduce, under which each worker has the whole model."
    state = getattr(optimizer, "state", None)
    if state is None or any(inner.state is not state for inner in inner_optimizers(optimizer).values()):
        raise UsageError(f"{name} wraps another optimizer, whose state Hybrid cannot cut. {remedy}")
    if OwnState(optimizer).is_known:
        return
    try:
        usual, reseeded = (_moved(optimizer, [1.0, 1.0], seed) for seed in (0, 1))
        beside_another = _moved(optimizer, [1.0, -100.0], seed=0)
    except Exception:  # Workers need not build it from its groups, as a trial does.
        return
    if has_replicas and not tree.same(usual, reseeded):
        raise UsageError(f"{name} draws random numbers, so the replicas or copies of a cut model would part. {remedy}")
    if not tree.same(usual, beside_another):
        raise UsageError(f"{name} moves a parameter by the gradients of others, which are on other workers. {remedy}")


def _moved(optimizer: optim.Optimizer, scales: list[float], seed: int) -> list[list[Tensor]]:
    """The first parameter of each group of a trial, after a few steps."""
    return [group["params"][:1] for group in _trial(optimizer, scales, 4, seed)[0].param_groups]


def _trial(
    optimizer: optim.Optimizer,
    scales: list[float],
    steps: int = 1,
    seed: int = 0,
    wrap: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> tuple[optim.Optimizer, OwnState, dict[str, Any]]:
    """A copy whose groups have a parameter for each of the gradients' `scales`, and its settings before its steps."""
    groups = [
        options_of(group)
        | {"params": [wrap(torch.ones([2] * p.dim(), dtype=p.dtype)) for p in group["params"][:1] for _ in scales]}
        for group in optimizer.param_groups
    ]
    trial = build(type(optimizer), recipe_of(optimizer), groups)
    own, settings = OwnState(trial), _settings(trial)
    with own_generator(torch.device("cpu"), seed):
        for _ in range(steps):
            for group in trial.param_groups:
                for parameter, scale in zip(group["params"], scales, strict=False):
                    gradient = torch.full_like(parameter, scale)
                    parameter.grad = gradient.to_sparse(1) if isinstance(trial, optim.SparseAdam) else gradient
            own.step()
    return trial, own, settings


def check_needs_no_closure(optimizer: optim.Optimizer) -> None:
    """Raises UsageError for an optimizer whose `step` requires a closure, as that of LBFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise UsageError(
            f"{type(optimizer).__name__} needs a closure, to compute the loss several times in one step. "
            "Use an optimizer that takes one gradient a step, such as SGD or Adam."
        )


def _settings(optimizer: optim.Optimizer) -> dict[str, Any]:
    return {key: value for key, value in vars(optimizer).items() if isinstance(value, bool | int | float | str)}
