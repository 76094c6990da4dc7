"""Steps under a local-update strategy: each is applied to this worker alone, and a period ends in one exchange."""

import math
from dataclasses import dataclass
from typing import Any

from paceline.errors import DataError
from paceline.protocol import messages as m
from paceline.protocol.commits import MAX_SKIPPED_IN_A_ROW
from paceline.protocol.journal import Progress, tallied
from paceline.session.hook import Step
from paceline.session.learner import Gradient
from paceline.session.stepper import Stepper
from paceline.strategies.center import Centered


@dataclass
class _Unsent:
    """The local steps since the last exchange."""

    place: m.Place
    total: Gradient
    """As one gradient, whose weight is the number of steps."""
    loss: float = 0.0


class LocalStepper(Stepper):
    def __init__(self, *arguments: Any, clip_norm: float | None, scales_loss: bool) -> None:
        super().__init__(*arguments)
        assert isinstance(self._seat.engine, Centered)
        self._engine, self._clip_norm, self._scales_loss = self._seat.engine, clip_norm, scales_loss
        self._unsent: _Unsent | None = None
        self._lease = self._skipped = 0
        self._used: int | None = None
        self._on_this_batch = 0
        self._on_a_batch = len(self._everything)
        """The optimizer steps that the loop body takes, as far as is known. The exchange follows the last."""
        self._own = Progress()
        """For the loss scale, which is each worker's own."""

    @property
    def has_unsent_steps(self) -> bool:
        return self._unsent is not None

    @property
    def tally(self) -> list[float]:
        return tallied(super().tally, self._unsent.total.tally if self._unsent else [])

    @property
    def _loss_scale(self) -> float:
        return self._own.loss_scale if self._scales_loss else 1.0

    def begin_batch(self, deal: m.Deal, seed: tuple[int, ...]) -> None:
        super().begin_batch(deal, seed)
        self._lease = deal.number
        self._on_a_batch, self._on_this_batch = self._on_this_batch or self._on_a_batch, 0

    def end_deal(self, used: int | None) -> bool:
        self._used = used
        if self._unsent:
            self._send()
        offered, self._lease = not self._lease, 0
        return offered

    def drop_batch(self) -> None:
        if self.held:
            self._used = self.held.turn.used_after if self.held.stepped else self.held.turn.used_before
        self._lease = self._lease if self._unsent else 0
        super().drop_batch()

    def settle(self) -> None:
        if self._unsent and self._unsent.place != self._seat.place:
            self._send()
            self._deal = None

    def flush(self) -> None:
        super().flush()
        if self._unsent:
            self._send()

    def _admit(self, can_redo: bool) -> bool:
        return not self._seat.link.view.stop if self._unsent and self.held is None else super()._admit(can_redo)

    def _exchange(self, outputs: Any) -> Step:
        seat, held = self._seat, self.held
        gradient, loss = self.learner.finish()
        norm = self._engine.step_locally(gradient.optimizers, self._clip_norm) if math.isfinite(loss) else math.nan
        reason: m.Reason | None = None if math.isfinite(norm) else "nonfinite"
        self._count(gradient, loss, applied=reason is None)
        if held:
            self._used = held.turn.used_after
        unsent, period = self._unsent, seat.terms.mode.period or 1
        if held and unsent and held.turn.is_last and self._on_this_batch == self._on_a_batch:
            lease, refusal = self._lease, self._send()
            held.returned, reason = refusal if lease and refusal != "nonfinite" else None, refusal or reason
        elif not held and unsent and unsent.total.weight >= period * len(self._everything):
            reason = self._send() or reason
        step = Step(loss, outputs, seat.step, norm, not reason, reason, gradient.weight, gradient.tally)
        self._fire("after_step", step)
        return step

    def _count(self, gradient: Gradient, loss: float, applied: bool) -> None:
        self.local_step += 1
        self._on_this_batch += len(gradient.optimizers) if self.held else 0
        self._skipped = 0 if applied else self._skipped + 1
        if gradient.weight:
            self._own.rescale(applied)
        if not applied:
            self._seat.replica.buffers.restore()
            if self._skipped >= MAX_SKIPPED_IN_A_ROW:
                raise DataError(
                    f"{self._skipped} local steps in a row were skipped, as their loss or gradient was not finite "
                    "or had no weight. Lower the learning rate, or check the data."
                )
            return
        self._seat.script.advance_locally(gradient.optimizers)
        unsent = self._unsent = self._unsent or _Unsent(self._seat.place, Gradient(self._everything, 1.0))
        total = unsent.total
        total.weight, total.examples = total.weight + 1, total.examples + gradient.examples
        total.scored, total.tally = total.scored or gradient.scored, tallied(total.tally, gradient.tally)
        unsent.loss += loss

    def _send(self) -> m.Reason | None:
        unsent, self._unsent, lease, self._lease = self._unsent, None, self._lease, 0
        assert unsent is not None
        ready = self._ready(unsent.total, unsent.loss / unsent.total.weight, unsent.place, lease)
        ready.used = self._used
        return self._offer(ready).reason
