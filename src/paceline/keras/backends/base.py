"""Runs Keras code on weights that PyTorch tensors hold, whichever backend computes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from paceline.data.nesting import map_leaves

Variable = Any
Native = Any
"""A tensor of the backend."""
Function = Callable[..., Any]
Mode = Literal["eager", "graph", "xla"]

_ALIGNMENT = 64
_ORIGIN = "_paceline_native"


@dataclass(frozen=True)
class VariableRoles:
    """The variables that a function touches."""

    weights: Sequence[Variable] = ()
    """Each call names the tensors that hold their values."""
    changed: Sequence[int] = ()
    """The positions of those that it may assign. The new values go into the tensors."""
    state: Sequence[Variable] = ()
    """They keep their values themselves."""


class KerasBackend(ABC):
    @abstractmethod
    def function(self, body: Function, plan: VariableRoles, mode: Mode) -> Function:
        """`body(*arguments)` as a function of `(tensors, *arguments)`."""

    @abstractmethod
    def native(self, tensor: Tensor) -> Native:
        """On the same memory, if it can be."""

    @abstractmethod
    def tensor(self, native: Native) -> Tensor:
        """On the same memory, which others may share: copy it before writing."""

    @abstractmethod
    def gpus(self) -> int:
        """How many the backend sees."""

    def mode(self, model: Any) -> Mode:
        return "eager" if model.run_eagerly else "xla" if model.jit_compile else "graph"

    def gradient(self, native: Native) -> Tensor:
        """A `tensor` that knows where it came from, since alone it goes straight back to the optimizer."""
        tensor = self.tensor(native)
        setattr(tensor, _ORIGIN, native)
        return tensor

    def read(self, variable: Variable) -> Tensor:
        return self.tensor(variable.value)

    def give(self, variable: Variable, tensor: Tensor) -> None:
        """Sets the variable to a private copy."""
        variable.assign(self.native(tensor.detach().clone()))

    def inputs(self, batch: Any) -> Any:
        return map_leaves(self._input, batch)

    def inputs_from(self, array: np.ndarray) -> Native:
        return self._input(array)

    def numbers(self, native: Native) -> list[float]:
        numbers: list[float] = np.asarray(native).ravel().tolist()
        return numbers

    def step(self, model: Any, kind: Literal["train", "test", "predict"], data: Any) -> Any:
        """The model's own step, which leaves its effects in the variables."""
        return getattr(model, f"{kind}_step")(data)

    def dense(self, gradient: Native) -> Native:
        return gradient

    def set_training(self, model: Any, training: bool) -> None:
        """For layers that have a mode of their own."""
        return

    def _keep_changes(self, plan: VariableRoles, values: Sequence[Native], tensors: Sequence[Tensor]) -> None:
        for position, value in zip(plan.changed, values, strict=True):
            tensors[position].data.copy_(self.tensor(value))

    def _input(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return leaf.numpy() if leaf.is_cpu and leaf.dtype != torch.bfloat16 else self.native(leaf)


class Views:
    """The backend's views of some tensors. Making one is slow, so each is kept while calls name the same memory."""

    def __init__(self, backend: KerasBackend) -> None:
        self._backend = backend
        self._kept: dict[int, tuple[int, Native]] = {}

    def of(self, tensors: Sequence[Tensor | None]) -> list[Native | None]:
        views = [None if tensor is None else self._view(at, tensor) for at, tensor in enumerate(tensors)]
        if (first := next((tensor for tensor in tensors if tensor is not None), None)) is not None:
            settle(first)
        return views

    def _view(self, position: int, tensor: Tensor) -> Native:
        address, view = self._kept.get(position, (None, None))
        if address == tensor.data_ptr():
            return view
        if (view := getattr(tensor, _ORIGIN, None)) is not None:
            return view
        view = self._backend.native(tensor)
        if _can_be_shared(tensor):
            self._kept[position] = (tensor.data_ptr(), view)
        return view


def shareable(tensor: Tensor) -> Tensor:
    """TensorFlow aborts on memory that is not aligned, such as a part of an all-reduce's bucket."""
    tensor = tensor.detach()
    tensor = tensor if _can_be_shared(tensor) else tensor.clone(memory_format=torch.contiguous_format)
    settle(tensor)
    return tensor


def settle(tensor: Tensor) -> None:
    """The backend computes on a stream of its own, which does not wait for PyTorch's."""
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)


def _can_be_shared(tensor: Tensor) -> bool:
    return tensor.data_ptr() % _ALIGNMENT == 0 and tensor.is_contiguous()
