"""Takes the gradients that a `train_step` hands to its optimizer, in place of an update."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from keras import ops
from paceline.errors import UsageError
from paceline.keras.backends.base import Native, Variable

ONE_UPDATE = (
    "Have it call self.optimizer's apply, apply_gradients or stateless_apply once, and change weights in no other "
    "way; or override compute_loss in its place. Several updates in a step need a paceline.Session and PyTorch."
)


class GradientCapture:
    """Stands in for the optimizer's `apply` during one `train_step`, and keeps the gradients for `Steps`."""

    def __init__(self, optimizer: Any, trained: Sequence[Variable], loss_scale: Native | None) -> None:
        self._optimizer = optimizer
        self._trained = trained
        self._loss_scale = loss_scale
        self._calls: list[list[tuple[Native | None, Any]]] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        """Shadows methods of the user's own object, which the step may hold on to or ask for its rate."""
        shadows = {"apply": self._apply, "stateless_apply": self._stateless_apply}
        if self._loss_scale is not None:
            shadows["scale_loss"] = self._scale_loss
        vars(self._optimizer).update(shadows)
        try:
            yield
        finally:
            for name in shadows:
                del vars(self._optimizer)[name]

    def gradients(self) -> list[Native | None]:
        """The captured gradient of each trained variable, or None. The step must have made exactly one update."""
        if len(self._calls) != 1:
            raise UsageError(f"The model's train_step made {len(self._calls)} updates on one batch. {ONE_UPDATE}")
        # A step may name the backend's own variables.
        key = self._optimizer._var_key  # noqa: SLF001
        by_key = {key(variable): gradient for gradient, variable in self._calls[0]}
        if by_key.keys() - set(map(key, self._trained)):
            raise UsageError(
                "The model's train_step updates a variable that is not among its trainable_weights. Make it a "
                "weight of the model, with add_weight, before `distribute`."
            )
        return [by_key.get(key(variable)) for variable in self._trained]

    def _apply(self, grads: Sequence[Native | None], trainable_variables: Sequence[Any] | None = None) -> None:
        variables = self._trained if trainable_variables is None else trainable_variables
        self._calls.append(list(zip(grads, variables, strict=True)))

    def _stateless_apply(self, optimizer_variables: Any, grads: Any, trainable_variables: Any) -> tuple[Any, Any]:
        self._apply(grads)
        return trainable_variables, optimizer_variables

    def _scale_loss(self, loss: Native) -> Native:
        return ops.multiply(loss, self._loss_scale)
