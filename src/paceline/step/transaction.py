"""One update, from the script's first call to the optimizer's step. Every kind of training loop drives this."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from paceline.data.randomness import derive_seed
from paceline.errors import UsageError
from paceline.protocol.step import Assignment, Decision, Reason
from paceline.protocol.worker.protocol import WorkerProtocol
from paceline.step.exchange import Exchange
from paceline.step.executor import Executor
from paceline.step.gradient import BatchPart, Gradient
from paceline.step.result import Step
from paceline.worker.driver import run

_T = TypeVar("_T")


class Transaction:
    """`begin` and `add`, once for each call that accumulates; then `reduce` and `commit`. Or `abort`.

    A session has one, and uses it for update after update. The loader tells it which batch the script has.
    """

    def __init__(
        self, protocol: WorkerProtocol, executor: Executor, accumulate: int, seed: int, fire: Callable[..., None]
    ) -> None:
        self._protocol = protocol
        self._membership = protocol.membership
        self.executor = executor
        self.exchange = Exchange(protocol, executor)
        self.accumulate = accumulate
        self._seed = seed
        self._fire = fire
        self._context = executor.backend.context
        self._all_optimizers = tuple(range(len(executor.replica.optimizers)))
        self.gradient: Gradient | None = None
        """From `begin` until `reduce` or `abort`."""
        self.part: BatchPart | None = None
        """None while the script feeds batches of its own."""
        self.local_step = 0
        self._reduced: tuple[Gradient, float, int, Decision] | None = None
        """Until `commit`: the gradient, its mean loss, the assignment that it uses up, and the decision."""
        self._has_offered = False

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
        part, loads = self.part, self._membership.loads
        if part and part.returned:
            return self._unapplied(part.returned)
        if not self._all_optimizers:
            raise UsageError("This Session has no optimizer, so it cannot train. Pass one, or use `evaluate`.")
        if part is None and self.gradient is None and not self._begin_hand_fed(can_redo):
            return self._unapplied("stale")
        if not can_redo and self._membership.loads != loads:
            return self._unapplied("retry")
        if optimizers is not None and self.accumulate > 1:
            raise UsageError("accumulate cannot be combined with update(optimizer=...). Use a smaller batch_size.")
        if self.gradient is None:
            self._fire("before_step")
            self.executor.clear()
            self.gradient = Gradient(optimizers or self._all_optimizers, self._loss_scale)
        gradient = self.gradient
        gradient.calls += 1
        gradient.expected_calls = part.parts if part else self.accumulate
        gradient.is_last_call = part.is_last if part else gradient.calls >= self.accumulate
        if part is None or not part.stepped:
            gradient.examples += size
        if part:
            part.stepped = True
        return None

    def add(self, passes: Callable[..., _T], *arguments: Any) -> _T:
        """Calls `passes(gradient, *arguments)`, such as an executor's `train`. If that raises, it aborts."""
        try:
            return passes(self.gradient, *arguments)
        except BaseException:
            self.abort()
            raise

    def reduce(self) -> None:
        """Sums the gradient with the other workers', and waits for the decision. No weight changes yet."""
        gradient, loss = self._finish_gradient()
        part = self.part
        assignment = part.assignment if part and not part.offered else 0
        if part:
            part.offered = self._has_offered = True
        used = part.batch.used_after if part else None
        decision = self.exchange.reduce(gradient, loss, self._membership.point, assignment, used)
        self._reduced = gradient, loss, assignment, decision

    def commit(self, outputs: Any = None) -> Step:
        """Runs the optimizer, or pulls the servers' new weights, if the update counts."""
        assert self._reduced is not None
        (gradient, loss, assignment, decision), self._reduced = self._reduced, None
        decision = self.exchange.commit(decision)
        self.local_step += 1
        if self.part and assignment and decision.reason in ("retry", "stale"):
            self.part.returned = decision.reason
        loss, weight = (loss, gradient.weight) if decision.loss is None else (decision.loss, decision.weight)
        reason = decision.reason
        step = Step(loss, outputs, self._membership.step, decision.norm, not reason, reason, weight, decision.tally)
        self._fire("after_step", step)
        return step

    def abort(self) -> None:
        """Drops what has accumulated, and what its passes did to the buffers and the metrics."""
        if self.gradient is not None:
            self.gradient = None
            self.executor.meter.reset()
            self.executor.replica.buffers.restore()

    def flush(self) -> None:
        """Leaves no work that the shared model has not had."""
        self.exchange.warn_if_interrupted()
        self.end_batch()

    def send_leftovers(self) -> None:
        """Sends the local steps of a `batches` loop that the script has broken out of."""

    def begin_batch(self, assignment: Assignment, *position: int) -> None:
        """Before each batch of an assignment is loaded."""
        self._has_offered = False
        run(self._protocol.loops.begin_batch())
        if assignment.parts > 1 or self._context.cluster.num_workers > 1:
            self.reseed(*position)

    def set_part(self, part: BatchPart | None) -> None:
        """The body of the loop has this now."""
        self.part = part

    def end_batch(self) -> None:
        """Makes an update of what has accumulated."""
        if self.gradient is not None:
            self.reduce()
            self.commit()

    def drop_batch(self) -> None:
        """The script has broken out of its loop."""
        self.part = None
        self.abort()

    def end_assignment(self, used: int | None) -> bool:
        """Says whether the coordinator has heard of a step on it."""
        return self._has_offered

    def reseed(self, *parts: int | str) -> None:
        """Scripts seed all workers alike, which would give every slice the same dropout mask."""
        seed = derive_seed("step", self._seed, *parts)
        torch.default_generator.manual_seed(seed)
        if self._context.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    @property
    def _loss_scale(self) -> float:
        return self._membership.view.loss_scale

    def _begin_hand_fed(self, can_redo: bool) -> bool:
        is_first, cluster = not self._protocol.loops.hand_fed, self._context.cluster
        may_step = run(self._protocol.loops.begin_hand_fed_step(can_redo))
        if may_step and is_first and not cluster.is_chief:
            self.reseed("worker", cluster.index, self._membership.step)
        return may_step

    def _finish_gradient(self) -> tuple[Gradient, float]:
        gradient, self.gradient = self.gradient, None
        assert gradient is not None
        self.executor.finish(gradient)
        return gradient, gradient.mean_loss()

    def _unapplied(self, reason: Reason) -> Step:
        self.executor.replica.buffers.restore()
        return Step(float("nan"), None, self._membership.step, None, False, reason)
