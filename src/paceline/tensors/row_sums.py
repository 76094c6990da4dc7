"""Sums of rows by id on a CPU, through `embedding_bag`'s forward kernel, which prefetches.

PyTorch's own ways, the bag's backward pass and `coalesce`, take two to six times as long.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

Integers = NDArray[np.int64]


def sort(ids: Integers, is_stable: bool = True) -> tuple[Integers, Integers]:
    """The ids, sorted, and where each came from. Packing both into one key to sort beats `argsort`."""
    bits = len(ids).bit_length()
    if int(ids.view(np.uint64).max(initial=0)).bit_length() + bits > 63:
        order = ids.argsort(kind="stable" if is_stable else None)
        return ids[order], order
    keys = ids << bits | np.arange(len(ids))
    keys.sort()
    return keys >> bits, keys & ((1 << bits) - 1)


def first_occurrences(sorted_ids: Integers) -> NDArray[np.bool_]:
    """A mask that is true at the first of each run of equal ids."""
    is_first = np.ones(len(sorted_ids), dtype=np.bool_)
    np.not_equal(sorted_ids[1:], sorted_ids[:-1], out=is_first[1:])
    return is_first


def gather(rows: Tensor, ids: Tensor) -> Tensor:
    """`rows[ids]`, computed as bags of one id each."""
    return F.embedding_bag(ids, rows, torch.arange(len(ids)), mode="sum") if len(ids) else rows[:0].clone()


def gather_or_zeros(rows: Tensor, ids: Integers, is_valid: NDArray[np.bool_]) -> Tensor:
    """As `gather`. An id that is not valid makes an empty bag."""
    if not is_valid.any():
        return rows.new_zeros(len(ids), rows.shape[1])
    valid, offsets = ids[np.flatnonzero(is_valid)], is_valid.cumsum() - is_valid
    return F.embedding_bag(torch.from_numpy(valid), rows, torch.from_numpy(offsets), mode="sum")


def sum_sparse(terms: Sequence[tuple[Tensor, float]]) -> tuple[Tensor, Tensor]:
    """The indices and values of sum(share * gradient), for coalesced gradients of a matrix's rows."""
    ids, order = sort(np.concatenate([gradient.indices()[0].numpy() for gradient, _ in terms]))
    starts = np.flatnonzero(first_occurrences(ids))
    values = torch.cat([gradient.values() for gradient, _ in terms])
    shares = np.repeat([share for _, share in terms], [gradient.indices().shape[1] for gradient, _ in terms])
    weights = torch.from_numpy(shares[order]).to(values.dtype)
    sums = F.embedding_bag(
        torch.from_numpy(order), values, torch.from_numpy(starts), mode="sum", per_sample_weights=weights
    )
    return torch.from_numpy(ids[starts])[None], sums


@torch.compiler.disable  # type: ignore[untyped-decorator]
def bags(positions: Tensor, rows: Tensor, offsets: Tensor | None, **options: Any) -> Tensor:
    """`F.embedding_bag` for the modes "sum" and "mean", with a quicker backward pass for float32 on a CPU."""
    weights = options["per_sample_weights"]
    if rows.is_cpu and rows.dtype == torch.float32 and rows.requires_grad and not getattr(weights, "requires_grad", 0):
        pooled: Tensor = _Bags.apply(rows, positions, offsets, options)
        return pooled
    return F.embedding_bag(positions, rows, offsets, **options)


class _Bags(torch.autograd.Function):
    """`embedding_bag` whose backward pass is one too: a row's gradient sums those of the bags that it is in."""

    @staticmethod
    def forward(context: Any, rows: Tensor, positions: Tensor, offsets: Tensor | None, options: Any) -> Tensor:
        context.save_for_backward(positions, offsets, options["per_sample_weights"])
        context.rows, context.mode, context.padding = len(rows), options["mode"], options["padding_idx"]
        context.has_end = options["include_last_offset"]
        return F.embedding_bag(positions, rows.detach(), offsets, **options)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        positions, offsets, weights = context.saved_tensors
        flat, count = positions.numpy().ravel(), len(gradient)
        if offsets is None:
            sizes = np.full(count, positions.shape[1])
        else:
            sizes = np.diff(offsets.numpy() if context.has_end else np.append(offsets.numpy(), len(flat)))
        owners = np.repeat(np.arange(count), sizes)
        kept = np.arange(len(owners))
        if context.padding is not None:
            kept = kept[flat[kept] != context.padding]
        if context.mode == "mean":
            gradient = gradient / torch.from_numpy(np.bincount(owners[kept], minlength=count).clip(min=1))[:, None]
        sorted_ids, order = sort(flat[kept])
        kept = kept[order]
        uses = np.bincount(sorted_ids, minlength=context.rows)
        if not len(kept):
            return gradient.new_zeros(context.rows, gradient.shape[1]), None, None, None
        sums = F.embedding_bag(
            torch.from_numpy(owners[kept]),
            gradient.contiguous(),
            torch.from_numpy(uses.cumsum() - uses),
            mode="sum",
            per_sample_weights=None if weights is None else weights.reshape(-1)[torch.from_numpy(kept)],
        )
        return sums, None, None, None
