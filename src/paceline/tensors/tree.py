"""Turns nested Python state into MessagePack and flat tensors, and back, without running any code.

Plain values, and dicts with ASCII keys, are MessagePack's own. Everything else is an array that opens with a
tag; docs/checkpoint-format.md lists the tags.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch import Tensor

from paceline.errors import UsageError
from paceline.tensors.spare import LEAST, Spare

MAX_DEPTH = 64

_DTYPES = {str(d).removeprefix("torch."): d for d in vars(torch).values() if isinstance(d, torch.dtype)}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_FLAT_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64"
_FLAT_DTYPES = {_DTYPES[name] for name in f"{_FLAT_NAMES} complex64 float8_e4m3fn float8_e5m2".split()}
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_COLLECTION_TAGS = {kind: tag for tag, kind in _COLLECTIONS.items()}
_BLOB = msgspec.msgpack.Decoder(tuple[Any, dict[str, tuple[str, list[int], memoryview]]])


def flatten(value: Any) -> tuple[bytes, dict[str, Tensor]]:
    """The structure of `value`, and its tensors as safetensors takes them. They may be `value`'s memory."""
    encoder = _Encoder()
    return msgspec.msgpack.encode(encoder.run(value)), disjoint(encoder.tensors)


def unflatten(data: bytes, tensors: Mapping[str, Tensor]) -> Any:
    """The value that `flatten` was given, built on `tensors`."""
    try:
        return _decode(msgspec.msgpack.decode(data), tensors, 0)
    except Exception as error:  # bad bytes reach msgspec, NumPy and torch, which each raise their own kinds
        raise _unreadable(error) from error


def outline(value: Any) -> tuple[bytes, list[Tensor]]:
    """The structure of `value`, and its tensors as they are: on their devices, and with their strides."""
    encoder = _Encoder(packs=False)
    return msgspec.msgpack.encode(encoder.run(value)), list(encoder.tensors.values())


def from_outline(data: bytes, tensors: Sequence[Tensor]) -> Any:
    """The value that `outline` was given, built on `tensors`."""
    return unflatten(data, {str(number): tensor for number, tensor in enumerate(tensors)})


def detach(value: Any, spare: Spare | None = None) -> Any:
    """A deep copy on the CPU that shares nothing with `value`. Tied tensors stay tied. It uses `spare` up."""
    spare = spare or Spare()
    encoder = _Encoder(copy_into=spare)
    node = encoder.run(value)
    spare.drop()
    return _decode(node, encoder.tensors, 0)


def dumps(value: Any) -> bytes:
    """`value` as one blob."""
    encoder = _Encoder()
    node = encoder.run(value)
    flat = {
        key: (_DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), bytes_of(tensor).numpy().data)
        for key, tensor in encoder.tensors.items()
    }
    return msgspec.msgpack.encode((node, flat))


def loads(data: bytes) -> Any:
    """The value that `dumps` was given. It keeps no reference to `data`."""
    try:
        node, flat = _BLOB.decode(data)
        return _decode(node, {key: _owned(*entry) for key, entry in flat.items()}, 0)
    except Exception as error:
        raise _unreadable(error) from error


def same(a: Any, b: Any) -> bool:
    """Deep equality, in which nan equals nan. Arrays must agree in dtype and shape, but not in device."""
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and _same_tensor(a.cpu(), b.cpu())
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        if type(a) is not type(b) or (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        return bool(((a == b) | ((a != a) & (b != b))).all())
    if isinstance(a, dict) or isinstance(b, dict):
        both = isinstance(a, dict) and isinstance(b, dict)
        return both and a.keys() == b.keys() and all(same(item, b[key]) for key, item in a.items())
    if isinstance(a, list | tuple | deque) or isinstance(b, list | tuple | deque):
        return type(a) is type(b) and len(a) == len(b) and all(map(same, a, b))
    return bool(a == b or (a != a and b != b))


def is_flat(value: Any) -> bool:
    """Whether `value` is a dense tensor of a dtype that safetensors knows."""
    return _is_ordinary(value) and value.layout == torch.strided and value.dtype in _FLAT_DTYPES


def identity(tensor: Tensor) -> Hashable:
    """Equal for dense tensors that are tied, as long as they live. `state_dict` gives each its own object."""
    if not tensor.numel():
        return id(tensor)
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), view


def packed(tensor: Tensor, *, copy: bool = False) -> Tensor:
    """A dense tensor as contiguous CPU memory, copied only where it has to be."""
    moved = tensor.detach().to("cpu", copy=copy, memory_format=torch.contiguous_format)
    return moved.resolve_conj().resolve_neg().contiguous()


