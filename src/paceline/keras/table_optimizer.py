"""Turns the Keras optimizer of some tables into the row-wise rule that gives the same results."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import optim

from paceline.errors import PacelineWarning, UsageError
from paceline.keras.embedding import Embedding
from paceline.keras.optimizer_spec import is_built_in, rate_of
from paceline.optim import Ftrl

_OWN_OPTIMIZER = (
    "give the tables an optimizer of their own, with keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap("
    'optimizer, {".*/embeddings": keras.optimizers.Adagrad(0.05)})).'
)
_MOVE_EVERY_ROW = ("momentum", "l2_shrinkage_regularization_strength")
_LACKING = {
    "clipnorm": "Use global_clipnorm",
    "clipvalue": "Use global_clipnorm",
    "gradient_accumulation_steps": "Use a larger batch_size, with distribute(slices=...) if memory is short",
    "loss_scale_factor": "Use a LossScaleOptimizer",
}


class TableOptimizer:
    """Holds `rule`, the PyTorch optimizer that a Session gets for the tables, and keeps its rate that of Keras's."""

    def __init__(self, keras_optimizer: Any, tables: Sequence[Embedding], is_member: bool) -> None:
        """`is_member` says that it is inside a MultiOptimizer."""
        for table in tables:
            _check(keras_optimizer, table, is_member)
        self._keras = keras_optimizer
        self._rate = float(keras_optimizer.learning_rate)
        """What the Keras optimizer's rate is known to be."""
        self.rule = _rule_for(keras_optimizer, [table.table.weight for table in tables], self._rate)
        self.has_schedule = not hasattr(rate_of(keras_optimizer), "assign")
        self._warns_of_rate = isinstance(self.rule, Ftrl) and not all(table.table.spec.is_open for table in tables)

    def take_rate(self) -> None:
        """Puts the Keras optimizer's rate into the rule's group, in which it travels."""
        rate = float(self._keras.learning_rate)
        if rate != self._rate and self._warns_of_rate:
            self._warns_of_rate = False
            warnings.warn(
                "Ftrl's learning rate has changed. Keras would rescale every row at once, and a table rescales each "
                "at its next update, so the results differ. Keep the rate constant, or use Adagrad.",
                PacelineWarning,
                stacklevel=2,
            )
        self.rule.param_groups[0]["lr"] = self._rate = rate

    def take_state(self) -> None:
        """Gives the Keras optimizer the group's rate, which the chief or a checkpoint may have set."""
        if (rate := self.rule.param_groups[0]["lr"]) != self._rate and not self.has_schedule:
            self._keras.learning_rate = self._rate = rate


def _rule_for(optimizer: Any, weights: list[Any], rate: float) -> optim.Optimizer:
    match type(optimizer).__name__:
        case "SGD":
            return optim.SGD(weights, rate)
        case "Adagrad":  # Keras adds epsilon under the root, which is the same as starting the sum higher.
            first = optimizer.initial_accumulator_value + optimizer.epsilon
            return optim.Adagrad(weights, rate, initial_accumulator_value=first, eps=0.0)
        case _:
            return Ftrl(
                weights, rate, optimizer.l1_regularization_strength, optimizer.l2_regularization_strength,
                lr_power=optimizer.learning_rate_power, initial_accumulator_value=optimizer.initial_accumulator_value,
                beta=optimizer.beta,
            )  # fmt: skip


def _check(optimizer: Any, table: Embedding, is_member: bool) -> None:
    kind = type(optimizer).__name__
    if not is_built_in(optimizer) or kind not in ("SGD", "Adagrad", "Ftrl"):
        raise UsageError(
            f"{kind} has no rule that moves only the used rows of the table {table.name}. Compile with Keras's SGD, "
            f"Adagrad or Ftrl, or {_OWN_OPTIMIZER}"
        )
    dense = [option for option in _MOVE_EVERY_ROW if getattr(optimizer, option, 0)]
    if optimizer.weight_decay and optimizer._use_weight_decay(table.stand_in):  # noqa: SLF001
        dense.append("weight_decay")
    if dense:
        raise UsageError(
            f"{kind} with {dense[0]} would move every row of the table {table.name} at every step. Leave that out, "
            f"or {_OWN_OPTIMIZER}"
        )
    for option, remedy in _LACKING.items():
        if getattr(optimizer, option):
            raise UsageError(f"The table {table.name} cannot be trained with {option}. {remedy}, or {_OWN_OPTIMIZER}")
    if is_member and optimizer.global_clipnorm:
        raise UsageError(
            f"The table {table.name} cannot be trained with global_clipnorm inside a MultiOptimizer. To clip the "
            "whole model's gradient, pass clip_norm to `distribute`."
        )
    if kind == "Ftrl" and table.table.spec.std and not table.table.spec.is_open:
        raise UsageError(
            f"Keras's Ftrl sets every unused row to zero in its first step, and the table {table.name} would keep "
            "their initial values. Give the table init_std=0, or use Adagrad."
        )
