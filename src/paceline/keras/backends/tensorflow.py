"""Keras on TensorFlow. A graph begins by assigning views of the tensors to its variables."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import tensorflow as tf
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from paceline.keras.backends.base import (
    CompileMode,
    Function,
    KerasBackend,
    Native,
    Variable,
    VariableRoles,
    Views,
    shareable,
)

_REMEMBERED_SHAPES = 256
_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"}
_READ_INPUTS = "_read_only_resource_inputs"
"""The attribute by which a branch, a loop or a call says which variables it only reads."""


class _Graphs:
    """As `tf.function`, whose own way of finding the graph for its arguments takes a tenth of a small model's step."""

    def __init__(self, function: Function, xla: bool) -> None:
        # TensorFlow warns of retracing by code object, which all our functions would share.
        self._traced = tf.function(partial(function), autograph=False, jit_compile=xla, reduce_retracing=True)
        self._by_signature: dict[Hashable, Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        signature = _signature(arguments)
        if (graph := self._by_signature.get(signature)) is None:
            if len(self._by_signature) == _REMEMBERED_SHAPES:
                self._by_signature.clear()
            graph = self._by_signature[signature] = self._traced.get_concrete_function(*arguments)
        tensors = [leaf for leaf in tf.nest.flatten(arguments) if leaf is not None]
        return graph._call_flat(tensors, graph.captured_inputs)  # noqa: SLF001


def _signature(node: Any) -> Hashable:
    if isinstance(node, list | tuple):
        return type(node), *map(_signature, node)
    if isinstance(node, Mapping):
        return tuple((key, _signature(node[key])) for key in sorted(node))
    return None if node is None else (node.dtype.name, *node.shape)


def _watching(variables: Mapping[int, Any]) -> Callable[[], list[int]]:
    """The result gives the keys of the variables that the graph being traced may have written since."""
    if tf.executing_eagerly() or not variables:
        return lambda: list(variables)
    graph = tf.compat.v1.get_default_graph()
    keys = {graph.capture(variable.handle).name: key for key, variable in variables.items()}
    start = len(graph.get_operations())

    def written() -> list[int]:
        found = set()
        for operation in graph.get_operations()[start:]:
            used = {number: keys[given.name] for number, given in enumerate(operation.inputs) if given.name in keys}
            if used and operation.type not in _READS:
                read = operation.get_attr(_READ_INPUTS) if _READ_INPUTS in operation.node_def.attr else ()
                found |= {key for number, key in used.items() if number not in read}
        return sorted(found)

    return written


class TensorFlowBackend(KerasBackend):
    """Shares memory with TensorFlow through DLPack, and runs functions as graphs."""

    def function(self, body: Function, roles: VariableRoles, mode: CompileMode) -> Function:
        variables = [variable.value for variable in roles.weights]
        views = Views(self)
        watched = {at: variables[at] for at in roles.unchanged()} if roles.keeps_writes else {}

        def run(values: list[Native], *arguments: Any) -> Any:
            # TensorFlow copies a shared buffer before it writes, so the tensors stay as they are.
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
            find_written = _watching(watched)
            result = body(*arguments)
            written = {at: variables[at].read_value() for at in find_written()}
            return result, [variables[at].read_value() for at in roles.changed], written

        compiled = run if mode == "eager" else _Graphs(run, mode == "xla")

        def call(tensors: Sequence[Tensor], *arguments: Any) -> Any:
            result, values, written = compiled(views.of(tensors), *arguments)
            self._keep_changes(roles, values, tensors)
            self._keep_writes(written, tensors)
            return result

        return call

    def native(self, tensor: Tensor) -> Native:
        return tf.experimental.dlpack.from_dlpack(torch.to_dlpack(shareable(tensor)))  # type: ignore[attr-defined]

    def tensor(self, native: Native) -> Tensor:
        tensor = from_dlpack(tf.experimental.dlpack.to_dlpack(native))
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
