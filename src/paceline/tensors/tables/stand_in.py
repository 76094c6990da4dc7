"""What optimizers are given for a table. It has a shape and no values, and says so to whoever wants them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from paceline.errors import UsageError

_HARMLESS = {
    "__len__", "__hash__", "__set__", "__delete__", "dim", "element_size", "full_like", "is_complex",
    "is_floating_point", "nelement", "numel", "requires_grad_", "size", "zeros_like",
}  # fmt: skip
_VIEWS = {"data", "T", "mT", "H", "mH", "real"}


class StandIn(nn.Parameter):
    """A table's `weight`, which raises when its values are used. A plain meta parameter would ignore writes.

    It is on the meta device, so an optimizer's state for it takes no memory. A model that was saved whole with
    `torch.save` names this class and its module, so neither can be renamed.
    """

    @classmethod
    def of_shape(cls, rows: int, width: int, requires_grad: bool = True) -> "StandIn":
        """The weight for a float32 table of this shape."""
        return cls(torch.empty(rows, width, dtype=torch.float32, device="meta"), requires_grad)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")
        if attribute in _VIEWS or not (func.__name__ == "__get__" or func.__name__ in _HARMLESS):
            use = attribute if attribute in _VIEWS else func.__name__
            raise UsageError(
                f"The weight of a paceline table has no values to use in `{use}`. "
                "Read rows by calling the table, and set them with its load_state_dict({'weight': rows}), init_std "
                "or a warm start. Leave it out of loops over parameters, ties and averages."
            )
        return super().__torch_function__(func, types, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return StandIn.of_shape, (*self.shape, self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StandIn":
        return StandIn.of_shape(self.shape[0], self.shape[1], self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"the weight of a table of {self.shape[0]} x {self.shape[1]}"
