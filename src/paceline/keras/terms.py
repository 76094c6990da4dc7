"""Makes slices add up to the whole batch's loss when a term of it is not a mean over examples.

Keras divides a masked loss by the number of unmasked steps, "mean_with_sample_weight" by the weights' sum,
and "sum" by nothing. Slices are weighted by their examples, so such a term needs a factor: its share of
the whole batch's divisor, over its share of the examples.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from keras.src.backend.common.masking import get_keras_mask
from keras.src.losses.loss import reduce_weighted_values

import keras
from keras import ops
from paceline.keras.backends.base import Native

_SUMS = ("sum", "none", None)


def losses_of(model: Any) -> list[Any]:
    """The compiled loss of each output."""
    return [term.loss for term in model._compile_loss._flat_losses or ()] if model._compile_loss else []  # noqa: SLF001


@contextmanager
def _replaced(model: Any, replace: Callable[[int, Any], Callable[..., Native]]) -> Iterator[None]:
    terms = model._compile_loss._flat_losses  # noqa: SLF001
    original = list(terms)
    terms[:] = [term._replace(loss=replace(number, term.loss)) for number, term in enumerate(original)]
    try:
        yield
    finally:
        terms[:] = original


def scaled(model: Any, factors: Native) -> Any:
    """Within it, each term of the model's loss is multiplied by its factor."""

    def replace(number: int, loss: Any) -> Callable[..., Native]:
        def term(*arguments: Any) -> Native:
            value = loss(*arguments)
            return value * ops.cast(factors[number], value.dtype)

        return term

    return _replaced(model, replace)


def divisors(model: Any, data: Any) -> list[Native | None]:
    """What each term is divided by on this slice, or None where that is in proportion to the examples."""
    found: list[Native | None] = [None] * len(losses_of(model))

    def replace(number: int, loss: Any) -> Callable[..., Native]:
        def term(targets: Any, outputs: Any, weights: Any) -> Native:
            found[number] = _divisor(loss, targets, outputs, weights)
            return ops.zeros(())

        return term

    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    outputs = model(x, training=False) if model._call_has_training_arg else model(x)  # noqa: SLF001
    with _replaced(model, replace):
        model._compute_loss(x=x, y=y, y_pred=outputs, sample_weight=sample_weight, training=False)  # noqa: SLF001
    return found


def factors(model: Any, own: Sequence[float], whole: Sequence[float]) -> list[float]:
    """Each term's factor. `own` and `whole` are the divisors and then the examples, of this slice and of the batch."""
    share = own[-1] / whole[-1]
    result = []
    for loss, divisor, total in zip(losses_of(model), own, whole, strict=False):
        part = 1.0 if getattr(loss, "reduction", "mean") in _SUMS else divisor / total if total else share
        result.append(part / share)
    return result


def _divisor(loss: Any, targets: Any, outputs: Any, weights: Any) -> Native | None:
    if not isinstance(loss, keras.losses.Loss):
        return None
    if loss.reduction in _SUMS:
        return ops.ones(())
    targets, converted = keras.tree.map_structure(lambda x: ops.convert_to_tensor(x, loss.dtype), (targets, outputs))
    values = loss.call(targets, converted)
    masks = [mask for mask in (get_keras_mask(outputs), get_keras_mask(values)) if mask is not None]
    mask = None if not masks else masks[0] if len(masks) == 1 else ops.logical_and(*masks)
    if loss.reduction == "mean_with_sample_weight" and (mask is not None or weights is not None):
        return ops.cast(reduce_weighted_values(ops.ones_like(values), weights, mask, "sum", loss.dtype), "float32")
    return None if mask is None else ops.sum(ops.cast(mask, "float32"))
