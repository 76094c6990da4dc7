"""The optimizers that move only the rows that a gradient has, as those of the same names do.

A rule changes `rows` and their `state`, which starts at zero.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, optim

from paceline.errors import UsageError
from paceline.optim import Ftrl, RowwiseAdagrad

GroupOptions = dict[str, Any]
Rule = Callable[[Tensor, Tensor, dict[str, Tensor], GroupOptions, int], None]


def sgd(rows: Tensor, gradient: Tensor, state: dict[str, Tensor], options: GroupOptions, step: int) -> None:
    """w -= lr * g."""
    rows.add_(gradient, alpha=-float(options["lr"]))


def adagrad(rows: Tensor, gradient: Tensor, state: dict[str, Tensor], options: GroupOptions, step: int) -> None:
    """s += g * g; w -= lr * g / sqrt(s) (Duchi et al., 2011)."""
    squares = state["sum"].addcmul_(gradient, gradient)
    rate = options["lr"] / (1 + (step - 1) * options["lr_decay"])
    first = options["initial_accumulator_value"]
    roots = (squares + first).sqrt_() if first else squares.sqrt()
    rows.addcdiv_(gradient, roots.add_(options["eps"]), value=-float(rate))


def sparse_adam(rows: Tensor, gradient: Tensor, state: dict[str, Tensor], options: GroupOptions, step: int) -> None:
    """Adam (Kingma and Ba, 2015), whose moments move only when their row has a gradient."""
    first, second = options["betas"]
    mean = state["exp_avg"].lerp_(gradient, 1 - first)
    squares = state["exp_avg_sq"].lerp_(gradient.square(), 1 - second)
    rate = options["lr"] * math.sqrt(1 - second**step) / (1 - first**step)
    rows.addcdiv_(mean, squares.sqrt().add_(options["eps"]), value=-float(rate))


RULES: dict[type[optim.Optimizer], tuple[Rule, tuple[str, ...], tuple[str, ...]]] = {
    optim.SGD: (sgd, (), ()),
    optim.Adagrad: (adagrad, ("sum",), ()),
    optim.SparseAdam: (sparse_adam, ("exp_avg", "exp_avg_sq"), ()),
    **{kind: (kind.rule, kind.full_state, kind.row_state) for kind in (Ftrl, RowwiseAdagrad)},
}
"""With the names of the state for each element, and of that for each row."""


def check(table: str, kind: type[optim.Optimizer], options: GroupOptions) -> None:
    """Raises UsageError unless this optimizer, with these options, has a rule in `RULES`."""
    dense = [option for option in ("momentum", "weight_decay") if options.get(option)]
    if kind not in RULES or dense:
        what = f"{kind.__name__} with {dense[0]}" if kind in RULES else kind.__name__
        raise UsageError(
            f"{what} would move every row of the table {table} at every step. Give the table plain SGD, Adagrad, "
            "SparseAdam or one of paceline.optim, and the rest of the model an optimizer of its own: "
            "Session(model, [for_table, for_rest])."
        )
