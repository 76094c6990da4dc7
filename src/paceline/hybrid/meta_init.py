"""Gives values to a model that was built on the meta device, one layer at a time."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor, nn, optim

from paceline.data.randomness import derive_seed
from paceline.errors import UsageError
from paceline.hybrid.modules import parents
from paceline.tensors.adapters import Adapter, Wrappers, wrapped_children
from paceline.tensors.naming import own_name, survey

Initializer = Callable[[], object]


def blank(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str, value: float = torch.nan) -> Tensor:
    """Stands in for a tensor that is elsewhere, in the memory of one element. Its use cannot go unnoticed."""
    is_real = dtype.is_floating_point or dtype.is_complex
    return torch.full((), value if is_real else 0, dtype=dtype, device=device).expand(shape)


def is_blank(tensor: Tensor) -> bool:
    """Whether all its elements are one in memory, as in a tensor from `blank`."""
    return tensor.dim() > 0 and not tensor.is_sparse and not any(tensor.stride())


def assign(parameter: Tensor, value: Tensor) -> None:
    """Gives a parameter a value of any shape or device. The optimizer and the script keep the same object."""
    if parameter.is_meta or value.is_meta:
        replacement = nn.Parameter(value, parameter.requires_grad)
        vars(replacement).update(vars(parameter))
        torch.utils.swap_tensors(parameter, replacement)
        return
    parameter.grad = None
    if parameter.shape != value.shape and parameter.requires_grad:
        # A graph that the script still holds remembers the old shape, unless the dtype changes.
        parameter.data = torch.empty(0, dtype=torch.float32 if parameter.dtype == torch.float64 else torch.float64)
    parameter.data = value


class MetaInit:
    """Makes the initial values of a model's meta tensors on demand, for `HybridPlan` and `ShardedState`.

    A layer's values depend on the seed and its name alone, and so not on the layout. Its initializers run on a copy
    of the model in which all other tensors are still meta.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[optim.Optimizer], seed: int) -> None:
        self._model = model
        self._optimizers = optimizers
        self._seed = seed
        everything = dict(chain(model.named_parameters(), model.named_buffers()))
        self._paths = {own_name(name): name for name, tensor in everything.items() if _is_uninitialized(tensor)}
        self._latest: dict[str, Tensor] = {}
        if not self._paths:
            return
        found = survey(model)
        renamed = found.paths  # A wrapper may give a tensor another name in the state dict.
        self._unsaved = {each.path for each in found.unsaved}
        self._paths |= {renamed[name]: path for name, path in self._paths.items() if name in renamed}
        for path, module in model.named_modules():
            if lost := [key for key, value in vars(module).items() if type(value) is Tensor and value.is_meta]:
                raise UsageError(
                    f"{f'{path}.{lost[0]}'.lstrip('.')} is a plain attribute on the meta device, so nothing can "
                    'initialize it. Make it with device="cpu".'
                )
        self._meta_model = copy.deepcopy(model, {id(tensor): _meta(tensor) for tensor in everything.values()})
        self._wrappers = Wrappers(self._meta_model)
        firsts = {id(parameter): path for path, parameter in model.named_parameters()}
        self._firsts = {path: firsts[id(p)] for path, p in model.named_parameters(remove_duplicate=False)}
        for parameter in model.parameters():
            if _is_uninitialized(parameter):
                assign(parameter, blank(parameter.shape, parameter.dtype, "cpu"))
        for optimizer in optimizers:  # Adagrad makes its state at once.
            for state in optimizer.state.values():
                for key, value in state.items():
                    if isinstance(value, Tensor) and _is_uninitialized(value):
                        first = optimizer.defaults.get("initial_accumulator_value", 0) if value.dim() else 0
                        state[key] = blank(value.shape, value.dtype, "cpu", first)
        for path, module in model.named_modules():
            for attribute, buffer in list(module.named_buffers(recurse=False)):
                if buffer.is_meta:
                    setattr(module, attribute, self._initial(f"{path}.{attribute}".lstrip(".")))

    def complete_all(self) -> None:
        """Initializes every parameter in place, for a model that is not cut."""
        for name, parameter in self._model.named_parameters():
            if own_name(name) in self._paths:
                assign(parameter, self._initial(name))
                for state in (optimizer.state.get(parameter, {}) for optimizer in self._optimizers):
                    state |= {key: value.clone() for key, value in state.items() if isinstance(value, Tensor)}

    def completed(self, name: str, value: Tensor) -> Tensor:
        """`value`, with initial values wherever no warm start or checkpoint has given it any."""
        if name not in self._paths or not value.numel():
            return value
        if is_blank(value):
            return self._initial(self._paths[name]) if value[(0,) * value.dim()].isnan() else value
        missing = value.isnan()
        return value.where(~missing, self._initial(self._paths[name]).to(value.dtype)) if missing.any() else value

    def _initial(self, path: str) -> Tensor:
        path = self._firsts.get(self._wrappers.original(path), path)  # PEFT's copy of a module starts as the module.
        owner, _, attribute = path.rpartition(".")
        if path not in self._latest or self._wrappers.adapter(path):  # One module may hold several adapters.
            self._latest = self._initialize(owner, self._initializers(path))
        value = self._latest.pop(path)
        if own_name(path) in self._unsaved and self._is_unset(path, value):
            raise UsageError(
                f"{own_name(path)} is a buffer on the meta device that nothing initializes, and no file has it, since "
                f'it is not persistent. Make it with device="cpu", or set {attribute} in a reset_parameters().'
            )
        if value.isnan().any():
            raise UsageError(
                f"{own_name(path)} is on the meta device, and nothing initializes it. Give its module a "
                f"reset_parameters() that sets {attribute}, build that module off the meta device, or warm start it."
            )
        return value

    def _is_unset(self, path: str, value: Tensor) -> bool:
        """Integers have no NaN. They are unset if they depend on what was there before."""
        if value.is_floating_point() or value.is_complex():
            return bool(value.isnan().any())
        again = self._initialize(path.rpartition(".")[0], self._initializers(path), integer=1)
        return not torch.equal(value, again[path])

    def _initialize(self, path: str, initializers: list[Initializer], integer: int = 0) -> dict[str, Tensor]:
        """The tensors of the module at `path`, which begin as NaN or as `integer`."""
        owner = self._meta_model.get_submodule(path)
        own = dict(chain(owner.named_parameters(recurse=False), owner.named_buffers(recurse=False)))
        for attribute, tensor in own.items():
            is_real = tensor.is_floating_point() or tensor.is_complex()
            value = torch.full(tensor.shape, torch.nan if is_real else integer, dtype=tensor.dtype, device="cpu")
            setattr(owner, attribute, nn.Parameter(value, False) if isinstance(tensor, nn.Parameter) else value)
        with torch.random.fork_rng([]), torch.no_grad():
            # The label is part of the seed: another one would change every initial value.
            torch.default_generator.manual_seed(derive_seed("birth", self._seed, own_name(f"{path}.")))
            for initialize in initializers:
                initialize()
        values = {f"{path}.{attribute}".lstrip("."): getattr(owner, attribute).detach() for attribute in own}
        for attribute, tensor in own.items():
            setattr(owner, attribute, tensor)
        return values

    def _initializers(self, tensor_path: str) -> list[Initializer]:
        """As constructors would run them: from the layer outward, and then Transformers' own for each module."""
        path = tensor_path.rpartition(".")[0]
        lineage = [self._meta_model.get_submodule(name) for name in dict.fromkeys([path, *parents(path)[::-1], ""])]
        if adapter := self._wrappers.adapter(tensor_path):  # It was added later, so the base model has no say.
            return _adapter_initializers(adapter, lineage[0], own_name(tensor_path))
        lineage = [module for module in lineage if not wrapped_children(module)]  # They pass calls on.
        found: list[Initializer] = []
        for module in lineage:
            names = ["reset_parameters", "_reset_parameters"] + ["init_weights"] * (
                not hasattr(module, "_init_weights")
            )
            found += [getattr(module, name) for name in names if hasattr(module, name)][:1]
        for number, module in enumerate(lineage):
            if by := next((outer for outer in lineage[number:] if hasattr(outer, "_init_weights")), None):
                found.append(lambda by=by, module=module: by._init_weights(module))  # type: ignore[misc]  # noqa: SLF001
        return found


