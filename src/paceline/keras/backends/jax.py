"""Keras on JAX. Code that assigns variables runs in a stateless scope, as one jitted function."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.extend.core
import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

import keras
from paceline.keras.backends.base import (
    CompileMode,
    Function,
    KerasBackend,
    Native,
    Variable,
    VariableRoles,
    Views,
    shareable,
    synchronize,
)


class JaxBackend(KerasBackend):
    """Shares memory with JAX, and passes variables in and out of its stateless functions."""

    def __init__(self) -> None:
        self._on_cpu = jax.default_backend() == "cpu"
        self._to_device = jax.jit(lambda array: array)  # Unlike `device_put`, a compiled call runs no Python.
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns once of read-only arrays, as JAX's are.
            torch.from_numpy(np.frombuffer(b"0", np.uint8))

    def function(self, body: Function, roles: VariableRoles, mode: CompileMode) -> Function:
        views = Views(self)
        watched = roles.unchanged() if roles.keeps_writes else []

        def run(values: list[Native], state: list[Native], *arguments: Any) -> Any:
            mapping = [*zip(roles.weights, values, strict=True), *zip(roles.state, state, strict=True)]
            with keras.StatelessScope(mapping):
                before = {at: roles.weights[at].value for at in watched}
                result = body(*arguments)
                written = {at: now for at in watched if (now := roles.weights[at].value) is not before[at]}
                changed = [roles.weights[at].value for at in roles.changed]
                return result, changed, written, [v.value for v in roles.state]

        compiled = jax.jit(run, donate_argnums=1) if mode == "xla" else run

        def call(tensors: Sequence[Tensor], *arguments: Any) -> Any:
            synchronize(tensors)
            result, values, written, state = compiled(views.of(tensors), [v.value for v in roles.state], *arguments)
            for variable, value in zip(roles.state, state, strict=True):
                variable._direct_assign(value)  # The scope has checked it.  # noqa: SLF001
            self._keep_changes(roles, values, tensors)
            self._keep_writes(written, tensors)
            return result

        return call

    def native(self, tensor: Tensor) -> Native:
        return jax.dlpack.from_dlpack(shareable(tensor))

    def tensor(self, native: Native) -> Tensor:
        if self._on_cpu and (array := np.asarray(native)).dtype.kind != "V":  # Several times quicker than DLPack.
            return torch.from_numpy(array)
        return from_dlpack(native)

    def assign_integers(self, variable: Variable, value: int | Sequence[int]) -> None:
        variable._direct_assign(self._to_device(np.array(value, variable.dtype)))  # noqa: SLF001

    def gpus(self) -> int:
        return sum(device.platform == "gpu" for device in jax.local_devices())

    def traces(self, mode: CompileMode) -> bool:
        return mode == "xla"

    def graph(self) -> object:
        return jax.extend.core.get_opaque_trace_state()

    def watch(self, variable: Variable, value: Native, receive: Callable[[Native], None]) -> Native:
        def backward(_: None, gradient: Native) -> tuple[None, None]:
            receive(gradient)
            return None, None

        watched = jax.custom_vjp(lambda _, value: value)
        watched.defvjp(lambda _, value: (value, None), backward)
        return watched(variable.value, value)

    def on_host(self, look_up: Callable[[Tensor], Tensor], ids: Native, width: int) -> Native:
        def rows(ids: Native) -> np.ndarray:
            return look_up(torch.from_numpy(np.array(ids, np.int64))).numpy()

        if not isinstance(ids, jax.core.Tracer):
            return jax.numpy.asarray(rows(ids))
        return jax.pure_callback(rows, jax.ShapeDtypeStruct((*ids.shape, width), np.float32), ids)

    def keeps_64_bits(self) -> bool:
        return super().keeps_64_bits() and bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined]

    def keep_64_bits(self) -> None:
        """Under Keras's setting alone, `jit` and a Sequential model's call would still cut a NumPy array."""
        with warnings.catch_warnings(action="ignore"):  # Keras warns if the script has set JAX's own flag.
            super().keep_64_bits()
        jax.config.update("jax_enable_x64", True)

    def step(self, model: Any, kind: Literal["train", "test", "predict"], data: Any) -> Any:
        """JAX's steps take the variables' values and give new ones."""
        trained, others, metrics = model.trainable_variables, model.non_trainable_variables, model.metrics_variables
        groups = {
            "train": (trained, others, model.optimizer.variables if model.optimizer else [], metrics),
            "test": (trained, others, metrics),
            "predict": (trained, others),
        }[kind]
        before = tuple([variable.value for variable in group] for group in groups)
        result, after = getattr(model, f"{kind}_step")(before, data)
        if kind == "predict":
            after = (before[0], after)
        for group, old, new in zip(groups, before, after, strict=True):
            for variable, was, value in zip(group, old, new, strict=True):
                if value is not was:
                    variable.assign(value)
        return result
