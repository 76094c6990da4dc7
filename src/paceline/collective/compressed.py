"""Sums a tensor over ranks while it travels compressed. Every rank ends with the same bits."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from paceline.collective.group import Collective
from paceline.tensors.compression import Compressor, unpack


def compressed_sum(
    collective: Collective, compressor: Compressor, key: Hashable, flat: Tensor, is_wanted: Callable[[], bool]
) -> None:
    """Sums `flat` in place. Each rank sums one part and sends that to all, so its traffic does not grow with them."""
    if compressor.method == "topk":  # The sum of sparse terms is not sparse, so each rank adds them all itself.
        flat.copy_(_total(collective.gather(compressor.pack(key, flat), is_wanted), flat))
        return
    parts = flat.tensor_split(collective.size)
    packed = [compressor.pack((key, collective.size, rank), part) for rank, part in enumerate(parts)]
    total = _total(collective.all_to_all(packed, is_wanted), parts[collective.rank]).to(flat.dtype)
    sums = collective.gather(compressor.pack((key, collective.size, collective.rank, "sum"), total), is_wanted)
    for part, data in zip(parts, sums, strict=True):
        part.copy_(unpack(data, part.dtype, part.shape))


def _total(terms: list[bytes], like: Tensor) -> Tensor:
    total = torch.zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))
    for data in terms:
        total += unpack(data, like.dtype, like.shape)
    return total
