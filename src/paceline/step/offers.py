"""The record of a gradient between `Session.backward` and the script's `optimizer.step()`."""

from dataclasses import dataclass

from torch import Tensor

from paceline.errors import UsageError
from paceline.protocol.step import Summed
from paceline.tensors.replica import Replica

SKIPPED = (
    "`backward` was not followed by optimizer.step(), so that batch is used up without an update. If the gradient was "
    "to add up over several batches, use a larger batch_size with accumulate=, and step on every turn of the loop."
)
_STILL_THERE = (
    "`backward` was called while the gradient of an earlier one is still in `.grad`, without an optimizer.step(). "
    "To add losses on one batch, pass their sum. To add up several batches, use a larger batch_size with accumulate=. "
    "To skip a batch, call optimizer.zero_grad()."
)


@dataclass
class Offer:
    """It waits for the script to step, or to go on without."""

    summed: Summed | None = None
    """None if the other workers have no part in it yet."""
    is_shown: bool = False
    rates: bytes = b""
    objection: str = ""
    """Why the script must not go on without a further step."""


class Unstepped:
    """Keeps a skipped gradient in `grad`, as PyTorch would, to see whether the script means to add to it."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self.held: list[tuple[Tensor, Tensor]] = []

    def hold(self) -> None:
        """At the skip."""
        self.held = [(p, grad) for p in self._replica.inventory.parameters if (grad := p.grad) is not None]

    def lift(self) -> None:
        """Takes what the script has not cleared out of `grad`."""
        self.held = [(parameter, grad) for parameter, grad in self.held if parameter.grad is grad]
        for parameter, _ in self.held:
            parameter.grad = None

    def put_back(self) -> None:
        """Undoes `lift`."""
        for parameter, grad in self.held:
            parameter.grad = grad

    def refuse(self) -> None:
        """Before the next backward pass."""
        self.lift()
        held, self.held = self.held, []
        if any((grad.values() if grad.is_sparse else grad).any() for _, grad in held):
            raise UsageError(_STILL_THERE)
