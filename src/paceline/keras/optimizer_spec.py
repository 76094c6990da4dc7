"""Describes a Keras optimizer as data, and builds the same one from that on a server."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from paceline.errors import UsageError
from paceline.keras.backends.base import Variable

_ELEMENTWISE = {"Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl", "Lion", "Nadam", "RMSprop", "SGD"}
_ON_ADAMW = "on_adamw"

KerasOptimizerSpec = dict[str, Any]
Traits = dict[str, bool]
"""How the optimizer treats one variable, which its config does not say."""


def is_built_in(value: object) -> bool:
    """Whether the value's class is Keras's own, and not the user's."""
    return type(value).__module__.startswith("keras.")


def rate_of(optimizer: Any) -> Any:
    """The variable, schedule or function behind `learning_rate`, which gives only the present value."""
    return optimizer._learning_rate  # noqa: SLF001


def describe(optimizer: Any) -> KerasOptimizerSpec:
    """The optimizer's class and config as data. The rate is left out, unless it is one of Keras's own schedules."""
    import keras

    rate = rate_of(optimizer)
    kind = type(optimizer)
    is_schedule = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
    # `get_config` would serialize the rate, which a lambda or a user's schedule may not allow.
    vars(optimizer)["_learning_rate"] = None
    try:
        config = {key: value for key, value in optimizer.get_config().items() if key not in ("name", "learning_rate")}
    finally:
        vars(optimizer)["_learning_rate"] = rate
    return {
        "module": "" if is_built_in(optimizer) else kind.__module__,
        "name": kind.__qualname__,
        "config": _plain(config),
        "schedule": (type(rate).__name__, _plain(rate.get_config())) if is_schedule and is_built_in(rate) else None,
    }


def traits_of(optimizer: Any, variable: Variable) -> Traits:
    """Whether the optimizer decays this variable, and for Muon, whether it updates it with AdamW."""
    traits = {"decays": bool(optimizer._use_weight_decay(variable))}  # noqa: SLF001
    if hasattr(optimizer, "_should_use_adamw"):  # Muon goes by the variable's path.
        traits[_ON_ADAMW] = bool(optimizer._should_use_adamw(variable))  # noqa: SLF001
    return traits


def is_elementwise(spec: KerasOptimizerSpec) -> bool:
    """Whether each element is updated by itself, so that a variable can be cut across shards."""
    return not spec["module"] and spec["name"] in _ELEMENTWISE and not spec["config"].get("clipnorm")


def is_linear(optimizer: Any) -> bool:
    """Whether an update is linear in the gradient, so that its terms may be added up before or after."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return type(inner).__name__ == "SGD" and not (inner.clipnorm or inner.global_clipnorm or inner.clipvalue)


def import_keras() -> Any:
    """Imports Keras, on torch if it is not loaded yet: every server has that, and the arithmetic is the same."""
    if "keras" not in sys.modules:
        os.environ |= {"KERAS_BACKEND": "torch", "KERAS_TORCH_DEVICE": "cpu"}
    import keras

    return keras


def rebuild(spec: KerasOptimizerSpec, values: Sequence[Any], traits: Sequence[Traits]) -> tuple[Any, list[Variable]]:
    """The optimizer, built over new variables that start as `values`."""
    keras = import_keras()
    config = spec["config"] | {"learning_rate": 0.0}
    if spec["schedule"]:
        name, options = spec["schedule"]
        schedules = keras.optimizers.schedules
        config["learning_rate"] = _find(schedules, name, schedules.LearningRateSchedule).from_config(options)
    if config.get("global_clipnorm"):  # A shard cannot know the whole norm, so the Session clips.
        config["global_clipnorm"] = None
    if any(_ON_ADAMW in own for own in traits):
        config |= {"exclude_layers": [_ON_ADAMW], "exclude_embeddings": False}
    variables = [
        keras.Variable(value, name=_ON_ADAMW if own.get(_ON_ADAMW) else "piece")
        for value, own in zip(values, traits, strict=True)
    ]
    optimizer = _kind(keras, spec).from_config(config)
    excluded = [variable for variable, own in zip(variables, traits, strict=True) if not own["decays"]]
    optimizer.exclude_from_weight_decay(var_list=excluded)
    if len(excluded) == len(variables):  # On torch, Keras fails to decay an empty list.
        optimizer.weight_decay = None
    optimizer.build(variables)
    return optimizer, variables


def _kind(keras: Any, spec: KerasOptimizerSpec) -> Any:
    """Looks only among modules that are loaded, and only for optimizers: a message runs no code of its choice."""
    module, name = spec["module"], spec["name"]
    if kind := _find(sys.modules.get(module) if module else keras.optimizers, name, keras.optimizers.Optimizer):
        return kind
    in_script = module == "__main__" or "<locals>" in name
    remedy = "Move it to the top level of a module, and pass" if in_script else "Pass"
    raise UsageError(
        f"The servers do not have the optimizer {module}.{name}. {remedy} "
        f"`--import {'MODULE' if in_script else module}` to `paceline run` or `paceline serve`."
    )


def _find(found: Any, name: str, base: type) -> Any:
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) and issubclass(found, base) else None


def _plain(value: Any) -> Any:
    """Keras wraps the lists and dicts that it tracks."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
