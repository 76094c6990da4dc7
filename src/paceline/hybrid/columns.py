"""The output of a layer that is split by columns, left where it was computed for as long as possible.

To the script it is this worker's examples with all columns. In memory it is the group's examples with
this worker's columns. Pointwise functions, a layer split by rows, cross-entropy and arg-max work on
that as it is; any other function first exchanges it for the whole rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from paceline.data.nesting import map_leaves
from paceline.errors import UsageError
from paceline.hybrid import logits
from paceline.hybrid.compiled import never_trace
from paceline.hybrid.exchanges import Peers, starts

_ARITHMETIC = "add sub mul div truediv pow neg"
_POINTWISE = {
    *f"{_ARITHMETIC} relu relu6 leaky_relu elu selu gelu silu mish softplus hardswish hardtanh tanh sigmoid".split(),
    *["erf", "exp", "square", "clamp", "dropout"],
    *["to", "float", "bfloat16", "half", "double", "contiguous", "clone", "detach"],
    *(f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r")),
}
_RESHAPING = {"view", "reshape", "flatten", "squeeze"}


@dataclass
class LocalColumns:
    """The values behind a `Columns`: `block` has the whole group's rows and this worker's columns."""

    peers: Peers
    block: Tensor
    counts: list[int]
    """Each peer's rows."""
    columns: list[int]
    rows: Tensor
    """For each of the script's rows, its number among this worker's."""
    is_whole: bool = True
    """No row was left out, so `rows` only gives a shape. All peers agree on it."""


