"""Sums a tensor over ranks while it travels compressed. Every rank ends with the same bits.

Lossy codes are tensors of a fixed size that stay on their device, and the host reads none of their values.
"""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor
from torch.nn.functional import pad

from paceline.collective.group import Collective
from paceline.tensors.compression import Compressor, pack, unpack
from paceline.tensors.quantization import as_bytes, decode, encode, from_bytes


def compressed_sum(
    collective: Collective, compressor: Compressor, key: Hashable, flat: Tensor, is_wanted: Callable[[], bool]
) -> None:
    """Sums `flat` in place, with the residual kept under `key`. Under NCCL it is whole after `collective.finish`."""
    total, left_out = sum_and_residual(
        collective, compressor, compressor.with_residual(key, flat), flat.dtype, is_wanted
    )
    if left_out is not None:
        compressor.residuals.propose(key, left_out)
    flat.copy_(total)


def sum_and_residual(
    collective: Collective, compressor: Compressor, own: Tensor, dtype: torch.dtype, is_wanted: Callable[[], bool]
) -> tuple[Tensor, Tensor | None]:
    """The sum of all ranks' flat `own`, which stands for values of `dtype`, and what this rank has left out of it."""
    if compressor.method == "zstd" or not len(own):
        return _lossless_sum(collective, own.to(dtype), is_wanted), None
    # A sum of sparse terms is not sparse. And two ranks send no more this way, in one round trip.
    adds_all = compressor.method == "topk" or collective.size <= 2
    return (_gathered_sum if adds_all else _sum_in_parts)(collective, compressor, own, dtype, is_wanted)


def _gathered_sum(
    collective: Collective, compressor: Compressor, own: Tensor, dtype: torch.dtype, is_wanted: Callable[[], bool]
) -> tuple[Tensor, Tensor | None]:
    """Each rank gets every term, and adds them all itself."""
    method, count = compressor.method, len(own)
    parts = encode(method, own[None], compressor.kept_of(count))
    total, left_out = torch.zeros_like(own), None
    for rank, row in enumerate(collective.gather_rows(as_bytes(parts)[0], is_wanted)):
        term = decode(method, from_bytes(row[None], parts), dtype, count)[0]
        total += term
        if rank == collective.rank and compressor.has_residuals:
            left_out = own - term
    return total, left_out


def _sum_in_parts(
    collective: Collective, compressor: Compressor, own: Tensor, dtype: torch.dtype, is_wanted: Callable[[], bool]
) -> tuple[Tensor, Tensor | None]:
    """Each rank sums one part and sends that to all, so its traffic does not grow with their number."""
    method = compressor.method
    rows = pad(own, (0, -len(own) % collective.size)).view(collective.size, -1)
    parts, width = encode(method, rows), rows.shape[1]
    terms = from_bytes(collective.exchange_rows(as_bytes(parts), is_wanted), parts)
    part = decode(method, terms, dtype, width).sum(0, keepdim=True)
    sums = collective.gather_rows(as_bytes(encode(method, part))[0], is_wanted)
    total = decode(method, from_bytes(sums, parts), dtype, width)
    if not compressor.has_residuals:
        return total.flatten()[: len(own)], None
    # The loss in the sum of its part joins the rank's own, so a residual has one shape for any number of ranks.
    left_out = rows - decode(method, parts, dtype, width)
    left_out[collective.rank] += part[0] - total[collective.rank]
    return total.flatten()[: len(own)], left_out.flatten()[: len(own)]


def _lossless_sum(collective: Collective, own: Tensor, is_wanted: Callable[[], bool]) -> Tensor:
    """As `_sum_in_parts`, through the CPU, where zstd runs."""
    parts = own.tensor_split(collective.size)
    shape = parts[collective.rank].shape
    total = torch.zeros(shape, dtype=torch.promote_types(own.dtype, torch.float32))
    for data in collective.all_to_all([pack(part, "zstd") for part in parts], is_wanted):
        total += unpack(data, own.dtype, shape)
    sums = collective.gather(pack(total.to(own.dtype), "zstd"), is_wanted)
    return torch.cat([unpack(data, own.dtype, part.shape) for part, data in zip(parts, sums, strict=True)])
