"""The session behind a framework's loop."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn, optim

from paceline.errors import UsageError
from paceline.protocol.spec import Phase, ProgramPoint
from paceline.session.session import Session
from paceline.state import State
from paceline.step.padded_labels import divisors
from paceline.step.result import Step
from paceline.tensors.optimizer_states import as_state_dict
from paceline.tensors.tree import detach


class FrameworkSession(Session):
    """One `batches` call is one of the framework's epochs. A script may use it as any Session."""

    def __init__(self, model: nn.Module, optimizers: list[optim.Optimizer], **options: Any) -> None:
        self._place = State(skipped=(0, 0), ended=0)
        """An epoch with the number of its batches to pass over; and how many epochs' closing code has run."""
        options["state"] = {"place": self._place, **options["state"]}
        super().__init__(model, optimizers, **options)
        self._transaction = self._runtime.transaction
        if self._protocol.mode.servers or not self._protocol.mode.slices_batches:
            self.abandon()
            raise UsageError(
                f"The strategy {self.strategy.name} does not work with a framework's own loop, which reads the "
                "optimizer's state and counts steps on every worker. Use allreduce or Hybrid, without servers."
            )
        self._runtime.loader.ends_together = True
        self._is_on_chief = False
        self._has_ended = False
        """The present epoch's closing code had run before the checkpoint that this job has resumed from."""

    @property
    def is_open(self) -> bool:
        """Until it is closed or abandoned."""
        return self._runtime.is_open

    @property
    def is_live(self) -> bool:
        """The script is where the job is, and not replaying epochs that are over."""
        return self.has_caught_up and not self._has_ended

    @property
    def has_caught_up(self) -> bool:
        """The script has come to the job's latest epoch."""
        return self.is_active and self._protocol.loops.is_live

    @property
    def is_shown(self) -> bool:
        """The whole batch's gradient waits for the optimizer's step."""
        return self._transaction.offered is not None

    @property
    def hides_gradient(self) -> bool:
        """That gradient is never in `grad`."""
        return bool(self._transaction.hides_gradient)

    @property
    def is_last_slice(self) -> bool:
        """Of those that this worker carries of the present batch."""
        return self._transaction.part is None or self._transaction.part.is_last

    @property
    def slice_size(self) -> int:
        """The examples of the present slice."""
        return self._transaction.part.size if self._transaction.part else 0

    @property
    def is_before_backward(self) -> bool:
        """The script has a slice, and has yet to call `backward` for it."""
        return self._transaction.part is not None and not self._transaction.part.calls

    @property
    def is_within_update(self) -> bool:
        """The present batch is not decided yet."""
        part = self._transaction.part
        return self._transaction.is_open or (part is not None and not part.batch.updates)

    @property
    def epochs_begun(self) -> int:
        """How many `batches` calls the script has made or skipped."""
        return self._protocol.membership.point.call

    def warn_once(self, text: str) -> None:
        """Once in a session."""
        self._transaction.exchange.warn_once(text)

    def skip_to(self, epoch: int, batches: int = 0) -> None:
        """The framework has loaded a checkpoint of its own, and goes on after so many global batches of `epoch`.

        The batches count only in a new run. Otherwise the run knows its place.
        """
        if epoch > self.epochs_begun:
            self._protocol.membership.move_to(ProgramPoint(epoch, True))
        if batches and self.is_active and not self.global_step:
            self._place.skipped = (epoch, batches)

    def slices_of(self, loader: Any) -> Iterator[Any]:
        """This worker's slices of the next epoch. It ends for all workers once one has left it."""
        if hasattr(loader.dataset, "set_epoch"):
            loader.dataset.set_epoch(self.epochs_begun)
        for data in self.batches(loader):
            part, position = self._transaction.part, self.position
            assert part and position
            epoch, skipped = self._place.skipped
            if position.epoch == epoch and position.done <= skipped:
                part.calls = 1
            else:
                self._has_ended = self._place.ended >= self.epochs_begun
                yield data
        self._has_ended = self._runtime.script.is_before_resume_point or self._place.ended >= self.epochs_begun

    def end_epoch(self) -> None:
        """After the framework's code that follows an epoch, or in its place. A resume will not run that again."""
        runtime, call = self._runtime, self.epochs_begun
        runtime.loader.leave()
        if call and not self.should_stop:
            runtime.script.reach(call, Phase.EPOCH_ENDED)
            if self.is_live and self.directory:
                self._place.ended = call
                runtime.script.settle(call, Phase.EPOCH_ENDED)
        self._has_ended = False

    def offer(
        self, loss: Tensor, weight: Any = None, tally: Sequence[float] = (), optimizer: optim.Optimizer | None = None,
        labels: Any = None,
    ) -> None:  # fmt: skip
        """As `backward`, and `tally` is summed into the Step's.

        The frameworks pass on no `weight`. So it is what the loss's cross entropy divides by, or else `labels`.
        """
        if weight is None:
            found = set(divisors(loss))
            weight = found.pop() if len(found) == 1 else labels
        self._has_ended, self._place.ended = False, 0
        with self._runtime.call(beside_a_loop=True):
            self._runtime.take_optimizer_steps()
            self._runtime.own_loop.backward(*self._checked(loss, weight, optimizer), tally)

    def outcome(self) -> Step | None:
        """After `offer` and any step: the batch's Step, or None if more of it is to come."""
        step = self.last_step
        return step if step and not self.is_shown and step.reason in (None, "nonfinite") else None

    def clip_grad_norm(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        """As PyTorch's function, also where no worker has the whole gradient."""
        if not self.hides_gradient:
            return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
        trained = (p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"])
        if norm_type != 2 or not {id(p) for p in trained if p.requires_grad} <= set(map(id, parameters)):
            raise UsageError("Under Hybrid, gradients are clipped only by the 2-norm of all of them. Clip so, or not.")
        return torch.tensor(self._runtime.own_loop.clip(max_norm) if self.is_shown else math.nan)

    def meet(self, rows: Tensor) -> Tensor:
        """The rows of the workers that call it at the same moment. Unlike `gather`, it never joins slices."""
        with self._runtime.sharing_values():
            return self._runtime.sharing.meet(rows)

    def on_chief(self, name: str, action: Callable[[], Any]) -> tuple[bool, Any]:
        """Has the chief run `action`, or if that dies, the next one. Gives whether that was here, and the result.

        A script that is replaying runs nothing.
        """
        is_direct = self._is_on_chief or self.is_within_update or self.cluster.coordinator is None
        if is_direct or not self.is_live:
            return (True, action()) if self.is_live and self.is_chief else (False, None)
        has_run = False

        def run() -> Any:
            nonlocal has_run
            has_run = self._is_on_chief = self.is_chief
            try:
                return action() if has_run else None
            finally:
                self._is_on_chief = False

        result = self.once(name, run)
        return has_run, result

    @contextmanager
    def whole_optimizers(self) -> Iterator[None]:
        """Within it, each optimizer's `state_dict()` is whole, also under Hybrid."""
        if not (self.is_open and self._protocol.mode.is_sharded):
            yield
            return
        states = self._runtime.gather_state().shared.optimizers
        for optimizer, by_name in zip(self.optimizers, states, strict=True):
            whole = detach(as_state_dict(optimizer, self._runtime.setup.replica.inventory, by_name))
            vars(optimizer)["state_dict"] = whole.copy
        try:
            yield
        finally:
            for optimizer in self.optimizers:
                del vars(optimizer)["state_dict"]
