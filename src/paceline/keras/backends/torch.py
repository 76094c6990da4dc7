"""Keras on PyTorch. A variable is pointed at the tensor itself, so nothing is copied."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

import keras
from paceline.keras.backends.base import CompileMode, Function, KerasBackend, Native, Variable, VariableRoles


class _Watched(torch.autograd.Function):
    """Behind `TorchBackend.watch`."""

    @staticmethod
    def forward(context: Any, parameter: Tensor, value: Tensor, receive: Callable[[Tensor], None]) -> Tensor:
        context.receive, context.zeros = receive, torch.zeros_like(parameter)
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        context.receive(gradient)
        return context.zeros, None, None


class TorchBackend(KerasBackend):
    """Converts nothing, and runs every function eagerly."""

    def function(self, body: Function, roles: VariableRoles, mode: CompileMode) -> Function:
        parameters = [variable.value for variable in roles.weights]
        watched = roles.unchanged()

        def versions() -> list[int]:
            return [parameters[at]._version for at in watched]  # noqa: SLF001

        def call(tensors: Sequence[Tensor], *arguments: Any) -> Any:
            for parameter, tensor in zip(parameters, tensors, strict=True):
                if parameter.data_ptr() != tensor.data_ptr():
                    parameter.data = tensor.detach()
            before = versions()
            result = body(*arguments)
            if (after := versions()) != before:  # The memory is shared, but not the count by which a write shows.
                increment_version([tensors[at] for at, a, b in zip(watched, before, after, strict=True) if a != b])
            return result

        return call

    def native(self, tensor: Tensor) -> Native:
        return tensor

    def tensor(self, native: Native) -> Tensor:
        return torch.as_tensor(native).detach()

    def gradients(self, natives: Sequence[Native]) -> list[Tensor]:
        return self.tensors(natives)

    def gpus(self) -> int:
        return torch.cuda.device_count()

    def traces(self, mode: CompileMode) -> bool:
        return False

    def watch(self, variable: Variable, value: Native, receive: Callable[[Native], None]) -> Native:
        return _Watched.apply(variable.value, value, receive)

    def on_host(self, look_up: Callable[[Tensor], Tensor], ids: Native, width: int) -> Native:
        return look_up(ids)

    def assign(self, variable: Variable, tensor: Tensor) -> None:
        variable.value.data = tensor.detach().to(variable.value.device, copy=True)

    def assign_integers(self, variable: Variable, value: int | Sequence[int]) -> None:
        variable.value.data.copy_(torch.tensor(value), non_blocking=True)

    def inputs(self, batch: Any) -> Any:
        return batch

    def inputs_from(self, array: np.ndarray) -> Native:
        return keras.ops.convert_to_tensor(array)

    def numbers(self, native: Native) -> list[float]:
        return [native.item()] if native.numel() == 1 else native.detach().ravel().tolist()

    def all_numbers(self, natives: Sequence[Native]) -> list[list[float]]:
        if not (device := next((native.device for native in natives if native.is_cuda), None)):
            return super().all_numbers(natives)
        copies = [native.detach().to("cpu", non_blocking=True) for native in natives]
        torch.cuda.current_stream(device).synchronize()
        return super().all_numbers(copies)

    def set_training(self, model: Any, training: bool) -> None:
        if model.training != training:
            model.train(training)
