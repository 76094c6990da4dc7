"""Gets a mean and its weight from a model's outputs, and checks that slices of a batch will add up."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from paceline.data import batch
from paceline.data.layout import terms_of
from paceline.errors import PacelineWarning, UsageError
from paceline.tensors.modes import own_generator

LossFunction = Callable[[Any, Any], Any]

_BY_TOKENS = """
    def token_loss(out, labels):
        return out.loss, (labels[:, 1:] != -100).sum()"""


def call_model(model: Callable[..., Any], inputs: Any) -> Any:
    """A tuple of inputs goes by position, and a mapping by keyword."""
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if type(inputs) in (tuple, list) and not _is_one_input(inputs) else model(inputs)


def _is_one_input(inputs: Any) -> bool:
    """A list of texts is one input. A DataLoader turns tuples of tensors into lists, and those are several."""
    return isinstance(inputs, list) and all(isinstance(item, str | bytes) for item in inputs)


def weighted_loss(
    loss: LossFunction | None, outputs: Any, inputs: Any, targets: Any, size: int
) -> tuple[Tensor, float]:
    """A batch's mean loss, and what it is a mean over."""
    result = loss(outputs, targets) if loss else _own_loss(outputs)
    if result is None:
        raise UsageError(
            "The Session has no `loss`, and the model's output is not a scalar, a (mean, weight) pair or something "
            "with a `loss`. Pass loss=..., or compute the loss yourself and call update(loss)."
        )
    if isinstance(result, tuple | list) and len(result) == 2:
        return scalar(result[0]), checked_weight(result[1])
    labels = inputs.get("labels") if loss is None and isinstance(inputs, Mapping) else None
    if isinstance(labels, Tensor) and bool((labels == -100).any()):
        raise UsageError(
            "The model's loss is a mean over the labels that are not -100, but slices would be weighted by their "
            f"examples. Pass the labels as targets too, and a `loss` that gives the weight:\n{_BY_TOKENS}"
        )
    return scalar(result), terms_of(inputs, targets, outputs, size)


def has_own_loss(outputs: Any) -> bool:
    """Whether the model gives its loss among its outputs, as Hugging Face models do."""
    return _own_loss(outputs) is not None


def _own_loss(outputs: Any) -> Any:
    if isinstance(outputs, Tensor):
        return outputs if outputs.dim() == 0 else None
    if type(outputs) in (tuple, list):
        is_pair = len(outputs) == 2 and all(getattr(item, "ndim", 0) == 0 and item is not None for item in outputs)
        return outputs if is_pair else None
    return outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)


def scalar(loss: object) -> Tensor:
    """Refuses anything but a tensor of one number."""
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        what = f"has shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"is a {type(loss).__name__}"
        raise UsageError(f"The loss {what}. It must be a tensor with one value: the mean over the batch.")
    return loss


def checked_weight(weight: Any) -> float:
    """Refuses a weight that is negative or not a finite number."""
    try:
        value = float(weight)
    except (TypeError, ValueError, RuntimeError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise UsageError(f"The loss's weight is {weight!r}. It must be one finite number, 0 or more.")
    return value


def warn_unless_additive(loss: LossFunction, outputs: Any, targets: Any, size: int, device: torch.device) -> bool:
    """Compares the loss of two uneven parts with that of the whole, and says whether it warned."""

    def part(start: int, stop: int) -> tuple[float, float]:
        cut = batch.cut((outputs, targets), start, stop, size)
        mean, weight = weighted_loss(loss, cut[0], None, cut[1], stop - start)
        return float(mean), weight

    try:
        with torch.no_grad(), own_generator(device):
            whole, again, parts = (
                part(0, size)[0],
                part(0, size)[0],
                [part(0, size // 3), part(size // 3, size)],
            )
    except Exception:
        return False  # It has worked on the real batch. That it fails on our parts says nothing of its sums.
    if whole != again or not math.isfinite(whole) or not sum(weight for _, weight in parts):
        return False
    joined = sum(mean * weight for mean, weight in parts if weight) / sum(weight for _, weight in parts)
    coarse = any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in batch.tensors(outputs))
    if math.isclose(whole, joined, rel_tol=3e-2 if coarse else 1e-4, abs_tol=1e-5):
        return False
    warnings.warn(
        f"The loss is {whole:.6g} on a batch but {joined:.6g} from two parts of it, so the result will depend on "
        "the number of workers and micro-batches. With ignore_index, masks or class weights, return "
        '(mean, weight), where weight is what the mean divides by. Replace reduction="sum" by the mean. '
        "A loss that compares examples with each other sees only this worker's, unless it uses session.gather.",
        PacelineWarning,
        stacklevel=2,
    )
    return True
