"""Follows what a step's passes do beside the gradient: to buffers, to parameters and to the random generators."""

from paceline.protocol.step import Assignment
from paceline.step.exchange import Exchange
from paceline.step.executor import Executor
from paceline.step.gradient import BatchPart, Gradient
from paceline.step.seeding import Seeding


class PassEffects:
    """The transaction tells it when a step and each of its slices begin and end."""

    def __init__(self, executor: Executor, exchange: Exchange, seeding: Seeding) -> None:
        self._executor = executor
        self._replica = executor.replica
        self._exchange = exchange
        self._seeding = seeding
        self._has_peers = executor.backend.context.cluster.coordinator is not None
        self._is_watched = False

    def watch(self, assignment: Assignment | None, step: int) -> None:
        """Decides whether to find out if this batch's result depends on the size of its slices."""
        # Looking at the generators takes time, so on equal slices a sample of the steps must do.
        is_due = assignment is not None and (assignment.portion is not None or step < 16 or step % 15 == 0)
        self._is_watched = self._has_peers and is_due

    def begin_step(self) -> None:
        """What the passes do from now on can be shared or undone."""
        self._replica.buffers.begin_step()
        self._replica.writes.begin("step")

    def begin_slice(self, parts: int, *position: int) -> None:
        """Before each slice is loaded."""
        self._seeding.begin_slice(parts, *position, watch=self._is_watched)

    def end_slice(self, gradient: Gradient | None) -> None:
        """After one of several. The next starts from the buffers that the step began with."""
        self._follow_model()
        self._replica.writes.end_slice(gradient.weight - gradient.weight_of_slices if gradient else 0)
        self._executor.end_slice(gradient)

    def finish(self, gradient: Gradient, part: BatchPart | None) -> float:
        """After the last pass. Gives the mean loss.

        The host asks the device for all the numbers that it needs, and only then waits for any.
        """
        replica = self._replica
        weight, is_sliced = gradient.weight - gradient.weight_of_slices, part is not None and part.batch.slices > 1
        self._follow_model()
        if is_sliced:
            self._finish_writes(weight)
            self._executor.end_slice(gradient)
        self._executor.finish(gradient)
        losses = gradient.ask_losses(replica.readings)
        written = replica.buffers.ask_were_written(replica.readings) if part and self._is_watched else None
        if not is_sliced:
            replica.writes.ask_for_changes(replica.readings)
        self._exchange.prepare(gradient)
        if not is_sliced:
            self._finish_writes(weight)
        if part and written:
            drew, gradient.draws = self._seeding.end_slice()
            gradient.size_matters = drew or part.batch.is_random or bool(replica.writes.pending) or any(written.get())
        return gradient.mean_loss(losses)

    def _follow_model(self) -> None:
        """The passes may have registered or resized tensors."""
        if self._replica.writes.is_on:
            self._replica.follow()
            self._replica.buffers.check()

    def _finish_writes(self, weight: float) -> None:
        if self._replica.writes.is_on:
            self._replica.writes.end_slice(weight)
            self._replica.writes.finish()
