"""Runs a model once, without its weights, to learn the order of its blocks, their cost and what flows between them."""

import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from paceline.data import batch
from paceline.data.nesting import map_leaves
from paceline.hybrid.attributes import WRITE, Attributes, apply, keeping_attributes, roots_of
from paceline.hybrid.meta_init import blank
from paceline.hybrid.modules import Named, Overrides
from paceline.tensors.modes import keeping_buffers, own_generator

_READS_VALUES = {
    *["item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "nonzero", "unique", "masked_select"],
    *["__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__"],
}
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_FIRST_ONLY = {"type_as", "expand_as", "view_as", "reshape_as", "to"}


class Route(Enum):
    """How a tensor has left a block."""

    OUTPUT = 0
    ATTRIBUTE = 1
    HOOK = 2
    """A forward hook has kept it, or made it from a module's output."""
    HIDDEN = 3
    """By a way that no other stage can follow."""


class Origin(NamedTuple):
    """A call of a block from which a tensor comes. `module` is the one that has the hook."""

    call: int
    way: Route
    module: str = ""


@dataclass
class BlockCall:
    """One call of a block in the traced pass: its cost, and the tensors that it used."""

    name: str
    operations: int = 0
    output_bytes: int = 0
    reads: set[Origin] = field(default_factory=set)
    """Earlier calls' tensors that it reads, and those that the code between the blocks has branched on so far."""
    weights: set[Tensor] = field(default_factory=set)


@dataclass
class ModelTrace:
    """What `probe` found, from which `cut` chooses the stages."""

    calls: list[BlockCall] = field(default_factory=list)
    result: set[Origin] = field(default_factory=set)
    outside_weights: set[Tensor] = field(default_factory=set)
    """Weights that are used outside any block."""
    read_attributes: set[int] = field(default_factory=set)
    """The calls that leave a tensor in an attribute which is read afterwards."""


def probe(
    model: nn.Module, blocks: Named, device: torch.device, run: Callable[[], Any], on_output: Callable[[Any], Any]
) -> ModelTrace:
    """Traces `run`, which calls the model, with made-up weights. `on_output` gets all that a stage may send."""
    parameters = list(model.parameters())
    overrides = Overrides()
    values = [parameter.data for parameter in parameters]
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings(), FlopCounterMode(display=False) as counter:
        warnings.filterwarnings("ignore", "Using `torch.compile.*global hooks")  # They are the counter's.
        try:
            for parameter in parameters:
                parameter.data = blank(parameter.shape, parameter.dtype, device, 0.01)
            tracer = _Tracer(set(parameters), counter.get_total_flops, on_output)
            for name, module in blocks.items():
                overrides.wrap(module, partial(tracer.call, name, module))
            rng = own_generator(device)
            with torch.no_grad(), rng, keeping_buffers(model), keeping_attributes(roots_of(model)):
                torch.manual_seed(0)
                with tracer:
                    outputs = run()
            on_output(outputs)
            tracer.trace.result = tracer.origins(outputs) | tracer.control_inputs
        finally:
            overrides.undo()
            for parameter, value in zip(parameters, values, strict=True):
                parameter.data = value
    return tracer.trace


class _Tracer(TorchFunctionMode):
    """Records which block calls each tensor comes from. It goes by memory, so that views and changes in place count."""

    def __init__(
        self, parameters: set[nn.Parameter], operations: Callable[[], int], on_output: Callable[[Any], Any]
    ) -> None:
        super().__init__()
        self.trace = ModelTrace()
        self.control_inputs = set[Origin]()
        self._parameters = parameters
        self._made_up = {_address(parameter) for parameter in parameters} - {0}
        self._operations = operations
        self._on_output = on_output
        self._origins: dict[int, set[Origin]] = {}
        """By address, until that memory is freed. One device may not have room for the activations of all stages."""
        self._inside: BlockCall | None = None
        self._is_in_hook = False

    def call(self, name: str, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return forward(*args, **kwargs)
        call = BlockCall(name, reads=self.control_inputs.copy(), weights=set(module.parameters()))
        before = self._operations()
        self.trace.calls.append(call)
        number = len(self.trace.calls) - 1
        roots = roots_of(module, args, kwargs)
        attributes = Attributes(roots)
        self._inside = call
        with ExitStack() as handles:
            for path, inner in module.named_modules(prefix=name):
                if inner is not module and not isinstance(inner, torch.jit.ScriptModule):
                    self._watch_hooks(inner, Origin(number, Route.HOOK, path), handles)
            outputs = self._marked(forward(*args, **kwargs), Origin(number, Route.OUTPUT))
        changes = [change for change in attributes.changes() if change.is_data]
        self._mark([change.value for change in changes if change.kind == WRITE], Origin(number, Route.ATTRIBUTE))
        changes = [change for change in changes if change.kind != WRITE and change.tensors]
        attributes.undo(changes)
        apply(roots, self._marked(changes, Origin(number, Route.ATTRIBUTE)))
        self._inside = None
        call.operations = self._operations() - before
        call.output_bytes = sum(tensor.numel() * tensor.dtype.itemsize for tensor in batch.tensors(outputs))
        return outputs

    def origins(self, value: Any) -> set[Origin]:
        found = {origin for tensor in batch.tensors(value) for origin in self._origins.get(_address(tensor), ())}
        self.trace.read_attributes |= {origin.call for origin in found if origin.way == Route.ATTRIBUTE}
        return found

    def _watch_hooks(self, module: nn.Module, origin: Origin, handles: ExitStack) -> None:
        """Gives the module's hooks copies of their own, so that what they keep differs from what the block does."""

        def begin(_: nn.Module, args: Any, outputs: Any) -> Any:
            outputs = self._marked(outputs, origin)
            self._is_in_hook = True
            return outputs

        def end(_: nn.Module, args: Any, outputs: Any) -> Any:
            self._is_in_hook = False
            return _cloned(outputs)

        last = handles.enter_context(module.register_forward_hook(end))
        if len(last.hooks_dict_ref() or ()) > 1:
            handles.enter_context(module.register_forward_hook(begin, prepend=True))
        else:
            last.remove()

    def _marked(self, value: Any, origin: Origin) -> Any:
        """A copy, as the tensors may also leave the block by another way."""
        value = _cloned(value)
        self._mark(value, origin)
        self._on_output(value)
        return value

    def _mark(self, value: Any, origin: Origin) -> None:
        for tensor in batch.tensors(value):
            self._origins_of(tensor).clear()
            self._origins_of(tensor).add(origin)

    def _origins_of(self, tensor: Tensor) -> set[Origin]:
        if (address := _address(tensor)) and address not in self._origins:
            self._origins[address] = set()
            weakref.finalize(tensor.untyped_storage(), self._origins.pop, address)
        return self._origins.get(address, set())

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        is_write = name in _WRITES or (name.endswith("_") and not name.startswith("__"))
        if is_write and args and isinstance(args[0], Tensor) and _address(args[0]) in self._made_up:
            # A made-up weight is one number. What would go into it is still read.
            self.__torch_function__(torch.atleast_1d, types, tuple(batch.tensors(args[1:])) or (args[0],))
            return args[0]
        result = function(*args, **(kwargs or {}))
        made = list(batch.tensors(args[0] if name == "__setitem__" else result))
        if not made and name not in _READS_VALUES:
            return result
        read = () if name.endswith("_like") or name.startswith("new_") else (args, kwargs)
        read = args[:1] if name in _FIRST_ONLY else read
        origins, weights = self.origins(read), self._parameters.intersection(batch.tensors(read))
        if self._inside:
            self._inside.reads |= origins
            self._inside.weights |= weights
            # A mere view of an input is still that input's.
            is_view = not name.endswith("_") and not (kwargs or {}).get("inplace") and name != "__setitem__"
            made = [
                tensor for tensor in made if not (is_view and _address(tensor) in map(_address, batch.tensors(read)))
            ]
            if not self._is_in_hook or weights or any(origin.way != Route.HOOK for origin in origins):
                origins = {Origin(len(self.trace.calls) - 1, Route.HIDDEN)}
        else:
            self.trace.outside_weights |= weights
            self.control_inputs |= origins if name in _READS_VALUES else set()
        for tensor in made:
            self._origins_of(tensor).update(origins)
        return result


def _cloned(value: Any) -> Any:
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, value)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
