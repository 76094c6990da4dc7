"""Describes one tensor of a model without its values."""

from typing import Literal

import torch
from msgspec import Struct

from paceline.errors import UsageError

Kind = Literal["parameter", "buffer", "counter", "table", "examples"]


class Entry(Struct, frozen=True, array_like=True):
    """One tensor of a model without its values: enough for a server or a peer to allocate it."""

    name: str
    kind: Kind
    """A counter is a buffer whose increments add up, as BatchNorm's count of batches does."""
    dtype: str
    shape: tuple[int, ...]

    @property
    def torch_dtype(self) -> torch.dtype:
        """The dtype that `dtype` names."""
        return dtype_named(self.dtype)

    @property
    def nbytes(self) -> int:
        """The size of its values, when dense."""
        return torch.Size(self.shape).numel() * self.torch_dtype.itemsize

    def fits(self, tensor: object) -> bool:
        """Whether that is a tensor of this shape and dtype."""
        return isinstance(tensor, torch.Tensor) and tensor.shape == self.shape and tensor.dtype == self.torch_dtype


def dtype_name(dtype: torch.dtype) -> str:
    """A dtype as messages spell it, such as "float32"."""
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    """The dtype that `dtype_name` gave this name. Raises UsageError for any other name."""
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"{name!r} is not a dtype of this PyTorch. Install the same version everywhere.")
    return dtype
