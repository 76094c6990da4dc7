"""Takes the noise and the batch statistics out of a model's passes, so that parts of a batch should add up."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CONSTANTS = {
    **dict.fromkeys(("rand", "rand_like", "randn", "randn_like", "normal", "normal_", "uniform_"), 0.5),
    **dict.fromkeys(("bernoulli", "bernoulli_"), 1.0),
}
_SWITCHES: dict[Any, tuple[int, str, Any]] = {
    F.batch_norm: (5, "training", False),
    F.scaled_dot_product_attention: (4, "dropout_p", 0.0),
    F.multi_head_attention_forward: (10, "dropout_p", 0.0),
}
"""For each function, an argument's position and name, and the value that makes its examples independent."""


class Steady(TorchFunctionMode):
    """Within it, dropout does nothing, BatchNorm uses its running statistics, and simple noise is constant."""

    def __init__(self) -> None:
        super().__init__()
        self.has_ignored_labels = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs, name = list(args), dict(kwargs or {}), getattr(func, "__name__", "")
        if "dropout" in name:
            return args[0]
        if func in _SWITCHES and not (func is F.batch_norm and args[1] is None):
            position, keyword, value = _SWITCHES[func]
            if position < len(args):
                args[position] = value
            else:
                kwargs[keyword] = value
        if func in (F.cross_entropy, F.nll_loss) and len(args) > 1:
            self.has_ignored_labels |= bool((args[1] == kwargs.get("ignore_index", -100)).any())
        if name not in _CONSTANTS and name != "randint":
            return func(*args, **kwargs)
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            drawn: Tensor = func(*args, **kwargs)
        drawn.data.fill_(_CONSTANTS[name] if name in _CONSTANTS else _middle(args, kwargs))
        return drawn


def _middle(args: list[Any], kwargs: dict[str, Any]) -> int:
    """Of the range of a call of `randint`."""
    ends = [value for value in (*args, kwargs.get("low"), kwargs.get("high")) if isinstance(value, int)]
    return sum(ends) // 2
