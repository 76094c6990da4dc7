"""One update, from the script's call to the coordinator's decision."""

import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.coordinator.link import RetiredError
from paceline.data import batch
from paceline.data.base import Slice
from paceline.data.randomness import derive_seed
from paceline.errors import PacelineWarning, UsageError
from paceline.protocol import messages as m
from paceline.session.hook import Step
from paceline.session.learner import Gradient, Learner
from paceline.session.seat import Seat
from paceline.strategies.base import Unavailable
from paceline.tensors import tree
from paceline.tracing import phases

_SCORED_SLICES = 4096


@dataclass
class Turn:
    """One batch of a deal. A count is what the coordinator hears as `used`."""

    loaded: Slice
    is_last: bool
    used_before: int
    used_after: int | None


@dataclass
class Held:
    """The batch, or the part of one, that the loop body has."""

    deal: int
    size: int
    parts: int
    is_last: bool
    turn: Turn
    stepped: bool = False
    offered: bool = False
    returned: m.Reason | None = None
    """Why the batch will come again. Until it does, a further update on it must not count."""


class Stepper:
    def __init__(
        self,
        seat: Seat,
        learner: Learner,
        accumulate: int,
        seed: int,
        fire: Callable[..., None],
        anchor: Callable[[], None],
    ) -> None:
        self._seat, self.learner, self.accumulate, self._seed = seat, learner, accumulate, seed
        self._fire, self._anchor, learner.overlapping = fire, anchor, seat.engine.overlapping
        self._device = seat.engine.context.device
        parameters = seat.replica.inventory.parameters
        self.float_dtype = next((p.dtype for p in parameters if p.is_floating_point()), torch.get_default_dtype())
        self._everything = tuple(range(len(seat.replica.optimizers)))
        self.held: Held | None = None
        self.local_step = 0
        self.hand_fed = False
        """Steps were taken since the last `batches` call."""
        self.is_out_of_date = False
        """Other workers may have gone far while this one evaluated."""
        self._scores: dict[object, deque[bytes]] = {None: deque(maxlen=_SCORED_SLICES)}
        self._deal: m.Deal | None = None
        self._anchored = self._offered = False
        self._gradients = 0
        self._digest = ""
        self._warned_of_rates = self._was_interrupted = False

    @property
    def is_accumulating(self) -> bool:
        return self.learner.gradient is not None

    @property
    def has_unsent_steps(self) -> bool:
        return False

    @property
    def tally(self) -> list[float]:
        return self._seat.link.view.tally

    @property
    def _loss_scale(self) -> float:
        return self._seat.link.view.loss_scale

    def to_device(self, data: Any) -> Any:
        return batch.to_device(data, self._device, self.float_dtype)

    def take_scores(self, reader: object) -> list[Any]:
        """The metric states since `reader` last asked."""
        unread = self._scores.setdefault(reader, deque(maxlen=_SCORED_SLICES))
        states = [tree.loads(state) for state in unread]
        unread.clear()
        return states

    def enter_call(self) -> None:
        self.hand_fed = self._anchored = False

    def next_deal(self) -> m.Deal | None:
        """The one that came with the last decision, if it still stands."""
        deal, self._deal, seat = self._deal, None, self._seat
        if deal is None or seat.link.view.stop:
            return None
        # With several optimizers, each update pulled only its own parameters.
        if (self.is_out_of_date or len(self._everything) > 1) and seat.terms.mode.quorum is not None:
            with suppress(Unavailable):
                seat.engine.refresh()
        self.is_out_of_date = False
        return deal

    def begin_batch(self, deal: m.Deal, seed: tuple[int, ...]) -> None:
        self._offered = False
        self._seat.step = self._seat.link.view.step
        self._begin_training()
        if deal.parts > 1 or self._seat.engine.context.cluster.num_workers > 1:
            self._reseed(*seed)

    def end_deal(self, used: int | None) -> bool:
        """Says whether the coordinator has heard of a step on them."""
        return self._offered

    def decorrelate(self) -> None:
        """Before the forward pass of a first hand-fed `update`, which is over when we are called."""
        if self.held is None and not self.hand_fed:
            self._reseed("first pass", self._seat.engine.context.cluster.index, self._seat.step)

    def drop_batch(self) -> None:
        self.held = self._deal = None
        self.learner.discard()

    def step(self, inputs: Any, targets: Any) -> Step:
        inputs, targets = self.to_device((inputs, targets))
        size = batch.count(inputs, targets)
        if self.held and self.held.returned:
            return self._unapplied(self.held.returned)
        while True:
            is_first = self.held is None and not self.local_step
            if not self._admit(can_redo=True):
                return self._unapplied("stale")
            if is_first and self._seat.engine.context.cluster.num_workers > 1:
                self._digest = batch.digest((inputs, targets))
            calls = self._begin(self._everything, size)
            try:
                outputs = self.learner.learn(inputs, targets, size, calls)
            except BaseException:
                self.learner.discard()
                raise
            step = self._finish(outputs)
            # Inside `batches` the batch is dealt again. A batch fed by hand is ours to try again.
            if step.reason != "retry" or self.held is not None:
                return step

    def update(self, loss: Tensor, weight: float | None, optimizers: tuple[int, ...] | None) -> Step:
        if self.held and self.held.returned:
            return self._unapplied(self.held.returned)
        adoptions = self._seat.adoptions
        if not self._admit(can_redo=False):
            return self._unapplied("stale")
        if self._seat.adoptions != adoptions:
            return self._unapplied("retry")  # The loss is of weights that have just been replaced.
        if optimizers is not None and self.accumulate > 1:
            raise UsageError("accumulate cannot be combined with update(optimizer=...). Use a smaller batch_size.")
        size = self.held.size if self.held else 0
        calls = self._begin(optimizers or self._everything, size)
        try:
            self.learner.backward(loss, (size or 1) if weight is None else weight, calls)
        except BaseException:
            self.learner.discard()
            raise
        return self._finish(None, loss)

    def end_batch(self) -> None:
        """Makes an update of what has accumulated."""
        if self.learner.gradient is not None:
            self._exchange(None)

    def flush(self) -> None:
        """Leaves no work that the shared model has not had."""
        if self._was_interrupted:
            self._was_interrupted = False
            warnings.warn(
                f"sys.exit or Ctrl-C came in the middle of the update after step {self._seat.step}, so this worker's "
                "weights, and a checkpoint of them, may lack part of it. Have the signal handler call request_stop().",
                PacelineWarning,
                stacklevel=2,
            )
        self.end_batch()

    def settle(self) -> None:
        """Sends the local steps of a `batches` loop that the script has broken out of."""

    def pool(self, key: str, values: Tensor) -> Tensor:
        with suppress(RetiredError):  # The gradient will be turned away, and the worker will rejoin then.
            pooled = self._seat.link.call(m.Pool(key, values.tolist()))
            assert isinstance(pooled, m.Pooled)
            return values.new_tensor(pooled.values)
        return values.clone()

    def unit(self) -> float:
        gradient = self.learner.gradient
        return gradient.unit / gradient.loss_scale if gradient and gradient.unit else 1.0

    def _admit(self, can_redo: bool) -> bool:
        """Before a hand-fed step, comes to a boundary if need be. False if the job is past this step."""
        seat = self._seat
        if not self._everything:
            raise UsageError("This Session has no optimizer, so it cannot train. Pass one, or use `evaluate`.")
        if self.held is not None or self.learner.gradient is not None:
            return True
        if not self.hand_fed or seat.link.view.attention:
            answer = seat.wait("step", refresh=can_redo)
            seat.step = answer.step if isinstance(answer, m.End) else seat.link.view.step
            if isinstance(answer, m.End):
                return False
        if seat.link.view.stop:
            return False
        self._begin_training()
        if not self.hand_fed and not seat.engine.context.cluster.is_chief:
            self._reseed("worker", seat.engine.context.cluster.index, seat.step)
        self.hand_fed = True
        return True

    def _begin_training(self) -> None:
        seat = self._seat
        seat.script.train()
        if not self._anchored:
            self._anchored = True
            if seat.terms.mode.anchored and seat.link.view.lead:
                self._anchor()
        seat.release_held()

    def _reseed(self, *parts: int | str) -> None:
        """Scripts seed all workers alike, which would give every slice the same dropout mask."""
        seed = derive_seed("step", self._seed, *parts)
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _begin(self, optimizers: tuple[int, ...], size: int) -> int:
        """Gives the number of calls that will make up this update."""
        if self.learner.gradient is None:
            self._fire("before_step")
        gradient, held = self.learner.begin(optimizers, self._loss_scale), self.held
        gradient.is_last_call = held.is_last if held else gradient.calls >= self.accumulate
        if held is None or not held.stepped:
            gradient.examples += size
        if held is None:
            return self.accumulate
        held.stepped = True
        return held.parts

    def _finish(self, outputs: Any, loss: Tensor | None = None) -> Step:
        gradient = self.learner.gradient
        assert gradient is not None
        if gradient.is_last_call:
            return self._exchange(outputs)
        own = loss if loss is not None else gradient.losses[-1][0] if gradient.losses else torch.tensor(torch.nan)
        return Step(own.item(), outputs, self._seat.step, None, False, "accumulating")

    def _exchange(self, outputs: Any) -> Step:
        seat, held = self._seat, self.held
        gradient, loss = self.learner.finish()
        lease = held.deal if held and not held.offered else 0
        if held:
            held.offered = self._offered = True
        ready = self._ready(gradient, loss, seat.place, lease)
        ready.used = held.turn.used_after if held else None
        decision = self._offer(ready)
        self.local_step += 1
        if held and lease and decision.reason in ("retry", "stale"):
            held.returned = decision.reason
        loss, weight = (loss, gradient.weight) if decision.loss is None else (decision.loss, decision.weight)
        step = Step(
            loss, outputs, seat.step, decision.norm, not decision.reason, decision.reason, weight, decision.tally
        )
        self._fire("after_step", step)
        return step

    def _ready(self, gradient: Gradient, loss: float, place: m.Place, lease: int) -> m.Ready:
        self._gradients += 1
        ready = m.Ready(self._gradients, place, lease, gradient.optimizers, 0, gradient.weight, loss, gradient.examples)
        ready.rates, ready.tally = self._seat.replica.rates(), gradient.tally
        ready.sent, ready.unpacked = self._seat.engine.traffic
        ready.spent = phases.spent()
        ready.digest, self._digest = self._digest, ""
        if gradient.scored:
            ready.scores = tree.dumps(self.learner.meter.take())
        return ready

    def _offer(self, ready: m.Ready) -> m.Decision:
        seat = self._seat
        phases.enter("exchange")
        try:
            decision = seat.engine.exchange(ready)
        except RetiredError:
            seat.rejoin()
            decision = m.Decision("retry")
        except BaseException as error:
            self._was_interrupted = not isinstance(error, Exception)
            seat.replica.buffers.restore()
            raise
        phases.enter("compute")
        self._take_in(decision)
        return decision

    def _take_in(self, decision: m.Decision) -> None:
        seat = self._seat
        if decision.reason:
            seat.replica.buffers.restore()
        if decision.reason == "retry":
            self._deal, seat.link.view.attention = None, True
            return
        self._deal, seat.step = decision.deal or self._deal, seat.link.view.step
        seat.follow()
        for unread in self._scores.values():
            unread += decision.scores
        if decision.same_batches:
            warnings.warn(
                "Every worker fed the same first batch, so all but one of them work for nothing. Draw other "
                "examples on each, with session.cluster.index as a seed; or let session.batches share the data.",
                PacelineWarning,
                stacklevel=2,
            )
        if decision.rates is not None and not self._warned_of_rates:
            self._warned_of_rates = True
            warnings.warn(
                "This worker's optimizer has other rates or groups than the chief's, which are the ones used. "
                "Pass a scheduler that steps with each update as `scheduler=`, and any other in `state=`.",
                PacelineWarning,
                stacklevel=2,
            )

    def _unapplied(self, reason: m.Reason) -> Step:
        self._seat.replica.buffers.restore()
        return Step(float("nan"), None, self._seat.step, None, False, reason)
