"""Gives values to a model that was built on the meta device, one layer at a time."""

import copy
from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor, nn, optim

from paceline.data.randomness import derive_seed
from paceline.errors import UsageError
from paceline.hybrid.modules import parents
from paceline.tensors.naming import own_name, survey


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
        renamed = survey(model).paths  # A wrapper may give a tensor another name in the state dict.
        self._paths |= {renamed[name]: path for name, path in self._paths.items() if name in renamed}
        for path, module in model.named_modules():
            if lost := [key for key, value in vars(module).items() if type(value) is Tensor and value.is_meta]:
                raise UsageError(
                    f"{f'{path}.{lost[0]}'.lstrip('.')} is a plain attribute on the meta device, so nothing can "
                    'initialize it. Make it with device="cpu".'
                )
        self._meta_model = copy.deepcopy(model, {id(tensor): _meta(tensor) for tensor in everything.values()})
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
        owner, _, attribute = path.rpartition(".")
        if path not in self._latest:
            self._latest = self._initialize(owner)
        value = self._latest.pop(path)
        if value.isnan().any():
            raise UsageError(
                f"{own_name(path)} is on the meta device, and nothing initializes it. Give its module a "
                f"reset_parameters() that sets {attribute}, build that module off the meta device, or warm start it."
            )
        return value

    def _initialize(self, path: str) -> dict[str, Tensor]:
        owner = self._meta_model.get_submodule(path)
        own = dict(chain(owner.named_parameters(recurse=False), owner.named_buffers(recurse=False)))
        for attribute, tensor in own.items():
            value = blank(tensor.shape, tensor.dtype, "cpu").clone()
            setattr(owner, attribute, nn.Parameter(value, False) if isinstance(tensor, nn.Parameter) else value)
        with torch.random.fork_rng([]), torch.no_grad():
            # The label is part of the seed: another one would change every initial value.
            torch.default_generator.manual_seed(derive_seed("birth", self._seed, own_name(f"{path}.")))
            for initialize in self._initializers(path):
                initialize()
        values = {f"{path}.{attribute}".lstrip("."): getattr(owner, attribute).detach() for attribute in own}
        for attribute, tensor in own.items():
            setattr(owner, attribute, tensor)
        return values

    def _initializers(self, path: str) -> list[Callable[[], object]]:
        """As constructors would run them: from the layer outward, and then Transformers' own for each module."""
        lineage = [self._meta_model.get_submodule(name) for name in dict.fromkeys([path, *parents(path)[::-1], ""])]
        found: list[Callable[[], object]] = []
        for module in lineage:
            names = ["reset_parameters", "_reset_parameters"] + ["init_weights"] * (
                not hasattr(module, "_init_weights")
            )
            found += [getattr(module, name) for name in names if hasattr(module, name)][:1]
        for number, module in enumerate(lineage):
            if by := next((outer for outer in lineage[number:] if hasattr(outer, "_init_weights")), None):
                found.append(lambda by=by, module=module: by._init_weights(module))  # type: ignore[misc]  # noqa: SLF001
        return found


def _is_uninitialized(tensor: Tensor) -> bool:
    """A blank is what a Session that failed has left. A table's weight is of a class of its own."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_sparse:
        return False
    return tensor.is_meta or (tensor.numel() > 1 and is_blank(tensor) and bool(tensor[(0,) * tensor.dim()].isnan()))


def _meta(tensor: Tensor) -> Tensor:
    meta = torch.empty_like(tensor, device="meta", requires_grad=False)
    return nn.Parameter(meta, False) if isinstance(tensor, nn.Parameter) else meta
