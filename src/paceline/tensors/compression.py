"""Makes tensors smaller for the wire: without loss, or with a residual that keeps what was left out."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import zstandard
from torch import Tensor
from torch.nn.functional import pad

from paceline.errors import UsageError
from paceline.tensors import rules, tree

_BLOCK = 256
_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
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
    """Compresses one worker's gradients, and holds their residuals.

    With error feedback (Seide et al., 2014): what int8 or topk leaves out is added to the next gradient.
    """

    def __init__(self, compression: str) -> None:
        self.method, _, share = compression.partition("=")
        self._share = float(share or 1)
        self._residuals: dict[Hashable, Tensor] = {}
        self._pending: dict[Hashable, Tensor] = {}
        self._counts: dict[Hashable, int] = {}

    def share_out(self, gradients: Mapping[Hashable, Tensor]) -> None:
        """For topk, decides how many elements each gradient keeps, by taking the largest among them all.

        The same fraction of each would starve small layers with large gradients.
        """
        dense = {key: g for key, g in gradients.items() if g.is_floating_point() and not g.is_sparse}
        if self.method == "topk" and dense:
            sizes = [self._with_residual(key, gradient).abs().float() for key, gradient in dense.items()]
            chosen = torch.cat(sizes).topk(math.ceil(sum(map(len, sizes)) * self._share), sorted=False).indices
            stops = torch.tensor([len(size) for size in sizes], device=chosen.device).cumsum(0)
            counts = torch.bucketize(chosen, stops, right=True).bincount(minlength=len(sizes))
            self._counts = dict(zip(dense, counts.tolist(), strict=True))

    def pack(self, key: Hashable, tensor: Tensor, exact: bool = False) -> bytes:
        """Compresses a tensor, with the residual kept under `key`. With `exact`, as for a buffer, nothing is lost."""
        method = self.method
        if method != "zstd" and (exact or not tensor.is_floating_point() or (method == "topk" and tensor.is_sparse)):
            method = ""
        if tensor.is_sparse or method not in ("int8", "topk"):  # A sparse gradient has other rows each time.
            return pack(tensor, method)
        total = self._with_residual(key, tensor)
        parts = _encode(method, total, self._counts.pop(key, math.ceil(len(total) * self._share)))
        self._pending[key] = total - _decode(method, parts, total.dtype, len(total))
        return tree.dumps((method, None, parts))

    def settle(self, applied: bool) -> None:
        """Keeps the new residuals if the gradient was applied. If not, its examples come again or are skipped."""
        if applied:
            self._residuals |= self._pending
        self._pending = {}

    def forget(self) -> None:
        """Drops every residual."""
        self._residuals, self._pending = {}, {}

    def _with_residual(self, key: Hashable, tensor: Tensor) -> Tensor:
        total = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32)).flatten()
        residual = self._residuals.get(key)
        return total + residual if residual is not None and residual.shape == total.shape else total


def pack(tensor: Tensor, method: str) -> bytes:
    """Compresses a tensor by `method`, with no residual. An empty `method` compresses nothing."""
    values, where = tensor.detach(), None
    if tensor.is_sparse:
        indices = tensor.indices()
        values, where = tensor.values(), (*indices.shape, _encode("zstd" if method else "", indices.flatten()))
    return tree.dumps((method, where, _encode(method, values.flatten())))


def unpack(data: bytes, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """Undoes `pack`. The receiver gives the dtype and shape, so a message cannot choose how much is allocated."""
    message = tree.loads(data)
    try:
        method, where, parts = message
        if method not in ("", "zstd", "int8", "topk", *_HALVES):
            raise ValueError("its method is unknown")
        if where is None:
            return _decode(method, parts, dtype, math.prod(shape)).view(tuple(shape))
        dimensions, count, packed = where
        if not (0 < dimensions <= len(shape) and 0 <= count <= math.prod(shape[:dimensions])):
            raise ValueError(f"{count} elements do not fit the shape {list(shape)}")
        indices = _decode("zstd" if method else "", packed, torch.int64, dimensions * count).view(dimensions, count)
        values = _decode(method, parts, dtype, count * math.prod(shape[dimensions:]))
        return rules.sparse(indices, values.view(count, *shape[dimensions:]), shape, checked=True)
    except _MALFORMED as error:
        raise UsageError(f"A compressed tensor is not what its receiver expects: {error}.") from None


def _encode(method: str, flat: Tensor, keep: int = 0) -> tuple[Any, ...]:
    if not method or not len(flat):
        return (flat,)
    if method == "zstd":
        # Exponents compress well and low bits hardly at all, so like bytes go together.
        planes = tree.packed(flat).view(torch.uint8).numpy().reshape(len(flat), -1).T
        return (zstandard.compress(np.ascontiguousarray(planes).data, 1),)
    flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
    if method == "topk":
        indices = flat.abs().topk(keep, sorted=False).indices
        return indices.to(torch.int32 if len(flat) < 2**31 else torch.int64), flat[indices]
    if method == "int8":
        blocks = pad(flat, (0, -len(flat) % _BLOCK)).view(-1, _BLOCK)
        scales = blocks.abs().amax(1, keepdim=True) / 127
        levels = (blocks / scales.where(scales > 0, 1)).round_().clamp_(-127, 127)
        return levels.to(torch.int8).flatten()[: len(flat)], scales
    # A power of two brings the largest element near 2**14, so that none overflows and few vanish.
    shift = max(math.frexp(float(flat.abs().max()))[1] - 14, -126)
    return (flat * 2.0**-shift).to(_HALVES[method]), shift


def _decode(method: str, parts: Sequence[Any], dtype: torch.dtype, count: int) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32)
    flat: Tensor
    if not method or not count:
        flat = parts[0]
    elif method == "zstd":
        if zstandard.frame_content_size(parts[0]) != count * dtype.itemsize:
            raise ValueError("its size differs")
        planes = np.frombuffer(zstandard.decompress(parts[0]), np.uint8).reshape(-1, count)
        flat = torch.from_numpy(np.stack(list(planes), axis=1).ravel()).view(dtype)
    elif method == "topk":
        flat = parts[1].new_zeros(count, dtype=wide).index_put_((parts[0].long(),), parts[1].to(wide))
    elif method == "int8":
        flat = (pad(parts[0], (0, -count % _BLOCK)).view(-1, _BLOCK) * parts[1]).flatten()[:count]
        flat = flat.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    else:
        flat = parts[0].to(wide) * 2.0 ** parts[1]
        # Rounding up may pass the largest number that there is.
        flat = flat.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).where(parts[0].isfinite(), flat)
    return flat.to(dtype).view(count)
