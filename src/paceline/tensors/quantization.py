"""The lossy codecs. They work on the rows of a matrix, on its own device, and never read a value on the host.

What `encode` gives has shapes and dtypes that depend only on the matrix's, so ranks need not tell each other sizes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_INTEGERS = {"int8": (256, 127), "int4": (128, 7)}
"""The values that share a scale, and the highest level."""
LOSSY = (*_HALVES, *_INTEGERS, "topk")
WITH_RESIDUAL = (*_INTEGERS, "topk")


def encode(method: str, rows: Tensor, keep: int = 0) -> tuple[Tensor, Tensor]:
    """Two matrices with a row for each of `rows`, which are not empty. topk keeps `keep` values of each."""
    rows, count = rows.to(torch.promote_types(rows.dtype, torch.float32)), rows.shape[1]
    if method == "topk":
        indices = rows.abs().topk(keep, sorted=False).indices
        return indices.to(torch.int32 if count < 2**31 else torch.int64), rows.gather(1, indices)
    if method in _HALVES:
        # A power of two brings the largest element near 2**14, so that none overflows and few vanish.
        shifts = (rows.abs().amax(1, keepdim=True).frexp().exponent - 14).clamp_(min=-126)
        scales = shifts.to(rows.dtype).exp2_()
        return (rows / scales).to(_HALVES[method]), scales
    size, highest = _INTEGERS[method]
    blocks = _blocks(rows, size)
    scales = blocks.abs().amax(2, keepdim=True) / highest
    levels = (blocks / scales.where(scales > 0, 1)).round_().clamp_(-highest, highest).to(torch.int8).flatten(1)
    if method == "int4":
        pairs = (levels[:, : count + count % 2] + 8).view(torch.uint8).unflatten(1, (-1, 2))
        return pairs[..., 0] | pairs[..., 1] << 4, scales.flatten(1)
    return levels[:, :count], scales.flatten(1)


def decode(method: str, parts: Sequence[Tensor], dtype: torch.dtype, count: int) -> Tensor:
    """Rows of `count` values that `dtype` can hold, in float32 or wider. A row that was not finite is not now."""
    wide, largest = torch.promote_types(dtype, torch.float32), torch.finfo(dtype).max
    if method == "topk":
        indices, values = parts
        return values.new_zeros(len(values), count, dtype=wide).scatter_(1, indices.long(), values.to(wide))
    values, scales = parts
    if method in _HALVES:
        rows = values.to(wide) * scales
        return rows.clamp(-largest, largest).where(values.isfinite(), rows)  # Rounding up may pass the largest.
    if method == "int4":
        values = torch.stack([values & 15, values >> 4], 2).flatten(1).view(torch.int8) - 8
    blocks, scales = _blocks(values, _INTEGERS[method][0]), scales.unsqueeze(2)
    return (blocks * scales.where(scales.isfinite(), torch.nan)).flatten(1)[:, :count].clamp(-largest, largest)


def as_bytes(parts: Sequence[Tensor]) -> Tensor:
    """What `encode` gave, as one matrix of bytes."""
    return torch.cat(
        [part.flatten().view(torch.uint8).view(len(part), part.shape[1] * part.itemsize) for part in parts], 1
    )


def from_bytes(rows: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Undoes `as_bytes`, for any number of rows that were encoded as those behind `like` were."""
    columns = rows.split([part.shape[1] * part.itemsize for part in like], 1)
    # The copy aligns the bytes for their dtype.
    return [
        some.flatten().clone().view(part.dtype).view(len(rows), part.shape[1])
        for some, part in zip(columns, like, strict=True)
    ]


def _blocks(rows: Tensor, size: int) -> Tensor:
    return pad(rows, (0, -rows.shape[1] % size)).reshape(len(rows), -1, size)
