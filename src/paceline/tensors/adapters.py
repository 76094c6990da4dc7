"""Tells a PEFT model's adapters from its base weights, and knows those weights' names from before the wrapping.

PEFT is not imported: its classes are known by name.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from paceline.tensors.naming import own_name

_WRAPPED = {
    "PeftModel": "base_model",
    "PeftMixedModel": "base_model",
    "BaseTuner": "model",
    "BaseTunerLayer": "base_layer",
    "AuxiliaryTrainingWrapper": "original_module",
    "TrainableTokensWrapper": "token_adapter",
}
"""For each kind of wrapper, the child that is the wrapped module."""
_COPIES = "modules_to_save"
_INDEPENDENT_METHODS = {
    "LORA", "ADALORA", "IA3", "LOHA", "LOKR", "VERA", "OFT", "BOFT", "HRA", "FOURIERFT",
    "PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING",
}  # fmt: skip
_INDEPENDENT_SETTINGS: dict[str, tuple[object, ...]] = {
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "nora"),
    "use_dora": (False,),
    "prompt_tuning_init": ("RANDOM",),
}


@dataclass(frozen=True)
class Adapter:
    """The adapter that a tensor belongs to, in one wrapper."""

    name: str
    config: Any
    """PEFT's, or None if the model has none under `name`."""
    wrapper: nn.Module
    prefix: str
    """Of the names of all tensors in `wrapper`."""
    part: str
    """The wrapper's child that has the tensor, such as `lora_B`."""

    @property
    def method(self) -> str:
        """PEFT's name for it, such as LORA."""
        kind = getattr(self.config, "peft_type", "unknown")
        return str(getattr(kind, "value", kind))

    def dependence(self) -> str:
        """The option by which its initial values may come from the base weights; empty if they do not."""
        if self.part.startswith("trainable_tokens"):
            return "trainable tokens"
        for option, harmless in _INDEPENDENT_SETTINGS.items():
            if (value := getattr(self.config, option, harmless[0])) not in harmless:
                return f"{option}={getattr(value, 'value', value)!r}"
        return "" if self.method in _INDEPENDENT_METHODS else f"the method {self.method}"


class Wrappers:
    """The levels that PEFT has added to a model's names, for `WarmStart` and `MetaInit`. False if there are none."""

    def __init__(self, model: nn.Module) -> None:
        # All are by a module's prefix, which ends in a dot.
        self._plain: dict[str, str] = {}
        self._parts: dict[str, tuple[nn.Module, str, Mapping[str, Any]]] = {}
        self._originals: dict[str, str] = {}
        self._visit(model, "", "", {})

    def __bool__(self) -> bool:
        return bool(self._plain)

    def plain(self, name: str) -> str:
        """A base weight's name, or the start of such names, as it was before the model was wrapped."""
        return _replaced(name, self._plain)

    def original(self, name: str) -> str:
        """For a tensor in `modules_to_save`, the one that it was copied from. Otherwise `name`."""
        return _replaced(name, self._originals)

    def adapter(self, name: str) -> Adapter | None:
        """The adapter that has this tensor; None for a base weight or a copy of one."""
        name = _bare(name)
        if not (start := _longest(name, self._parts)):
            return None
        wrapper, prefix, configs = self._parts[start]
        part, *levels = name.removeprefix(prefix).split(".")
        adapter = next((level for level in levels if level in configs), "")
        return Adapter(adapter, configs.get(adapter), wrapper, prefix, part)

    def _visit(self, module: nn.Module, prefix: str, plain: str, configs: Mapping[str, Any]) -> None:
        own = getattr(module, "peft_config", None)
        configs = own if isinstance(own, dict) else configs
        wrapped = wrapped_children(module)
        for name, child in module._modules.items():  # noqa: SLF001  (`named_children` skips a repeat)
            if child is None:
                continue
            inner = _bare(f"{prefix}{name}.")
            if not wrapped:
                self._visit(child, inner, _bare(f"{plain}{name}."), configs)
            elif name in wrapped:
                self._plain[inner] = plain
                self._visit(child, inner, plain, configs)
            elif name == _COPIES:
                for adapter, _ in child.named_children():
                    self._plain[f"{inner}{adapter}."] = plain
                    self._originals[f"{inner}{adapter}."] = f"{prefix}original_module."
            else:
                self._parts[inner] = module, prefix, configs


def wrapped_children(module: nn.Module) -> set[str]:
    """The names under which one of PEFT's wrappers may keep what it wraps. Empty for any other module."""
    kinds = [kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("peft.")]
    return {_WRAPPED[kind] for kind in kinds if kind in _WRAPPED}


def _bare(name: str) -> str:
    """As in a state dict."""
    return own_name(name).replace("_checkpoint_wrapped_module.", "")


def _longest(name: str, prefixes: Mapping[str, object]) -> str:
    starts = (f"{name}."[: dot + 1] for dot in range(len(name), 0, -1) if f"{name}."[dot] == ".")
    return next((start for start in starts if start in prefixes), "")


def _replaced(name: str, prefixes: Mapping[str, str]) -> str:
    bare = _bare(name)
    start = _longest(bare, prefixes)
    return prefixes[start] + bare[len(start) :] if start else name