@never_trace
class Columns(logits.SplitTensor):
    """What a layer that is split by columns returns: it has the whole output's shape, and gathers when it must."""

    local: LocalColumns
    gathered: Tensor | None

    @classmethod
    def of(cls, local: LocalColumns) -> "Columns":
        """Wraps this worker's columns."""
        made = cls.like(_Placeholder.apply(local.block, (*local.rows.shape, sum(local.columns))))
        made.local = local
        made.gathered = None
        return made

    def whole(self) -> Tensor:
        """This worker's rows with all columns. The first call is a collective operation."""
        if self.gathered is None:
            local = self.local
            with torch.enable_grad():  # The result is kept for later callers too.
                own = local.peers.to_rows(local.block, local.counts, local.columns)
                self.gathered = own.view(self.shape) if local.is_whole else own[local.rows]
        return self.gathered

    def summary(self, targets: Any = None) -> logits.LogitSummary:
        """The arg-max, and the cross-entropy for `targets`, without gathering. All peers give targets, or none does."""
        known = None
        if isinstance(targets, Tensor) and logits.is_plain_cross_entropy(self, targets):
            known = targets, self._sums(targets)
        return logits.LogitSummary.of(self.shape, self.dtype, self._top()[1], known)

    def handle(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = function.__name__
        local = self.local
        # A mask for the whole group's rows would depend on which slices run together.
        draws = name == "dropout" and kwargs.get("training", True) and kwargs.get("p", 1) > 0
        if name in _POINTWISE and not draws and self._are_aligned(*args, *kwargs.values()):
            blocks = [arg.local.block if isinstance(arg, Columns) else arg for arg in args]
            return Columns.of(replace(local, block=function(*blocks, **kwargs)))
        if self.gathered is None and args and args[0] is self:
            if name in _RESHAPING:
                shape = function(self.placeholder, *args[1:], **kwargs).shape
                if shape[-1] == self.size(-1):
                    return Columns.of(replace(local, rows=local.rows.reshape(shape[:-1])))
            if name == "__getitem__" and (index := _of_rows(args[1], self.dim())) is not None:
                return Columns.of(replace(local, rows=local.rows[index], is_whole=False))
            if name == "cross_entropy" and logits.is_plain_cross_entropy(*args, **kwargs):
                return logits.cross_entropy(self._sums(args[1], kwargs.get("ignore_index", -100)), *args[1:], **kwargs)
            if name in ("argmax", "max") and (keep := logits.over_classes(self, *args[1:], **kwargs)) is not None:
                needs_gradient = name == "max" and local.block.requires_grad and torch.is_grad_enabled()
                if not needs_gradient:
                    value, index = (part.unsqueeze(-1) if keep else part for part in self._top())
                    return index if name == "argmax" else torch.return_types.max((value, index))
        return function(*gathered(args), **gathered(kwargs))

    def _are_aligned(self, *arguments: Any) -> bool:
        def fits(other: Tensor) -> bool:
            if not isinstance(other, Columns) or other.gathered is not None:
                return False
            ours, theirs = self.local, other.local
            same_rows = other is self or (ours.is_whole and theirs.is_whole and other.dim() == self.dim())
            return same_rows and (ours.counts, ours.columns) == (theirs.counts, theirs.columns)

        return all(fits(argument) for argument in arguments if isinstance(argument, Tensor))

    def _sums(self, targets: Tensor, ignored: int | None = None) -> logits.Sums:
        peers, counts, rows = self.local.peers, self.local.counts, self.local.rows
        block = self.local.block
        classes = self.size(-1)
        block = block.to(torch.promote_types(block.dtype, torch.float32))
        if (
            ignored is not None
            and (wrong := targets[(targets != ignored) & ((targets < 0) | (targets >= classes))]).numel()
        ):
            raise IndexError(f"Target {int(wrong[0])} is out of bounds.")
        all_targets = peers.gather(targets.new_full((counts[peers.part],), -1).index_put((rows,), targets), counts)
        offsets = all_targets - starts(self.local.columns)[peers.part]
        is_here = (offsets >= 0) & (offsets < block.size(1))
        picked = block.gather(1, (offsets * is_here).unsqueeze(1)).squeeze(1).where(is_here, 0)
        parts = peers.scatter_rows(torch.stack([block.logsumexp(1), picked, block.sum(1)], 1), counts)[:, rows]
        return logits.Sums(parts[..., 0].logsumexp(0), parts[..., 1].sum(0), parts[..., 2].sum(0) / classes)

    @torch.no_grad()
    def _top(self) -> tuple[Tensor, Tensor]:
        local = self.local
        value, index = local.block.max(1)
        index += starts(local.columns)[local.peers.part]
        parts = local.peers.scatter_rows(torch.stack([value.double(), index.double()], 1), local.counts)
        best, part = parts[..., 0].max(0)
        top = parts[..., 1].gather(0, part.unsqueeze(0))[0]
        return best.to(self.dtype)[local.rows], top.long()[local.rows]


def gathered(value: Any) -> Any:
    """`value`, with each `Columns` in it replaced by a whole tensor."""
    return map_leaves(lambda leaf: leaf.whole() if isinstance(leaf, Columns) else leaf, value)


def local_columns(tensor: Tensor) -> LocalColumns | None:
    """This worker's columns of a `Columns` that has not been gathered; None for any other tensor."""
    return tensor.local if isinstance(tensor, Columns) and tensor.gathered is None else None


def _of_rows(index: Any, dimensions: int) -> tuple[Any, ...] | None:
    """An index that picks rows, each at most once, and keeps all columns; without its part for those."""
    items = index if isinstance(index, tuple) else (index,)
    if not all(item is Ellipsis or type(item) in (int, slice) for item in items):
        return None
    if Ellipsis not in items and len(items) < dimensions:
        return items
    return items[:-1] if items[-1] == slice(None) else None


class _Placeholder(torch.autograd.Function):
    """Only code that gets around `__torch_function__` can send a gradient here."""

    @staticmethod
    def forward(context: Any, block: Tensor, shape: tuple[int, ...]) -> Tensor:
        return block.new_zeros(()).expand(shape)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> None:
        raise UsageError(
            "The output of a split layer went straight into a custom autograd Function or a backward hook, which "
            "cannot see its values. Leave that layer out of `split`, or pass x.narrow(0, 0, len(x)) in place of x."
        )
