"""`Session.backward` and the script's own `optimizer.step()`, as drivers of the transaction."""

import gc
import math
from collections.abc import Sequence

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from paceline.errors import UsageError
from paceline.protocol.journal import tallied
from paceline.protocol.outcome import clipping_scale
from paceline.protocol.worker.membership import Membership
from paceline.step.step_driver import StepDriver
from paceline.step.transaction import Transaction

_STATE_CLIP_NORM = (
    "With {}, no worker has the summed gradient, so after `backward` each `.grad` is None, and clipping it would do "
    "nothing. Say what you want: Session(..., clip_norm=1.0), or clip_norm=None."
)
_NO_BACKWARD = (
    "optimizer.step() was called with no session.backward(loss) since the last one, and would change this worker "
    "alone. Replace `loss.backward()` with session.backward(loss), and step once for each."
)
_LATE_GRADIENT = (
    "{} got a gradient between session.backward and optimizer.step(), which would be of this slice alone. "
    "Add the losses, and pass their sum to `backward`."
)
_SOME_OPTIMIZERS = (
    "After `backward` only some of the Session's optimizers were stepped, and the update waits for all. Name the one "
    "that a loss is for: session.backward(loss, optimizer=...)."
)
_AHEAD = (
    "{} changed the learning rates after an optimizer.step() that made no update, as when a worker carries several "
    "slices or a batch comes again. So the schedule runs ahead. Pass the scheduler as `scheduler=`, step it only if "
    "session.last_step.applied, or compute the rates from session.global_step."
)


class OwnLoop:
    """`backward` offers the gradient, and the last of its optimizers to `step` commits it."""

    def __init__(
        self, membership: Membership, transaction: Transaction, driver: StepDriver, states_clip_norm: bool
    ) -> None:
        self._membership = membership
        self._transaction = transaction
        self._driver = driver
        self._replica = transaction.executor.replica
        self._states_clip_norm = states_clip_norm
        self._all = tuple(range(len(self._replica.optimizers)))
        self._due: set[int] = set()
        """The optimizers of the latest `backward` that have yet to step."""
        self._scale = 1.0
        self._rates: tuple[tuple[int, int], bytes] | None = None
        """The optimizers', at a step that made no update."""

    def backward(
        self, loss: Tensor, weight: float | None, optimizers: tuple[int, ...] | None, tally: Sequence[float] = ()
    ) -> None:
        """Runs the backward pass. After a batch's last, it waits for the sum."""
        transaction = self._transaction
        if transaction.hides_gradient and not self._states_clip_norm:
            raise UsageError(_STATE_CLIP_NORM.format(transaction.hides_gradient))
        transaction.end_offer()
        self._check_rates()
        self._due, self._scale = set(optimizers or self._all), 1.0
        if self._driver.add_backward(loss, weight, optimizers) is None:
            assert transaction.gradient is not None
            transaction.gradient.is_scripts = True
            transaction.gradient.tally = tallied(transaction.gradient.tally, list(tally))
            if self._driver.pause_unless_last(None, loss) is None:
                transaction.offer()

    def clip(self, max_norm: float) -> float:
        """For a gradient that is not shown: has it clipped at the step, and gives its norm, NaN if that is unknown."""
        offer = self._transaction.offered
        norm = offer.summed.norm if offer and offer.summed else None
        if norm is not None:
            self._scale = clipping_scale(norm, max_norm)
        return math.nan if norm is None else norm

    def step(self, number: int) -> None:
        """The script has called `step` of this optimizer."""
        transaction = self._transaction
        if number not in self._due:
            raise UsageError(_NO_BACKWARD)
        self._due.remove(number)
        if transaction.offered is None or transaction.hides_gradient:
            self._refuse_gradients(number)
        if transaction.offered:
            transaction.offered.objection = _SOME_OPTIMIZERS
            if not self._due:
                transaction.confirm(steps=True, scale=self._scale)
        else:
            self._rates = self._moment(), self._replica.rates()

    def _refuse_gradients(self, number: int) -> None:
        inventory = self._replica.inventory
        for parameter in self._replica.trained_by([number]):
            if parameter.grad is not None:
                raise UsageError(_LATE_GRADIENT.format(inventory.entries[inventory.index_of[id(parameter)]].name))

    def _check_rates(self) -> None:
        before, self._rates = self._rates, None
        if before and before[0] == self._moment() and before[1] != self._replica.rates():
            self._transaction.exchange.warn_once(_AHEAD.format(self._scheduler_name()))

    def _moment(self) -> tuple[int, int]:
        """If this changes, the rates may have, by another worker's update or state."""
        return self._membership.view.step, self._membership.loads

    def _scheduler_name(self) -> str:
        schedulers = (found for found in gc.get_objects() if issubclass(type(found), LRScheduler))
        own = [s for s in schedulers if any(getattr(s, "optimizer", None) is o for o in self._replica.optimizers)]
        return f"The scheduler {type(own[-1]).__name__}" if own else "The script"
