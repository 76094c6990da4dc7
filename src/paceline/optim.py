"""Optimizers that recommenders use and PyTorch lacks. They train tables, and dense or sparse parameters.

Each rule changes `rows` and their `state`, which starts at zero. See docs/embeddings.md.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from paceline.errors import UsageError

__all__ = ["Ftrl", "RowwiseAdagrad"]


class RowOptimizer(Optimizer):
    """Applies `rule` to a whole parameter, or to the rows that its sparse gradient has."""

    full_state: ClassVar[tuple[str, ...]] = ()
    row_state: ClassVar[tuple[str, ...]] = ()
    """The names of what it keeps for each element, and of what it keeps once for each row."""

    @staticmethod
    def rule(rows: Tensor, gradient: Tensor, state: dict[str, Tensor], options: dict[str, Any], step: int) -> None:
        """One update."""
        raise NotImplementedError

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        for name, default in self.defaults.items():
            value = param_group.get(name, default)
            sign, words = (-1, "up to 0") if name == "lr_power" else (1, "from 0")
            if not (isinstance(value, int | float | Tensor) and 0 <= sign * value < math.inf):
                raise UsageError(f"{name} of {type(self).__name__} is {value!r}. Use a number {words}.")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, parameter.grad, group)
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, options: dict[str, Any]) -> None:
        if not (state := self.state[parameter]):
            one_a_row = [size if axis == 0 else 1 for axis, size in enumerate(parameter.shape)]
            state |= {name: torch.zeros_like(parameter) for name in self.full_state}
            state |= {name: parameter.new_zeros(one_a_row) for name in self.row_state}
        if not (gradient.is_sparse and gradient.sparse_dim() == 1):
            self.rule(parameter, gradient.to_dense(), state, options, 0)
            return
        gradient = gradient.coalesce()
        ids = gradient.indices()[0]
        rows, some = parameter[ids], {name: values[ids] for name, values in state.items()}
        self.rule(rows, gradient.values(), some, options, 0)
        parameter[ids] = rows
        for name, values in some.items():
            state[name][ids] = values


class Ftrl(RowOptimizer):
    """FTRL-Proximal (McMahan et al., 2013), with the options and the results of Keras's. `l1` makes weights zero."""

    is_elementwise = True
    full_state = ("squares", "linear")

    def __init__(
        self, params: ParamsT, lr: float, l1: float = 0.0, l2: float = 0.0, *, lr_power: float = -0.5,
        initial_accumulator_value: float = 0.1, l2_shrinkage: float = 0.0, beta: float = 0.0,
    ) -> None:  # fmt: skip
        options = {"lr": lr, "l1": l1, "l2": l2, "lr_power": lr_power, "l2_shrinkage": l2_shrinkage, "beta": beta}
        super().__init__(params, options | {"initial_accumulator_value": initial_accumulator_value})

    @staticmethod
    def rule(rows: Tensor, gradient: Tensor, state: dict[str, Tensor], options: dict[str, Any], step: int) -> None:
        """n += g * g; z += g - w * (sqrt(n) - sqrt(n_before)) / lr; w = (clip(z, l1) - z) / (sqrt(n) / lr + 2 * l2)."""
        if not (rate := float(options["lr"])):  # As at the start of a warm-up. The rule would divide by it.
            return
        first, power, l1 = options["initial_accumulator_value"], -options["lr_power"], options["l1"]
        before = (state["squares"] + first).pow_(power)
        roots = (state["squares"].addcmul_(gradient, gradient) + first).pow_(power)
        linear = state["linear"].add_(gradient).add_(rows, alpha=2 * options["l2_shrinkage"])
        linear.addcmul_(before.sub_(roots), rows, value=1 / rate)
        quadratic = roots.add_(options["beta"]).div_(rate).add_(2 * options["l2"])
        rows.copy_(((linear.clamp(-l1, l1) - linear) / quadratic).where(quadratic != 0, 0))


class RowwiseAdagrad(RowOptimizer):
    """Adagrad with one sum for each row, as in TorchRec. A row is an index of the first axis."""

    row_state = ("row_sum",)

    def __init__(
        self, params: ParamsT, lr: float, *, eps: float = 1e-8, initial_accumulator_value: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "eps": eps, "initial_accumulator_value": initial_accumulator_value})

    @staticmethod
    def rule(rows: Tensor, gradient: Tensor, state: dict[str, Tensor], options: dict[str, Any], step: int) -> None:
        """s += mean(g * g) over the row; w -= lr * g / (sqrt(s) + eps)."""
        squares, axes = gradient.square(), tuple(range(1, gradient.ndim))
        sums = state["row_sum"].add_(squares.mean(axes, keepdim=True) if axes else squares)
        roots = (sums + options["initial_accumulator_value"]).sqrt_().add_(options["eps"])
        rows.addcdiv_(gradient, roots, value=-float(options["lr"]))
