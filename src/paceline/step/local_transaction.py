"""Steps under a local-update strategy: each is applied to this worker alone, and a period ends in one exchange."""

import math
from dataclasses import dataclass
from typing import Any

from paceline.backends.local.stepping import LocalSteppingBackend
from paceline.errors import DataError
from paceline.protocol.journal import Progress, tallied
from paceline.protocol.outcome import MAX_SKIPPED_IN_A_ROW, clipping_scale, exceeds
from paceline.protocol.spec import START, ProgramPoint
from paceline.protocol.step import Assignment, Reason
from paceline.step.gradient import Gradient
from paceline.step.offers import Offer
from paceline.step.result import Step
from paceline.step.transaction import Transaction
from paceline.tensors.rules import NEGLIGIBLE
from paceline.worker.user_state import UserState


@dataclass
class _Unsent:
    """The local steps since the last exchange."""

    point: ProgramPoint
    total: Gradient
    """As one gradient, whose weight is the number of steps."""
    loss: float = 0.0


class LocalTransaction(Transaction):
    """Clipping, the loss scale and the schedule are each worker's own."""

    def __init__(self, *arguments: Any, script: UserState, clip_norm: float | None, scales_loss: bool) -> None:
        super().__init__(*arguments)
        assert isinstance(self.executor.backend, LocalSteppingBackend)
        self._backend = self.executor.backend
        self._script = script
        self._clip_norm = clip_norm
        self._scales_loss = scales_loss
        self._own = Progress()
        """For the loss scale."""
        self._finished: tuple[Gradient, float] | None = None
        self._unsent: _Unsent | None = None
        self._arrived_at = START
        """The latest point after a `batches` call at which the center has been brought up to date."""
        self._last_loss = 0.0
        self._assignment = 0
        self._used: int | None = None
        self._skipped = 0
        self._on_this_batch = 0
        self._on_a_batch = len(self._all_optimizers)
        """The optimizer steps that the loop body takes, as far as is known. The exchange follows the last."""

    @property
    def has_unsent_steps(self) -> bool:
        return self._unsent is not None or self._backend.state.lags

    @property
    def hides_gradient(self) -> str:
        return ""

    @property
    def tally(self) -> list[float]:
        return tallied(super().tally, self._unsent.total.tally if self._unsent else [])

    def reduce(self) -> None:
        """No other worker has a part in this gradient."""
        self._finished = self._finish_gradient()

    def offer(self) -> None:
        self.reduce()
        self.offered = Offer(is_shown=True)

    def commit(self, outputs: Any = None) -> Step:
        """Steps locally, and exchanges if that ends a period."""
        assert self._finished is not None
        (gradient, loss), self._finished = self._finished, None
        limits = self.checks.limits
        norm = self._backend.measure(gradient.optimizers) if math.isfinite(loss) else math.nan
        reason: Reason | None = (
            "nonfinite" if not math.isfinite(norm) else "skipped" if exceeds(limits, loss, norm) else None
        )
        self.checks.on_local_step(gradient, loss, norm, reason)
        if reason is None:
            self._backend.step_locally(gradient.optimizers, clipping_scale(norm, self._clip_norm))
        self._count(gradient, loss, reason)
        part, unsent = self.part, self._unsent
        if part:
            self._used = part.batch.used_after
        if part and unsent and part.batch.is_last and self._on_this_batch == self._on_a_batch:
            had_assignment, refusal = self._assignment, self._send()
            part.batch.returned = refusal if had_assignment and refusal != "nonfinite" else None
            reason = refusal or reason
        elif (
            not part and unsent and unsent.total.weight >= (self._protocol.mode.period or 1) * len(self._all_optimizers)
        ):
            reason = self._send() or reason
        step = Step(loss, outputs, self._membership.step, norm, not reason, reason, gradient.weight, gradient.tally)
        return self._after_update(step)

    def flush(self) -> None:
        super().flush()
        self._drain()

    def send_leftovers(self) -> None:
        point = self._membership.point
        if (self._unsent and self._unsent.point != point) or (point.after and point != self._arrived_at):
            self._drain()

    def begin_batch(self, assignment: Assignment) -> None:
        super().begin_batch(assignment)
        self._effects.watch(None, 0)
        self._assignment = assignment.number
        self._on_a_batch, self._on_this_batch = self._on_this_batch or self._on_a_batch, 0

    def drop_batch(self) -> None:
        if self.part:
            self._used = self.part.batch.used_after if self.part.calls else self.part.batch.used_before
        self._assignment = self._assignment if self._unsent else 0
        super().drop_batch()

    def end_assignment(self, used: int | None) -> bool:
        self._used = used
        if self._unsent:
            self._send()
        has_offered, self._assignment = not self._assignment, 0
        return has_offered

    @property
    def _loss_scale(self) -> float:
        return self._own.loss_scale if self._scales_loss else 1.0

    def _begin_hand_fed(self, can_redo: bool) -> bool:
        return not self._membership.view.stop if self._unsent else super()._begin_hand_fed(can_redo)

    def _count(self, gradient: Gradient, loss: float, reason: Reason | None) -> None:
        self.local_step += 1
        self._on_this_batch += len(gradient.optimizers) if self.part else 0
        self._skipped = self._skipped + 1 if reason == "nonfinite" else 0
        if gradient.weight:
            self._own.rescale(reason != "nonfinite")
        if reason:
            self._replica.undo_passes()
            if self._skipped >= MAX_SKIPPED_IN_A_ROW:
                raise DataError(
                    f"{self._skipped} local steps in a row were skipped, as their loss or gradient was not finite "
                    "or had no weight. Lower the learning rate, or check the data."
                )
            return
        self._script.advance_locally(gradient.optimizers)
        unsent = self._unsent = self._unsent or _Unsent(self._membership.point, Gradient(self._all_optimizers, 1.0))
        total = unsent.total
        total.weight += 1
        total.examples += gradient.examples
        total.scored |= gradient.scored
        total.tally = tallied(total.tally, gradient.tally)
        total.digest = total.digest or gradient.digest
        unsent.loss += loss

    def _drain(self) -> None:
        """Leaves no step that the center lacks. With fragments, that may take a round that has no steps of its own."""
        point = self._membership.point
        if self._unsent or (self._backend.state.lags and self._membership.view.current):
            if self._unsent is None:
                # It counts as the last round of the call that has just ended, if one has.
                inside = point if point == self._arrived_at else ProgramPoint(point.call, False)
                total = Gradient(self._all_optimizers, 1.0, weight=NEGLIGIBLE)
                self._unsent = _Unsent(inside, total, self._last_loss * NEGLIGIBLE)
            has_left = self._unsent.point != point
            self._backend.must_drain = True
            self._send()
            if has_left:
                self._protocol.commits.take_assignment()
        if point.after:
            self._arrived_at = point

    def _send(self) -> Reason | None:
        unsent, self._unsent = self._unsent, None
        assignment, self._assignment = self._assignment, 0
        assert unsent is not None
        loss = self._last_loss = unsent.loss / unsent.total.weight
        return self.exchange.commit(
            self.exchange.reduce(unsent.total, loss, unsent.point, assignment, self._used)
        ).reason
