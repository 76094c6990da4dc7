"""Makes tensors smaller for the wire: without loss, or with a residual that keeps what was left out."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import zstandard
from torch import Tensor

from paceline.errors import UsageError
from paceline.tensors import quantization, rules, tree
from paceline.tensors.residuals import Residuals

_MOST_OPEN_VALUES = 1 << 30
"""In one worker's gradient for one server."""
_MALFORMED = (ValueError, TypeError, RuntimeError, LookupError, AttributeError, OverflowError, zstandard.ZstdError)
"""What decoding a malformed message may raise."""


@dataclass
class Traffic:
    """The bytes that a worker has sent, and what they would have been without compression."""

    sent: int = 0
    uncompressed: int = 0

    def add(self, sent: int, uncompressed: int | None = None) -> None:
        """Counts one message. Leave `uncompressed` out if it was not compressed."""
        self.sent += sent
        self.uncompressed += sent if uncompressed is None else uncompressed


def size_of(tensor: Tensor) -> int:
    """The bytes of a dense tensor, or of a coalesced sparse one's indices and values."""
    return tensor.indices().nbytes + tensor.values().nbytes if tensor.is_sparse else tensor.nbytes


class Compressor:
    """Compresses one worker's gradients. What int8, int4 or topk leaves out of one is added to the next."""

    def __init__(self, compression: str, residuals: Residuals | None = None) -> None:
        self.method, _, share = compression.partition("=")
        self.has_residuals = self.method in quantization.WITH_RESIDUAL
        self.residuals = residuals or Residuals()
        self.residuals.forget()  # They are an earlier compressor's.
        self._share = float(share or 1)
        self._counts: dict[Hashable, int] = {}

    def kept_of(self, count: int) -> int:
        """How many of so many elements topk keeps."""
        return math.ceil(count * self._share)

    def with_residual(self, key: Hashable, tensor: Tensor) -> Tensor:
        """What there is to send: flat, and in float32 or wider."""
        return self.residuals.added_to(key, tensor)

    def share_out(self, gradients: Mapping[Hashable, Tensor]) -> None:
        """For topk, decides how many elements each gradient keeps, by taking the largest among them all.

        The same fraction of each would starve small layers with large gradients.
        """
        dense = {key: g for key, g in gradients.items() if g.is_floating_point() and not g.is_sparse}
        if self.method == "topk" and dense:
            sizes = [self.with_residual(key, gradient).abs().float() for key, gradient in dense.items()]
            chosen = torch.cat(sizes).topk(self.kept_of(sum(map(len, sizes))), sorted=False).indices
            stops = torch.tensor([len(size) for size in sizes], device=chosen.device).cumsum(0)
            counts = torch.bucketize(chosen, stops, right=True).bincount(minlength=len(sizes))
            self._counts = dict(zip(dense, counts.tolist(), strict=True))

    def pack(self, key: Hashable, tensor: Tensor, exact: bool = False) -> bytes:
        """Compresses a tensor, with the residual kept under `key`. With `exact`, as for a buffer, nothing is lost."""
        method = self.method
        if method != "zstd" and (exact or not tensor.is_floating_point() or (method == "topk" and tensor.is_sparse)):
            method = ""
        if tensor.is_sparse or method not in quantization.WITH_RESIDUAL:  # A sparse gradient has other rows each time.
            return pack(tensor, method)
        total = self.with_residual(key, tensor)
        parts = _encode(method, total, self._counts.pop(key, self.kept_of(len(total))))
        self.residuals.propose(key, total - _decode(method, parts, total.dtype, len(total)))
        return tree.dumps((method, None, parts))

    def settle(self, applied: bool) -> None:
        """Keeps the new residuals if the gradient was applied."""
        self.residuals.settle(applied)

    def forget(self) -> None:
        """Drops the residuals, since their keys are about to mean other elements."""
        self.residuals.forget()


def pack(tensor: Tensor, method: str) -> bytes:
    """Compresses a tensor by `method`, with no residual. An empty `method` compresses nothing."""
    values, where = tensor.detach(), None
    if tensor.is_sparse:
        indices = tensor.indices()
        values, where = tensor.values(), (*indices.shape, _encode("zstd" if method else "", indices.flatten()))
    return tree.dumps((method, where, _encode(method, values.flatten())))


def unpack(data: bytes, dtype: torch.dtype, shape: Sequence[int], has_open_ids: bool = False) -> Tensor:
    """Undoes `pack`. The receiver gives the dtype and shape, so a message cannot choose how much is allocated."""
    message = tree.loads(data)
    try:
        method, where, parts = message
        if method not in ("", "zstd", *quantization.LOSSY):
            raise ValueError("its method is unknown")
        if where is None:
            return _decode(method, parts, dtype, math.prod(shape)).view(tuple(shape))
        dimensions, count, packed = where
        most = _MOST_OPEN_VALUES // math.prod(shape[1:]) if has_open_ids else math.prod(shape[:dimensions])
        if not (0 < dimensions <= (1 if has_open_ids else len(shape)) and 0 <= count <= most):
            raise ValueError(f"{count} elements do not fit the shape {list(shape)}")
        indices = _decode("zstd" if method else "", packed, torch.int64, dimensions * count).view(dimensions, count)
        values = _decode(method, parts, dtype, count * math.prod(shape[dimensions:]))
        return rules.sparse(indices, values.view(count, *shape[dimensions:]), shape, checked=not has_open_ids)
    except _MALFORMED as error:
        raise UsageError(f"A compressed tensor is not what its receiver expects: {error}.") from None


def _encode(method: str, flat: Tensor, keep: int = 0) -> tuple[Any, ...]:
    if not method or not len(flat):
        return (flat,)
    if method == "zstd":
        # Exponents compress well and low bits hardly at all, so like bytes go together.
        planes = tree.packed(flat).view(torch.uint8).numpy().reshape(len(flat), -1).T
        return (zstandard.compress(np.ascontiguousarray(planes).data, 1),)
    return tuple(part[0] for part in quantization.encode(method, flat[None], keep))


def _decode(method: str, parts: Sequence[Any], dtype: torch.dtype, count: int) -> Tensor:
    flat: Tensor
    if not method or not count:
        flat = parts[0]
    elif method == "zstd":
        if zstandard.frame_content_size(parts[0]) != count * dtype.itemsize:
            raise ValueError("its size differs")
        planes = np.frombuffer(zstandard.decompress(parts[0]), np.uint8).reshape(-1, count)
        flat = torch.from_numpy(np.stack(list(planes), axis=1).ravel()).view(dtype)
    elif any(part.ndim != 1 for part in parts):  # Others could broadcast to any size.
        raise ValueError("its parts are not flat")
    else:
        flat = quantization.decode(method, [part[None] for part in parts], dtype, count)
    return flat.to(dtype).view(count)
