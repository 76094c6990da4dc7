"""Keras on TensorFlow. A graph begins by assigning views of the tensors to its variables."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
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
    synchronize,
)

_REMEMBERED_SHAPES = 256
_SHARED_INPUTS = (torch.float32, torch.int32, torch.int64)
"""A batch of these types is not copied."""
_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"}
_READ_INPUTS = "_read_only_resource_inputs"
"""The attribute by which a branch, a loop or a call says which variables it only reads."""


class _Graphs:
    """As `tf.function`, whose own way of finding the graph for its arguments takes a tenth of a small model's step.

    The function's first argument is the weights, whose shapes never change.
    """

    def __init__(self, function: Function) -> None:
        self._traced = _traced(function, xla=False)
        self._by_signature: dict[Hashable, Any] = {}

    def __call__(self, weights: list[Native], *arguments: Any) -> Any:
        tensors = weights.copy()
        signature = _signature(arguments, tensors)
        if (graph := self._by_signature.get(signature)) is None:
            if len(self._by_signature) == _REMEMBERED_SHAPES:
                self._by_signature.clear()
            graph = self._by_signature[signature] = self._traced.get_concrete_function(weights, *arguments)
        return graph._call_flat(tensors, graph.captured_inputs)  # noqa: SLF001


def _traced(function: Function, xla: bool) -> Any:
    # TensorFlow warns of retracing by code object, which all our functions would share.
    return tf.function(partial(function), autograph=False, jit_compile=xla, reduce_retracing=True)


def _signature(node: Any, tensors: list[Native]) -> Hashable:
    """Also appends the tensors, in the order of `tf.nest.flatten`."""
    if isinstance(node, list | tuple):
        return type(node), *[_signature(child, tensors) for child in node]
    if node is None:
        return None
    if isinstance(node, Mapping):
        return tuple((key, _signature(node[key], tensors)) for key in sorted(node))
    tensors.append(node)
    return node.dtype.name, *node.shape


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

        def compute(*arguments: Any) -> Any:
            find_written = _watching(watched)
            result = body(*arguments)
            return result, {at: variables[at].read_value() for at in find_written()}

        # Inside XLA's part, each assignment and each read of a result would copy a weight.
        inner = _traced(compute, xla=True) if mode == "xla" else compute

        def run(values: list[Native], *arguments: Any) -> Any:
            # TensorFlow copies a shared buffer before it writes, so the tensors stay as they are.
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
            result, written = inner(*arguments)
            return result, [variables[at].read_value() for at in roles.changed], written

        compiled = run if mode == "eager" else _Graphs(run)

        def call(tensors: Sequence[Tensor], *arguments: Any) -> Any:
            synchronize(tensors)
            result, values, written = compiled(views.of(tensors), *arguments)
            self._keep_changes(roles, values, tensors)
            self._keep_writes(written, tensors)
            return result

        return call

    def native(self, tensor: Tensor) -> Native:
        return tf.experimental.dlpack.from_dlpack(torch.to_dlpack(shareable(tensor)))  # type: ignore[attr-defined]

    def tensor(self, native: Native) -> Tensor:
        return self.tensors([native])[0]

    def tensors(self, natives: Sequence[Native]) -> list[Tensor]:
        tensors = [from_dlpack(tf.experimental.dlpack.to_dlpack(native)) for native in natives]
        if any(tensor.is_cuda for tensor in tensors):
            tf.test.experimental.sync_devices()
        return tensors

    def assign_integers(self, variable: Variable, value: int | Sequence[int]) -> None:
        with nullcontext() if tf.executing_eagerly() else tf.init_scope():
            tf.raw_ops.AssignVariableOp(resource=variable.value.handle, value=np.array(value, variable.dtype))

    def gpus(self) -> int:
        return len(tf.config.get_visible_devices("GPU"))

    def traces(self, mode: CompileMode) -> bool:
        return mode != "eager"

    def graph(self) -> object:
        return tf.compat.v1.get_default_graph()

    def watch(self, variable: Variable, value: Native, receive: Callable[[Native], None]) -> Native:
        def watched(weight: Native, value: Native) -> tuple[Native, Function]:
            def backward(gradient: Native) -> tuple[Native, None]:
                receive(self.dense(gradient))
                return tf.zeros_like(weight), None

            return tf.identity(value), backward

        return tf.custom_gradient(watched)(tf.convert_to_tensor(variable.value), value)

    def on_host(self, look_up: Callable[[Tensor], Tensor], ids: Native, width: int) -> Native:
        def rows(ids: np.ndarray) -> np.ndarray:
            return look_up(torch.tensor(ids)).numpy()

        ids = tf.cast(ids, tf.int64)
        if tf.executing_eagerly():
            return tf.convert_to_tensor(rows(ids.numpy()))
        return tf.ensure_shape(tf.numpy_function(rows, [ids], tf.float32), ids.shape.concatenate([width]))

    def read(self, variable: Variable) -> Tensor:
        return self.tensor(variable.value.read_value())

    def dense(self, gradient: Native) -> Native:
        return tf.convert_to_tensor(gradient)

    def _input(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.dtype in _SHARED_INPUTS and leaf.numel():
            return self.native(leaf)
        return None if leaf is None else tf.convert_to_tensor(super()._input(leaf))
