"""The arithmetic of an update, apart from how its terms travel.

A term is a worker's mean with its share of the whole weight. Scaling before adding gives the same
as adding sums and dividing once, and cannot overflow in half precision.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from paceline.tensors.readings import Readings
from paceline.tensors.row_sums import sum_sparse

Term = tuple[Tensor, float]
BufferTerm = tuple[Tensor | None, float]
"""None stands for the buffer as it was, from a worker that did not change it."""
NEGLIGIBLE = 2.0**-40
"""The weight of a gradient that only other workers' losses gave rise to. It is a sum divided by this."""
_LONGEST_DOT = 1 << 17
"""In a longer sum of float32 squares, the small ones get lost."""
_LONGEST_ROUGH_DOT = 1 << 22
_HALF = (torch.float16, torch.bfloat16)
_FULL = (torch.float32, torch.float64)


def combine_gradients(terms: Sequence[Term], by_row: bool = False, out: Tensor | None = None) -> Tensor:
    """g = sum(share_i * g_i). With `by_row`, a sparse row is averaged over the terms that have it."""
    if all(gradient.is_sparse for gradient, _ in terms):
        if all(g.is_cpu and g.dtype in _FULL and g.sparse_dim() == g.dense_dim() == 1 for g, _ in terms):
            total = sparse(*sum_sparse([(g.coalesce(), share) for g, share in terms]), terms[0][0].shape)
        else:
            total = _sparse_sum([gradient * share for gradient, share in terms])
        if by_row:
            row_shares = [
                _with_values(g, torch.full(g.indices().shape[1:], share, dtype=torch.float64)) for g, share in terms
            ]
            shares = _sparse_sum(row_shares).values().view(-1, *[1] * total.dense_dim())
            total.values().div_(shares.where(shares > NEGLIGIBLE * 1024, 1).to(total.dtype))
        return total
    (first, share), *rest = sorted(terms, key=lambda term: term[0].is_sparse)
    if first.dtype in _HALF:
        return combine_gradients([(gradient.float(), share) for gradient, share in terms]).to(first.dtype)
    total = torch.mul(first, share, out=out)
    for gradient, share in rest:
        total.add_(gradient, alpha=share)
    return total


def merge_buffer(value: Tensor, terms: Sequence[BufferTerm], is_counter: bool) -> None:
    """Sets `value` to the weighted mean of the workers' values, if it holds floats.

    An integer buffer takes the value of the first term, which is of the first slice, and a counter adds its increment.
    """
    if len(terms) > 1 and (value.is_floating_point() or value.is_complex()):
        total = sum(share for _, share in terms)
        filled = [(value.cpu() if buffer is None else buffer, share / total) for buffer, share in terms]
        value.copy_(combine_gradients(filled))
    elif (first := terms[0][0]) is not None:
        value.add_(first.to(value.device)) if is_counter else value.copy_(first)


def squared_norm(tensors: Iterable[Tensor]) -> float:
    """The sum of all squares, which is finite exactly when every element is. Sparse tensors must be coalesced."""
    return ask_squared_norm(list(tensors), Readings())()


def ask_squared_norm(tensors: list[Tensor], readings: Readings, is_rough: bool = False) -> Callable[[], float]:
    """As `squared_norm`, but it only starts the work. Call the result before the tensors change.

    If it `is_rough`, the tensors are not needed again. The norm may then be 0.1% off, and infinite above 1e19.
    """
    values = [tensor.values() if tensor.is_sparse else tensor for tensor in tensors]
    parts, elsewhere = [], []
    longest = _LONGEST_ROUGH_DOT if is_rough else _LONGEST_DOT
    for tensor in values:
        if tensor.is_cpu and tensor.dtype in _FULL and tensor.is_contiguous():
            flat = tensor if tensor.ndim == 1 else tensor.ravel()
            for part in flat.split(longest) if flat.numel() > longest else [flat]:
                parts.append(part.dot(part))  # On a CPU this is quicker than any norm.
        else:
            elsewhere.append(tensor)
    reading, norms = readings.add(parts), readings.add(_norms(elsewhere) if elsewhere else ())

    values = [] if is_rough else values

    def squares() -> float:
        total = sum(reading.get(), 0.0) + sum(norm * norm for norm in norms.get())
        if math.isinf(total) and values:  # The squares may have overflowed where the elements did not.
            total = sum(float(tensor.abs().double().square().sum()) for tensor in values)
        return total

    return squares


def _norms(tensors: list[Tensor]) -> list[Tensor]:
    """Those in half precision are added up in float32, without a copy."""
    halves = [tensor for tensor in tensors if tensor.dtype in _HALF]
    others = [tensor for tensor in tensors if tensor.dtype not in _HALF]
    norms = list(torch._foreach_norm(halves, 2, dtype=torch.float32)) if halves else []  # noqa: SLF001
    return [*norms, torch.nn.utils.get_total_norm(others)] if others else norms


def scaled(gradients: dict[int, Tensor], scale: float) -> dict[int, Tensor]:
    """Multiplies them in place, on a GPU with few kernels."""
    if scale != 1 and gradients:
        torch._foreach_mul_(list(gradients.values()), scale)
    return gradients


def as_real(tensor: Tensor) -> Tensor:
    """A view in which each complex number is two real ones."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def sparse(indices: Tensor, values: Tensor, shape: Sequence[int], checked: bool = False) -> Tensor:
    """A coalesced sparse tensor. Indices from another process have to be `checked`.

    The gradient of a table with open ids has no rows by its shape, since no shape could hold 2**64. Only its
    `indices` and `values` may be used.
    """
    return torch.sparse_coo_tensor(indices, values, tuple(shape), check_invariants=checked, is_coalesced=True)


def _with_values(gradient: Tensor, values: Tensor) -> Tensor:
    return sparse(gradient.indices(), values, gradient.shape[: gradient.sparse_dim()])


def _sparse_sum(tensors: list[Tensor]) -> Tensor:
    tensors = [tensor.coalesce() for tensor in tensors]
    indices = torch.cat([t.indices() for t in tensors], dim=1)
    values = torch.cat([t.values() for t in tensors])
    return torch.sparse_coo_tensor(indices, values, tensors[0].shape, check_invariants=False).coalesce()
