"""One update, from the script's first call to the optimizer's step. Every kind of training loop drives this."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from paceline.errors import UsageError
from paceline.protocol.step import Assignment, Decision, FurtherUpdate, Reason, Summed
from paceline.protocol.worker.protocol import WorkerProtocol
from paceline.step.bare_gradients import BareGradients
from paceline.step.checks import StepChecks
from paceline.step.exchange import Exchange
from paceline.step.executor import Executor
from paceline.step.gradient import BatchPart, Gradient, Meeting
from paceline.step.joining import Joining
from paceline.step.offers import SKIPPED, Offer, Unstepped
from paceline.step.pass_effects import PassEffects
from paceline.step.result import Step
from paceline.step.seeding import Seeding
from paceline.worker.driver import run

_T = TypeVar("_T")
NO_FIXED_SLICES = (
    "`slices` cannot be honoured for {}, so the result depends on the number of workers and on their deaths. "
    "It needs allreduce, sync without backup workers, or Hybrid, and `batches` over other data than Shards."
)
_RATES_BETWEEN_SLICES = (
    "The script changed the optimizer's rates between two slices of one batch, so its schedule runs faster on a worker "
    "that carries several. Pass the scheduler as `scheduler=`, or step it only if the Step was `applied`."
)
_GRADIENT_DROPPED = (
    "The script made or changed gradients outside any update, as by a bare `loss.backward()` on a batch without "
    "`update`, or by clipping after it. They reach no update. Use accumulate= and clip_norm=; or, if they are only "
    "read, call optimizer.zero_grad() afterwards."
)
_LAST_SLICE_LEFT_OUT = (
    "The script called `backward` on some of this worker's slices of a batch, and not on the last. So the update is "
    "made without its code before optimizer.step(), such as clipping. Call it on each, if need be with weight=0."
)
_EARLIER_CALLS_DROPPED = (
    "The script went on after an error in a pass. The slices or parts of that batch that this worker had accumulated "
    "before it are lost too, and reach no update. To leave out only one, skip it before its backward pass."
)
_HAND_FED_PARTS_LOST = (
    "A fault has undone an update that was accumulated from batches fed by hand. Its earlier batches cannot be run "
    "again, and reach no update. To lose none, read the data through `batches`."
)
_TWICE_WHILE_ACCUMULATING = (
    "With `accumulate`, a second update on a batch covers only its last part. Add the losses, and call `update` once."
)


class Transaction:
    """`begin` and `add`, once for each call that accumulates; then `reduce` and `commit`. Or `abort`.

    For a script that steps its optimizer itself, `offer` and `confirm` take the place of the last two.
    A session has one, and uses it for update after update. The loader tells it which batch the script has.
    """

    def __init__(
        self,
        protocol: WorkerProtocol,
        executor: Executor,
        accumulate: int,
        seeding: Seeding,
        checks: StepChecks,
        fire: Callable[..., None],
    ) -> None:
        self._protocol = protocol
        self._membership = protocol.membership
        self.executor = executor
        self.exchange = Exchange(protocol, executor, checks)
        self.checks = checks
        self.accumulate = accumulate
        self.seeding = seeding
        self._effects = PassEffects(executor, self.exchange, seeding)
        self.joining = Joining(executor.model)
        self._fire = fire
        self._context = executor.backend.context
        self._replica = executor.replica
        self._bare = BareGradients(self._replica)
        self._all_optimizers = tuple(range(len(executor.replica.optimizers)))
        self.gradient: Gradient | None = None
        """From `begin` until `reduce` or `abort`."""
        self.part: BatchPart | None = None
        """None while the script feeds batches of its own."""
        self.local_step = 0
        self._reduced: tuple[Gradient, float, Decision] | None = None
        """Until `commit`: the gradient, its mean loss, and the decision."""
        self.offered: Offer | None = None
        """From `offer` until `confirm`."""
        self._unstepped = Unstepped(self._replica)
        self.meeting = Meeting()
        self.last_step: Step | None = None
        self.is_in_passes = False
        self._has_offered = self._has_dropped = False
        self._redone: tuple[int, int] | None = None
        """The latest batch that came again after an error."""

    @property
    def is_open(self) -> bool:
        """An update has begun, and is neither decided nor given up."""
        return self.gradient is not None or self.offered is not None

    @property
    def hides_gradient(self) -> str:
        """What keeps `offer` from leaving the sum in `grad`, as the user would name it; empty if nothing does."""
        return "a table" if self._replica.inventory.tables else self.executor.backend.hides_gradient

    @property
    def has_unsent_steps(self) -> bool:
        """Only local steps can be."""
        return False

    @property
    def tally(self) -> list[float]:
        """Of the applied updates in the open or last `batches` call."""
        return self._membership.view.tally

    def begin(self, size: int, optimizers: tuple[int, ...] | None = None, can_redo: bool = True) -> Step | None:
        """Before the passes on `size` examples. Gives a Step, which is not applied, if they must be left out.

        Unless the caller `can_redo` it, its forward pass is over, and worthless if the weights are replaced now.
        """
        self.end_offer()
        self._warn_if_dropped()
        if self._unstepped.held:
            self._unstepped.refuse()
        part, loads = self.part, self._membership.loads
        if part and (reason := self._count_call(part)):
            return self.leave_out(reason)
        if not self._all_optimizers:
            raise UsageError("This Session has no optimizer, so it cannot train. Pass one, or use `evaluate`.")
        if part is None and self.gradient is None and not self._begin_hand_fed(can_redo):
            return self.leave_out("stale")
        if not can_redo and self._membership.loads != loads:
            return self.leave_out("retry")
        if optimizers is not None and self.accumulate > 1:
            raise UsageError("accumulate cannot be combined with update(optimizer=...). Use a smaller batch_size.")
        self._replica.check_model(has_run=not can_redo)
        bare = self._take_bare(optimizers or self._all_optimizers)
        if (gradient := self.gradient) is None:
            self._fire("before_step")
            self.executor.clear()
            gradient = self.gradient = Gradient(optimizers or self._all_optimizers, self._loss_scale)
            gradient.may_come_again = part is not None and part.batch.is_shared and not part.batch.updates
            gradient.is_measured = self.checks.is_on
            if part is None:
                self.checks.begin_step()
            if part is None and can_redo:
                self._effects.begin_step()
        else:
            self._go_on(gradient, optimizers or self._all_optimizers)
        gradient.bare = bare
        gradient.calls += 1
        gradient.expected_calls = part.parts * part.batch.slices if part else self.accumulate
        gradient.is_last_call = part.is_last if part else gradient.calls >= self.accumulate
        gradient.begins_slice = part is not None and part.number == 0
        if part is None or part.calls == 1:
            gradient.examples += size
        return None

    def add(self, passes: Callable[..., _T], *arguments: Any) -> _T:
        """Calls `passes(gradient, *arguments)`, such as an executor's `train`. If that raises, it aborts."""
        self.is_in_passes = True
        try:
            return passes(self.gradient, *arguments)
        except BaseException:
            if self.gradient and self.gradient.calls > 1:
                self._redo_earlier_calls()
            self.abort()
            raise
        finally:
            self.is_in_passes = False

    def pause(self) -> None:
        """After passes that were not the update's last, before the script's own code goes on."""
        assert self.gradient is not None
        self._put_aside(self.gradient)
        if self.part and self.part.batch.slices > 1 and not self.gradient.is_scripts:
            self.gradient.rates = self.gradient.rates or self._replica.rates()
        if self.part and self.part.number == self.part.parts - 1:
            self.end_slice()

    def reduce(self) -> None:
        """Sums the gradient with the other workers', and waits for the decision. No weight changes yet."""
        gradient, loss = self._finish_gradient()
        decision = self.exchange.reduce(gradient, loss, self._membership.point, *self._use_batch())
        self._reduced = gradient, loss, decision

    def offer(self) -> None:
        """Sums the gradient, and leaves the sum in `grad` if it can. One that cannot count is decided at once."""
        if not self._protocol.mode.is_lockstep:  # Other workers' updates must not wait for this script.
            assert self.gradient is not None
            self._put_aside(self.gradient)
            self.offered = Offer()
            return
        gradient, loss = self._finish_gradient()
        answer = self.exchange.offer(gradient, loss, self._membership.point, *self._use_batch(), awaits_script=True)
        if isinstance(answer, Summed):
            self._reduced = gradient, loss, Decision("retry")
            self.offered = Offer(answer, not self.hides_gradient, self._replica.rates())
            self.executor.backend.show(answer) if self.offered.is_shown else self._replica.set_gradients({})
        else:
            self._reduced = gradient, loss, answer
            self._replica.clear_gradients()
            self.commit()

    def confirm(self, steps: bool, scale: float = 1.0) -> Step:
        """Commits what was offered, times `scale`, or skips it."""
        offer, self.offered = self.offered, None
        assert offer is not None
        if offer.summed:
            assert self._reduced is not None
            gradient, loss, _ = self._reduced
            self._reduced = gradient, loss, self.exchange.confirm(offer, gradient.optimizers, steps, scale)
        elif not steps:
            return self.leave_out("skipped")
        elif self.gradient:
            self.reduce()
        return self.commit()

    def end_offer(self) -> None:
        """The script goes on. If it has not stepped on what was offered, that is skipped."""
        if self.offered:
            if self.offered.objection:
                raise UsageError(self.offered.objection)
            if not self.offered.is_shown:  # So there is no telling whether the script means to keep it.
                self.exchange.warn_once(SKIPPED)
            self._unstepped.hold()
            self.confirm(steps=False)

    def commit(self, outputs: Any = None) -> Step:
        """Runs the optimizer, or pulls the servers' new weights, if the update counts."""
        assert self._reduced is not None
        (gradient, loss, decision), self._reduced = self._reduced, None
        decision = self.exchange.commit(decision)
        self.local_step += 1
        if self.part is None and decision.reason == "retry" and gradient.calls > 1:
            self.exchange.warn_once(_HAND_FED_PARTS_LOST)
        if self.part and decision.reason in ("retry", "stale"):
            batch = self.part.batch
            batch.is_unfinished = batch.is_shared and batch.updates > 1
            batch.returned = decision.reason if batch.is_shared or batch.updates == 1 else None
        loss, weight = (loss, gradient.weight) if decision.loss is None else (decision.loss, decision.weight)
        reason = decision.reason
        step = Step(loss, outputs, self._membership.step, decision.norm, not reason, reason, weight, decision.tally)
        return self._after_update(step)

    def abort(self) -> None:
        """Drops what has accumulated, and what its passes did to the buffers and the metrics."""
        if self.offered and self.offered.summed:
            self.exchange.commit(Decision("retry"))
        if self.is_open:
            self.offered = self._reduced = None
            self._give_up()

    def flush(self) -> None:
        """Leaves no work that the shared model has not had."""
        self.exchange.warn_if_interrupted()
        self.end_batch()

    def send_leftovers(self) -> None:
        """Sends the local steps of a `batches` loop that the script has broken out of."""

    def leave_out(self, reason: Reason) -> Step:
        """Aborts, and gives the Step that says why."""
        self._give_up()
        self.last_step = Step(float("nan"), None, self._membership.step, None, False, reason)
        return self.last_step

    def join_slices(self, why: str) -> bool:
        """For a step that needs all slices at once. True if this worker runs several, which then come again as one."""
        if self.part is None or self.part.batch.slices == 1:
            return False
        self.joining.require(why)
        self.part.batch.returned = self.part.batch.returned or "retry"
        return True

    def begin_batch(self, assignment: Assignment) -> None:
        """Before each batch of an assignment is loaded."""
        self._has_offered = False
        run(self._protocol.loops.begin_batch())
        self._replica.follow()
        self.checks.begin_step()
        self._effects.begin_step()
        self._unstepped.lift()
        if self._bare.clear():
            self.exchange.warn_once(_GRADIENT_DROPPED)
        self._unstepped.put_back()
        self._effects.watch(assignment, self._membership.step)

    def begin_slice(self, parts: int, *position: int) -> None:
        """Before each slice is loaded."""
        self._effects.begin_slice(parts, *position)

    def end_slice(self) -> None:
        """The next slice starts from the buffers that the step began with. It may be called twice."""
        if self.part and self.part.batch.slices > 1:
            self._effects.end_slice(self.gradient)

    def set_part(self, part: BatchPart | None) -> None:
        """The body of the loop has this now."""
        self.part = part
        self.meeting = Meeting()

    def end_batch(self) -> None:
        """Makes an update of what has accumulated."""
        self.end_offer()
        self._warn_if_dropped()
        if self.gradient is None:
            return
        if self.gradient.is_scripts:
            self.exchange.warn_once(_LAST_SLICE_LEFT_OUT)
            self.offer()
            if self.offered:
                self.confirm(steps=True)
        else:
            self.reduce()
            self.commit()

    def drop_batch(self) -> None:
        """The script has broken out of its loop."""
        self.part = None
        self.abort()

    def end_assignment(self, used: int | None) -> bool:
        """Says whether the coordinator has heard of a step on it."""
        return self._has_offered

    @property
    def _loss_scale(self) -> float:
        return self._membership.view.loss_scale

    def _put_aside(self, gradient: Gradient) -> None:
        gradient.bare = []
        self.executor.put_aside(gradient)
        self._bare.note_left()

    def _use_batch(self) -> tuple[int, int | None, FurtherUpdate | None]:
        """What Ready says of the batch behind the gradient that is about to be offered."""
        if self.part is None:
            return 0, None, None
        batch, given = self.part.batch, self.part.batch.assignment
        is_further = batch.updates and batch.is_shared
        further = FurtherUpdate(given.number, batch.span, given.done + batch.updates) if is_further else None
        self._has_offered = True
        batch.updates += 1
        return given.number if batch.updates == 1 else 0, batch.used_after, further

    def _take_bare(self, optimizers: tuple[int, ...]) -> list[tuple[Tensor, Tensor]]:
        bare = self._bare.take(optimizers)
        if bare:
            inventory = self._replica.inventory
            self.executor.check_bare(inventory.entries[inventory.index_of[id(bare[0][0])]].name)
        return bare

    def _after_update(self, step: Step) -> Step:
        self.last_step, self.meeting = step, Meeting()
        self._fire("after_step", step)
        self._bare.note_left()
        if self.part is None or len(self._all_optimizers) > 1:  # The next update may come with no new batch.
            self._replica.writes.begin("after an update")
        return step

    def _give_up(self) -> None:
        if self.gradient is not None:
            self.gradient = None
            self.executor.meter.reset()
            self.executor.backend.abort()
        self.meeting = Meeting()
        self._replica.undo_passes()
        self._bare.note_left()

    def _redo_earlier_calls(self) -> None:
        """A pass has raised, and its gradients cannot be told from theirs. An error that comes back is not retried."""
        part = self.part
        batch = (part.batch.assignment.number, part.batch.used_before) if part else None
        if part and batch != self._redone and not part.batch.updates:
            self._redone, part.batch.returned, part.batch.is_redone = batch, "retry", True
            part.calls -= 1
        else:
            self._has_dropped = True

    def _warn_if_dropped(self) -> None:
        """Only once the script has gone on after the error."""
        if self._has_dropped:
            self._has_dropped = False
            self.exchange.warn_once(_EARLIER_CALLS_DROPPED)

    def _count_call(self, part: BatchPart) -> Reason | None:
        """Gives the reason if this call on `part` must not make an update."""
        batch = part.batch
        part.calls += 1
        if part.calls > 1:
            self.join_slices("The script makes several updates on one batch")
            if self.accumulate > 1:
                self.exchange.warn_once(_TWICE_WHILE_ACCUMULATING)
            batch.is_unfinished = batch.is_shared and batch.updates > 0 and batch.returned is not None
        return batch.returned or ("stale" if part.calls <= batch.assignment.done else None)

    def _go_on(self, gradient: Gradient, optimizers: tuple[int, ...]) -> None:
        """Before a further call that adds to `gradient`."""
        if optimizers != gradient.optimizers:
            self.abort()
            raise UsageError(
                "Two slices of one batch update different optimizers. A worker may carry several slices, so choose "
                "the optimizer by session.global_step, and not by a count of the loop's turns."
            )
        if gradient.rates and gradient.rates != self._replica.rates():
            self.exchange.warn_once(_RATES_BETWEEN_SLICES)
        self.executor.take_back(gradient)

    def _begin_hand_fed(self, can_redo: bool) -> bool:
        is_first, cluster = not self._protocol.loops.hand_fed, self._context.cluster
        may_step = run(self._protocol.loops.begin_hand_fed_step(can_redo))
        if may_step and is_first:
            self.seeding.hand_fed(*(() if cluster.is_chief else ("worker", cluster.index, self._membership.step)))
            if self._membership.view.slices:
                self.exchange.warn_once(NO_FIXED_SLICES.format("batches that the script feeds by hand"))
        return may_step

    def _finish_gradient(self) -> tuple[Gradient, float]:
        gradient, part = self.gradient, self.part
        assert gradient is not None
        self.executor.take_back(gradient)
        gradient.gathered_from = -1 if self.meeting.is_incomplete else self.meeting.workers
        gradient.is_joined = part is not None and part.batch.is_joined
        self.gradient = None
        loss = self._effects.finish(gradient, part)
        gradient.batch, gradient.is_repeatable = part.batch if part else None, self.seeding.is_repeatable
        return gradient, loss