def _adapter_initializers(adapter: Adapter, owner: Any, name: str) -> list[Initializer]:
    """What PEFT runs when it makes the adapter. `owner` is the module that has the tensor `name`."""
    config, layer = adapter.config, cast(Any, adapter.wrapper)
    found: list[Initializer] = [owner.reset_parameters] if hasattr(owner, "reset_parameters") else []
    if not adapter.dependence():
        if config.is_prompt_learning:
            return found
        if adapter.method == "IA3" and config.init_ia3_weights:
            return [partial(layer.reset_ia3_parameters, adapter.name)]
        is_special = adapter.name in getattr(layer, "lora_variant", ()) or getattr(config, "ensure_weight_tying", False)
        if adapter.method == "LORA" and config.init_lora_weights in (True, False, "gaussian") and not is_special:
            return [*found, partial(layer.reset_lora_parameters, adapter.name, config.init_lora_weights)]
    raise UsageError(
        f"{name} is on the meta device, where an adapter with {adapter.dependence() or 'these options'} cannot get "
        "its initial values. Use LoRA with its default or gaussian initialization, or IA3; or load the base model "
        "with from_pretrained, off the meta device, and call get_peft_model on that."
    )


def _is_uninitialized(tensor: Tensor) -> bool:
    """A blank is what a Session that failed has left. A table's weight is of a class of its own."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_sparse:
        return False
    return tensor.is_meta or (tensor.numel() > 1 and is_blank(tensor) and bool(tensor[(0,) * tensor.dim()].isnan()))


def _meta(tensor: Tensor) -> Tensor:
    meta = torch.empty_like(tensor, device="meta", requires_grad=False)
    return nn.Parameter(meta, False) if isinstance(tensor, nn.Parameter) else meta
