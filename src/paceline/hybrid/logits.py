"""Cross-entropy and arg-max of logits that no worker has whole, from three numbers for each example."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from paceline.errors import UsageError

_ABOUT_SHAPE = {"size", "dim", "ndimension", "numel", "is_floating_point", "is_complex", "__len__", "__hash__"}


class LogitsAreSplit(UsageError):
    """A function needs logits that were not gathered. Paceline catches it, and gathers them in the next pass."""


@dataclass
class Sums:
    """For each example: the log of the sum of exponentials, the target's logit, and the mean logit."""

    total: Tensor
    picked: Tensor
    mean: Tensor


class SplitTensor(Tensor):
    """Has a tensor's shape and none of its values. Every function that is called on it goes to `handle`."""

    placeholder: Tensor

    @classmethod
    def like(cls, placeholder: Tensor) -> Self:
        """A tensor of this class with the shape, dtype and device of `placeholder`."""
        made = placeholder.as_subclass(cls)
        made.placeholder = placeholder
        return made

    def handle(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Computes a torch function that has this tensor among its arguments."""
        raise NotImplementedError

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<split tensor of shape {list(self.shape)}>"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [item for arg in (*args, *kwargs.values()) for item in (arg if type(arg) in (list, tuple) else [arg])]
        first = next(item for item in given if isinstance(item, SplitTensor))
        if function.__name__ in _ABOUT_SHAPE or function.__name__ == "__get__":
            answer = function(first.placeholder, *args[1:], **kwargs)
            if not isinstance(answer, Tensor):
                return answer
        return first.handle(function, args, kwargs)


class LogitSummary(SplitTensor):
    """What is left of split logits after their pass: the arg-max, and the cross-entropy for known targets."""

    top: Tensor
    known: tuple[Tensor, Sums] | None

    @classmethod
    def of(
        cls, shape: tuple[int, ...], dtype: torch.dtype, top: Tensor, known: tuple[Tensor, Sums] | None = None
    ) -> "LogitSummary":
        """From the arg-max `top`, and the targets with their sums if those are `known`."""
        summary = cls.like(top.new_zeros((), dtype=dtype).expand(shape))
        summary.top, summary.known = top, known
        return summary

    def handle(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = function.__name__
        if name in ("detach", "float", "contiguous", "clone"):
            return self
        if name in ("cpu", "cuda"):
            return LogitSummary.of(self.shape, self.dtype, function(self.top))
        if name == "argmax" and (keep := over_classes(self, *args[1:], **kwargs)) is not None:
            return self.top.unsqueeze(-1) if keep else self.top
        if name == "cat" and all(isinstance(part, LogitSummary) for part in args[0]) and len(args) == 1 and not kwargs:
            top = torch.cat([part.top for part in args[0]])
            return LogitSummary.of((*top.shape, self.shape[-1]), self.dtype, top)
        if name == "cross_entropy" and self.known and is_plain_cross_entropy(*args, **kwargs):
            targets, sums = self.known
            if torch.equal(targets, args[1]):
                return cross_entropy(sums, *args[1:], **kwargs)
        raise LogitsAreSplit(
            f"These logits stayed split across workers, so only their shape and argmax are known, and `{name}` needs "
            "more. Do this inside the loss or a metric, or use `predict`, which gathers them."
        )


def over_classes(logits: Tensor, dim: Any = None, keepdim: bool = False, axis: Any = None) -> bool | None:
    """`keepdim` of a reduction over the last axis; None for any other."""
    dim = axis if dim is None else dim
    return keepdim if isinstance(dim, int) and dim in (-1, logits.dim() - 1) else None


def is_plain_cross_entropy(logits: Tensor, target: Tensor, weight: Tensor | None = None, **options: Any) -> bool:
    """Whether `cross_entropy` here can stand in for torch's with these arguments."""
    is_by_class = logits.dim() == 2 and target.shape == logits.shape[:1] and target.dtype == torch.int64
    is_current = options.get("size_average") is None and options.get("reduce") is None
    return is_by_class and is_current and (weight is None or not options.get("label_smoothing"))


def cross_entropy(
    sums: Sums,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **deprecated: None,
) -> Tensor:
    """As torch.nn.functional.cross_entropy: total - (1 - smoothing) * picked - smoothing * mean."""
    counts = target != ignore_index
    losses = sums.total - (sums.picked.lerp(sums.mean, label_smoothing) if label_smoothing else sums.picked)
    shares = counts if weight is None else weight[target * counts] * counts
    losses = losses.where(counts, 0) * shares
    return losses if reduction == "none" else losses.sum() / (shares.sum() if reduction == "mean" else 1)
