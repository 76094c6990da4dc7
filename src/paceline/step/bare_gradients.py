"""Tells the gradients of a script's own `loss.backward()` from those that the last update has left in `grad`."""

from collections.abc import Sequence
from weakref import ReferenceType, ref

from torch import Tensor

from paceline.errors import UsageError
from paceline.tensors.replica import Replica

_MIXED = (
    "The script has changed the gradient that the last update left in {}, as a bare `loss.backward()` or clipping "
    "does, so its own part cannot be told from the old one. Call optimizer.zero_grad() after each update. "
    "To clip, pass clip_norm= to the Session; the norm is in Step.grad_norm."
)


class BareGradients:
    """The transaction's. Scripts read `grad` after an update, so it is cleared only when the next batch begins."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._parameters = replica.inventory.parameters
        self._left: dict[int, tuple[ReferenceType[Tensor], int]] = {}
        """By `id`: each gradient that is not the script's, and its version."""
        self._waiting: list[tuple[Tensor, Tensor]] = []
        """Parameters of other optimizers than those being updated, with the script's gradients for them."""
        self._has_taken = False
        self.note_left()

    def note_left(self) -> None:
        """After an update, or one that was given up."""
        if self._has_taken:
            self._has_taken = False
            for parameter, waiting in self._waiting:
                parameter.grad = waiting
        grads = [parameter.grad for parameter in self._parameters]
        self._left = {id(grad): (ref(grad), grad._version) for grad in grads if grad is not None}  # noqa: SLF001
        for _, waiting in self._waiting:
            self._left.pop(id(waiting), None)

    def clear(self) -> bool:
        """Before a batch. Says whether that drops something of the script's."""
        waiting, self._waiting = {id(grad) for _, grad in self._waiting}, []
        is_dropped, left = False, self._left.get
        for parameter in self._parameters:
            if (grad := parameter.grad) is not None:
                was = left(id(grad))
                if not (was and was[0]() is grad and was[1] == grad._version):  # noqa: SLF001
                    is_dropped = is_dropped or (self._is_scripts(grad) and id(grad) not in waiting)
                parameter.grad = None
        self._left = {}
        return is_dropped

    def take(self, optimizers: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
        """These optimizers' parameters for which the script has made gradients, with those. It empties `grad`."""
        own = [(p, grad) for p in self._parameters if (grad := p.grad) is not None and self._is_scripts(grad)]
        self._waiting, self._has_taken = [], True
        if not own:
            return []
        trained = set(map(id, self._replica.trained_by(optimizers)))
        for parameter, grad in own:
            if id(parameter) in trained and self._was_left(grad):
                inventory = self._replica.inventory
                raise UsageError(_MIXED.format(inventory.entries[inventory.index_of[id(parameter)]].name))
            parameter.grad = None
        self._waiting = [(p, grad) for p, grad in own if id(p) not in trained and not self._was_left(grad)]
        return [(parameter, grad) for parameter, grad in own if id(parameter) in trained]

    def _was_left(self, grad: Tensor) -> bool:
        return id(grad) in self._left and self._left[id(grad)][0]() is grad

    def _is_scripts(self, grad: Tensor) -> bool:
        """Zeros are what `zero_grad(set_to_none=False)` leaves."""
        left = self._left.get(id(grad))
        if left is None or left[0]() is not grad:
            return True
        return left[1] != grad._version and bool(grad.any())  # noqa: SLF001