def disjoint(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Packed tensors, with a copy in place of each that overlaps another: safetensors refuses those."""
    result, end = dict(tensors), 0
    for key, tensor in sorted(tensors.items(), key=lambda item: (item[1].data_ptr(), -item[1].nbytes)):
        if tensor.data_ptr() < end or not tensor.numel():
            result[key] = tensor.clone()
        else:
            end = tensor.data_ptr() + tensor.nbytes
    return result


class _Unsupported(Exception):
    """A value cannot be encoded. Its path is gathered as this propagates, so that other values pay nothing."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[Any] = []


class _Encoder:
    """Turns one value into MessagePack nodes, and collects its tensors. With `copy_into` it copies them."""

    def __init__(self, copy_into: Spare | None = None, packs: bool = True) -> None:
        self.packs = packs
        self.spare = copy_into
        self.tensors: dict[str, Tensor] = {}
        # Holding the source keeps its address from being used again.
        self.seen: dict[Hashable, tuple[list[Any], Tensor]] = {}

    def run(self, value: Any) -> Any:
        """The node for `value`, or a UsageError that says which part of it cannot be encoded."""
        try:
            return self.node(value, 0)
        except _Unsupported as refused:
            path = "".join(f"[{key!r}]" for key in reversed(refused.path[-12:]))
            where = f"the value at {path}" if path else "the value"
            raise UsageError(f"Paceline cannot save or send {where}: {refused.reason}") from None

    def node(self, value: Any, depth: int) -> Any:
        """Encodes the common types, and leaves the rest to `rare`."""
        kind = type(value)
        if value is None or kind is float or kind is bool or kind is bytes:
            return value
        if kind is str:
            return value if value.isascii() or value.isprintable() else ["str", _utf8(value)]
        if kind is int:
            if -(2**63) <= value < 2**64:
                return value
            return ["int", value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)]
        if depth >= MAX_DEPTH:
            raise _Unsupported(f"it nests more than {MAX_DEPTH} deep, or contains itself. Make it flatter.")
        if kind is dict or kind is defaultdict:
            if all(type(key) is str and key.isascii() for key in value):
                return dict(zip(value, self.nodes(value.items(), depth), strict=True))
            return ["dict", *self.pairs(value, depth)]
        if kind in _COLLECTION_TAGS:
            return [_COLLECTION_TAGS[kind], *self.nodes(enumerate(value), depth)]
        if _is_ordinary(value) and value.layout == torch.strided:
            return self.dense(value)
        return self.rare(value, depth)

    def rare(self, value: Any, depth: int) -> list[Any]:
        """Encodes the less common types, each as an array that opens with its tag."""
        kind = type(value)
        if kind is OrderedDict:
            metadata = self.nodes([("_metadata", getattr(value, "_metadata", None))], depth)
            return ["ordered", *self.pairs(value, depth), *metadata]
        if kind is Counter:
            return ["counter", *self.pairs(value, depth)]
        if kind is deque:
            return ["deque", value.maxlen, *self.nodes(enumerate(value), depth)]
        if kind is range:
            return ["range", *self.nodes(enumerate((value.start, value.stop, value.step)), depth)]
        if kind is complex:
            return ["complex", value.real, value.imag]
        if kind is torch.dtype:
            return ["dtype", _DTYPE_NAMES[value]]
        if kind is torch.device:
            return ["device", str(value)]
        if isinstance(value, Path):
            return ["path", self.node(str(value), depth)]
        if _is_ordinary(value) and value.layout == torch.sparse_coo:
            value = value.detach()
            # Only the underscored accessors read an uncoalesced tensor without changing it.
            parts = self.dense(value._indices()), self.dense(value._values())  # noqa: SLF001
            return ["sparse", *parts, list(value.shape), value.is_coalesced()]
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            array = np.asarray(value)
            dtype = self.node(dtype_to_descr(array.dtype), depth + 1)
            if kind is not np.ndarray:
                return ["scalar", dtype, array.tobytes()]
            raw = np.require(array, requirements=("C", "W")).reshape(-1).view(np.uint8)
            return ["array", dtype, list(array.shape), self.dense(torch.from_numpy(raw))]
        raise _Unsupported(_why_not(value))

    def nodes(self, items: Iterable[tuple[Any, Any]], depth: int) -> list[Any]:
        """Encodes the values of (key, value) pairs. The keys serve only for the path in an error."""
        nodes = []
        for key, item in items:
            try:
                nodes.append(self.node(item, depth + 1))
            except _Unsupported as refused:
                refused.path.append(key)
                raise
        return nodes

    def pairs(self, mapping: Mapping[Any, Any], depth: int) -> tuple[list[Any], list[Any]]:
        """A mapping's encoded keys, and its encoded values."""
        return self.nodes(((key, key) for key in mapping), depth), self.nodes(mapping.items(), depth)

    def dense(self, tensor: Tensor) -> list[Any]:
        """Adds a dense tensor to `tensors`, once if it is tied, and returns the node that refers to it."""
        tie = identity(tensor)
        if tie not in self.seen:
            key = str(len(self.tensors))
            is_large = tensor.nbytes >= LEAST
            if not self.packs:
                flat = tensor.detach()
            elif self.spare and is_large:
                flat = self.spare.like(tensor).copy_(tensor.detach())
            else:
                flat = packed(tensor, copy=self.spare is not None)
            node: list[Any] = ["tensor", key]
            if self.packs and not self.spare and flat.dtype not in _FLAT_DTYPES:
                node, flat = ["raw", key, _DTYPE_NAMES[flat.dtype], list(flat.shape)], bytes_of(flat)
            self.tensors[key] = flat
            self.seen[tie] = node, tensor
        return self.seen[tie][0]


