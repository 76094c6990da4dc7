"""A checkpoint's tensor that stays in its pieces until it is used, for a model that is larger than memory."""

import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.checkpoint.pieces import Bounds, Box
from paceline.storage.folder import attempt
from paceline.tensors import codec

Stored = tuple[Bounds, Callable[[], Tensor]]
"""A piece's box, and what reads its values."""
_PROPERTIES = ("shape", "dtype", "ndim", "nbytes", "layout", "is_sparse", "requires_grad")
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.dim, Tensor.size, Tensor.numel, Tensor.element_size, Tensor.is_floating_point, Tensor.__len__),
}


class LazyTensor(Tensor):
    """It has a shape and a dtype. Any other use reads a plain tensor and keeps none, so it cannot be written to.

    Indexing by slices reads only the pieces that they touch.
    """

    _pieces: list[Stored]

    @classmethod
    def of(cls, shape: Sequence[int], dtype: torch.dtype, pieces: list[Stored]) -> "LazyTensor":
        """The pieces must make up the whole."""
        lazy = torch.empty(tuple(shape), dtype=dtype, device="meta").as_subclass(cls)
        lazy._pieces = pieces  # noqa: SLF001
        return lazy

    def read(self, box: Box = ()) -> Tensor:
        """A plain tensor with the values in this box, whose slices have no steps."""
        slices = [*box, *[slice(None)] * (self.dim() - len(box))]
        wanted = [range(size)[part] for part, size in zip(slices, self.shape, strict=True)]
        values = torch.empty([len(axis) for axis in wanted], dtype=self.dtype, device="cpu")
        for bounds, read in self._pieces:
            shared = [(max(a, axis.start), min(b, axis.stop)) for (a, b), axis in zip(bounds, wanted, strict=True)]
            if all(a < b for a, b in shared):
                source = _within(shared, [start for start, _ in bounds])
                values[_within(shared, [axis.start for axis in wanted])] = read()[source]
        return values

    def mapped(self) -> Tensor:
        """A plain tensor to keep: the mapping of a deleted temporary file, whose pages the system can take back."""
        values, remedy = self.read(), "Free some space there, or set TMPDIR to a disk with room for the model."
        with attempt(f"join a tensor in {tempfile.gettempdir()}", remedy), tempfile.NamedTemporaryFile() as file:
            file.writelines(codec.chunks(values))
            file.flush()
            return torch.from_file(file.name, True, self.numel(), dtype=self.dtype, device="cpu").view(self.shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_VALUES:
            return super().__torch_function__(func, types, args, kwargs)
        if func is Tensor.detach:
            return args[0]
        if func is Tensor.__getitem__ and isinstance(args[0], cls) and _is_box(args[1]):
            return args[0].read(args[1])
        return func(*_plain(args), **{name: _plain(value) for name, value in (kwargs or {}).items()})


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.read() if isinstance(value, LazyTensor) else value


def _is_box(index: Any) -> bool:
    return type(index) is tuple and all(type(part) is slice and part.step in (None, 1) for part in index)


def _within(bounds: Bounds, origin: list[int]) -> Box:
    return tuple(slice(a - start, b - start) for (a, b), start in zip(bounds, origin, strict=True))
