"""Runs Keras code on weights that PyTorch tensors hold, whichever backend computes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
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
CompileMode = Literal["eager", "graph", "xla"]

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
    keeps_writes: bool = False
    """What it writes into any other weight goes into that tensor too, as a layer's rescaling of its kernel does."""

    def unchanged(self) -> list[int]:
        """The positions of the weights that are not among `changed`."""
        return sorted(set(range(len(self.weights))) - set(self.changed))


class KerasBackend(ABC):
    """Converts between one backend's tensors and PyTorch's, and compiles functions for it."""

    @abstractmethod
    def function(self, body: Function, roles: VariableRoles, mode: CompileMode) -> Function:
        """Compiles `body(*arguments)` into a function of `(tensors, *arguments)`; `tensors` hold the weights."""

    @abstractmethod
    def native(self, tensor: Tensor) -> Native:
        """The backend's tensor for a PyTorch one, on the same memory if it can be."""

    @abstractmethod
    def tensor(self, native: Native) -> Tensor:
        """A PyTorch tensor on the same memory, which others may share: copy it before writing."""

    @abstractmethod
    def gpus(self) -> int:
        """How many GPUs the backend sees."""

    @abstractmethod
    def traces(self, mode: CompileMode) -> bool:
        """Whether a function's body runs only to build a graph, so that its tensors have no values."""

    @abstractmethod
    def watch(self, variable: Variable, value: Native, receive: Callable[[Native], None]) -> Native:
        """`value`, made to depend on `variable`. Taking the variable's gradient gives `receive` the value's."""

    @abstractmethod
    def on_host(self, look_up: Callable[[Tensor], Tensor], ids: Native, width: int) -> Native:
        """The float32 rows that `look_up` gives for the ids. A graph calls it each time that it runs."""

    def graph(self) -> object:
        """Stands for the graph that is being traced. The body of a loop or a branch is another."""
        return None

    def keeps_64_bits(self) -> bool:
        """Whether 64-bit integers stay whole on their way through a model."""
        import keras

        return bool(keras.config.x64_mode() != "off")

    def keep_64_bits(self) -> None:
        """Makes `keeps_64_bits` true, for the whole process."""
        import keras

        keras.config.set_x64_mode("explicit_x64")

    def mode(self, model: Any) -> CompileMode:
        """How the model's `compile` asked for its steps to run."""
        return "eager" if model.run_eagerly else "xla" if model.jit_compile else "graph"

    def tensors(self, natives: Sequence[Native]) -> list[Tensor]:
        """As `tensor` for each, with at most one wait for the device."""
        return [self.tensor(native) for native in natives]

    def gradients(self, natives: Sequence[Native]) -> list[Tensor]:
        """As `tensors`, but each remembers its origin, so a lone process's optimizer gets that back unconverted."""
        tensors = self.tensors(natives)
        for tensor, native in zip(tensors, natives, strict=True):
            setattr(tensor, _ORIGIN, native)
        return tensors

    def read(self, variable: Variable) -> Tensor:
        """The variable's value as a PyTorch tensor, which may share its memory."""
        return self.tensor(variable.value)

    def assign(self, variable: Variable, tensor: Tensor) -> None:
        """Sets the variable to a private copy of `tensor`."""
        variable.assign(self.native(tensor.detach().clone()))

    @abstractmethod
    def assign_integers(self, variable: Variable, value: int | Sequence[int]) -> None:
        """Sets a counter or a seed at once, and never as part of a graph. It is quicker than Keras's `assign`."""

    def inputs(self, batch: Any) -> Any:
        """A batch of PyTorch tensors, as the backend's functions take it."""
        return map_leaves(self._input, batch)

    def inputs_from(self, array: np.ndarray) -> Native:
        """A NumPy array, as the backend's functions take it."""
        return self._input(array)

    def numbers(self, native: Native) -> list[float]:
        """The tensor's elements as a flat list."""
        numbers: list[float] = np.asarray(native).ravel().tolist()
        return numbers

    def all_numbers(self, natives: Sequence[Native]) -> list[list[float]]:
        """As `numbers` for each of one call's results."""
        return [self.numbers(native) for native in natives]

    def step(self, model: Any, kind: Literal["train", "test", "predict"], data: Any) -> Any:
        """Runs the model's own step, which leaves its effects in the variables."""
        return getattr(model, f"{kind}_step")(data)

    def dense(self, gradient: Native) -> Native:
        """The gradient as a dense tensor, if the backend made a sparse one."""
        return gradient

    def set_training(self, model: Any, training: bool) -> None:
        """Switches layers that have a mode of their own, as torch modules do, to training or to inference."""
        return

    def _keep_changes(self, roles: VariableRoles, values: Sequence[Native], tensors: Sequence[Tensor]) -> None:
        for position, value in zip(roles.changed, self.tensors(values), strict=True):
            tensors[position].data.copy_(value)

    def _keep_writes(self, values: Mapping[int, Native], tensors: Sequence[Tensor]) -> None:
        """`values` may have been written. Asking for a parameter's `data` has the session copy it, to undo that."""
        for position, value in values.items():
            if not torch.equal(written := self.tensor(value), tensors[position]):
                tensors[position].data.copy_(written)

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
        """The backend's view of each tensor. Call `synchronize` before the backend reads them."""
        return [None if tensor is None else self._view(at, tensor) for at, tensor in enumerate(tensors)]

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
    """The tensor, or an aligned and contiguous copy. TensorFlow aborts on others, such as part of a bucket."""
    tensor = tensor.detach()
    tensor = tensor if _can_be_shared(tensor) else tensor.clone(memory_format=torch.contiguous_format)
    synchronize([tensor])
    return tensor


def synchronize(tensors: Sequence[Tensor]) -> None:
    """Waits for PyTorch's work on the tensors' GPU, since the backend computes on a stream of its own."""
    if tensors and tensors[0].is_cuda:
        torch.cuda.synchronize(tensors[0].device)


def _can_be_shared(tensor: Tensor) -> bool:
    return tensor.data_ptr() % _ALIGNMENT == 0 and tensor.is_contiguous()