def _decode(node: Any, tensors: Mapping[str, Tensor], depth: int) -> Any:
    if node is None or type(node) in (str, int, float, bool, bytes):
        return node
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests more than {MAX_DEPTH} deep")
    if type(node) is dict:
        return {key: _decode(item, tensors, depth + 1) for key, item in node.items()}

    def each(*nodes: Any) -> list[Any]:
        return [_decode(item, tensors, depth + 1) for item in nodes]

    match node:
        case [str(tag), *items] if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](each(*items))
        case ["tensor", str(key)]:
            return tensors[key]
        case ["raw", str(key), str(dtype), list(shape)]:
            return _from_bytes(tensors[key], dtype, shape)
        case ["dict" | "counter" as tag, list(keys), list(values)]:
            mapping = dict(zip(each(*keys), each(*values), strict=True))
            return mapping if tag == "dict" else Counter(mapping)
        case ["ordered", list(keys), list(values), metadata]:
            ordered = OrderedDict(zip(each(*keys), each(*values), strict=True))
            if metadata is not None:
                vars(ordered)["_metadata"] = each(metadata)[0]
            return ordered
        case ["deque", maxlen, *items]:
            return deque(each(*items), maxlen)
        case ["range", *bounds]:
            return range(*each(*bounds))
        case ["int", bytes(raw)]:
            return int.from_bytes(raw, "little", signed=True)
        case ["str", bytes(raw)]:
            return raw.decode(errors="surrogatepass")
        case ["complex", float(real), float(imag)]:
            return complex(real, imag)
        case ["dtype", str(name)]:
            return _DTYPES[name]
        case ["device", str(name)]:
            return torch.device(name)
        case ["path", text]:
            return Path(*each(text))
        case ["sparse", indices, values, list(shape), bool(coalesced)]:
            indices, values = each(indices, values)
            if not (isinstance(indices, Tensor) and isinstance(values, Tensor)):  # torch would fill in a range
                raise ValueError("a sparse tensor's parts are not tensors")
            return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=True)
        case ["scalar", dtype, bytes(raw)]:
            return np.frombuffer(bytearray(raw), _numpy_dtype(*each(dtype)))[0]
        case ["array", dtype, list(shape), flat]:
            return each(flat)[0].numpy().view(_numpy_dtype(*each(dtype))).reshape(shape)
    raise ValueError(f"unknown entry {node!r:.60}")


def _numpy_dtype(description: Any) -> "np.dtype[Any]":
    """The dtype, if its description is plain. NumPy would fill in a range of any length given as a shape."""
    parts = [description]
    while parts:
        if type(part := parts.pop()) in (list, tuple):
            parts += part
        elif type(part) not in (str, int):
            raise ValueError(f"a dtype holds a {type(part).__name__}")
    return descr_to_dtype(description)


def _is_ordinary(value: Any) -> bool:
    plain = type(value) is Tensor or type(value) is torch.nn.Parameter
    return plain and not (value.is_meta or value.is_quantized or value.is_nested)


def _why_not(value: Any) -> str:
    kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
    if isinstance(value, Tensor):
        return (
            f"it is a {kind} ({value.layout}, {value.dtype}, on {value.device}). "
            "Convert it to an ordinary dense or sparse COO tensor that holds data."
        )
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        kind += " of Python objects"
    return (
        f"its type is {kind}, and Paceline stores data only, never code. Leave it out, or convert it to "
        "tensors, arrays, numbers and strings in plain lists, tuples and dicts."
    )


def _unreadable(error: Exception) -> UsageError:
    return UsageError(
        f"These bytes are not state that Paceline wrote ({type(error).__name__}: {error}). "
        "Use an undamaged copy, written by this version of Paceline."
    )


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")  # file names may hold lone surrogates


def bytes_of(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory, as a flat uint8 view."""
    # Not `reshape`, which keeps any stride that a dimension of one element has.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _from_bytes(raw: Tensor, dtype: str, shape: list[int]) -> Tensor:
    if dtype.startswith("q"):
        raise ValueError(f"{dtype} is quantized")
    if not raw.numel():
        return torch.empty(0, dtype=_DTYPES[dtype]).reshape(shape)
    return raw.view(_DTYPES[dtype]).reshape(shape)


def _owned(dtype: str, shape: list[int], data: memoryview) -> Tensor:
    raw = torch.tensor(np.frombuffer(data, np.uint8), device="cpu")
    return _from_bytes(raw, dtype, shape).detach()  # so that autograd does not take it for a view


def _same_tensor(a: Tensor, b: Tensor) -> bool:
    if (a.dtype, a.shape, a.layout) != (b.dtype, b.shape, b.layout):
        return False
    if a.is_sparse:
        a, b = a.coalesce(), b.coalesce()
        return torch.equal(a.indices(), b.indices()) and _same_tensor(a.values(), b.values())
    return bool(((a == b) | ((a != a) & (b != b))).all())
