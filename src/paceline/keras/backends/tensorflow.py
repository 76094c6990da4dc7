"""Keras on TensorFlow. A graph begins by assigning views of the tensors to its variables."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import tensorflow as tf
import torch
from torch import Tensor

from paceline.keras.backends.base import Backend, Function, Mode, Native, Plan, Variable, Views, shareable


class TensorFlowBackend(Backend):
    def function(self, body: Function, plan: Plan, mode: Mode) -> Function:
        variables, views = [variable.value for variable in plan.weights], Views(self)

        def run(values: list[Native], *arguments: Any) -> Any:
            # TensorFlow copies a shared buffer before it writes, so the tensors stay as they are.
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
            return body(*arguments), [variables[position].read_value() for position in plan.changed]

        compiled = run
        if mode != "eager":
            # TensorFlow warns of retracing by code object, which all our functions would share.
            compiled = tf.function(partial(run), autograph=False, jit_compile=mode == "xla", reduce_retracing=True)

        def call(tensors: Sequence[Tensor], *arguments: Any) -> Any:
            result, values = compiled(views.of(tensors), *arguments)
            for position, value in zip(plan.changed, values, strict=True):
                tensors[position].data.copy_(self.tensor(value))
            return result

        return call

    def native(self, tensor: Tensor) -> Native:
        return tf.experimental.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(shareable(tensor)))

    def tensor(self, native: Native) -> Tensor:
        tensor = torch.from_dlpack(tf.experimental.dlpack.to_dlpack(native))
        if tensor.is_cuda:
            tf.test.experimental.sync_devices()
        return tensor

    def gpus(self) -> int:
        return len(tf.config.get_visible_devices("GPU"))

    def read(self, variable: Variable) -> Tensor:
        return self.tensor(variable.value.read_value())

    def dense(self, gradient: Native) -> Native:
        return tf.convert_to_tensor(gradient)

    def _input(self, leaf: Any) -> Any:
        return None if leaf is None else tf.convert_to_tensor(super()._input(leaf))
