"""Makes a `scheduler=` advance once for each applied update, whoever else calls its `step`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import wraps
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from paceline.errors import UsageError
from paceline.tensors.replica import Replica


class Schedulers:
    """A session's schedulers, each with the number of its optimizer. `UserState` advances and saves them."""

    def __init__(self, schedulers: Sequence[Any], replica: Replica) -> None:
        self.all = list(schedulers)
        self.numbers = [_optimizer_of(scheduler, replica) for scheduler in schedulers]
        self._is_advancing = False

    def advance(self, counts: Sequence[int]) -> None:
        """Steps each as often as `counts` says for its optimizer."""
        self._is_advancing = True
        try:
            for scheduler, number in zip(self.all, self.numbers, strict=True):
                for _ in range(counts[number]):
                    scheduler.step()
        finally:
            self._is_advancing = False

    def guard(self) -> ExitStack:
        """Until the result is closed, the script's own calls do nothing.

        The class is changed and not the scheduler, since every attribute of that goes into its state dict.
        """
        undo = ExitStack()
        kinds: set[Any] = set(map(type, self.all))
        for kind in kinds:
            if "step" in vars(kind):
                undo.callback(setattr, kind, "step", vars(kind)["step"])
            else:
                undo.callback(delattr, kind, "step")
            kind.step = self._guarded(kind.step)
        return undo

    def _guarded(self, step: Callable[..., None]) -> Callable[..., None]:
        @wraps(step)
        def guarded(scheduler: Any, *arguments: Any, **options: Any) -> None:
            if self._is_advancing or not any(scheduler is own for own in self.all):
                step(scheduler, *arguments, **options)

        return guarded


def _optimizer_of(scheduler: Any, replica: Replica) -> int:
    if isinstance(scheduler, ReduceLROnPlateau):
        raise UsageError(
            "ReduceLROnPlateau needs a score, so it cannot be the `scheduler`, which steps with each update. "
            'Pass it as state={"plateau": plateau}, and call its step yourself.'
        )
    for number, optimizer in enumerate(replica.optimizers):
        if getattr(scheduler, "optimizer", None) is optimizer:
            return number
    raise UsageError(f"The scheduler {type(scheduler).__name__} is not on this Session's optimizer. Build it on that.")
