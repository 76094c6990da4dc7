"""What `Accelerator.prepare` gives for a loader, an optimizer and a scheduler."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler

from paceline.adapters.global_batches import WithLength, global_loader, length_of


class PreparedLoader(WithLength):
    """In training it gives this worker's slices. Otherwise it gives every batch, as in one process."""

    def __init__(self, loader: Any, turns: Callable[["PreparedLoader"], Iterator[Any]], skipped: int = 0) -> None:
        super().__init__(loader, length_of(loader))
        self._turns = turns
        self.skipped = skipped
        self.whole: Any = None
        """The loader of global batches, if it is known to be for training."""

    def for_training(self, devices: int, accumulate: int) -> None:
        """From now on its length is that of one device's share."""
        self.whole = global_loader(getattr(self.loader, "base_dataloader", self.loader), devices, accumulate)
        if own := length_of(self.loader):
            self._length = (len(self.whole) if accumulate == 1 else math.ceil(own / devices)) - self.skipped

    def __iter__(self) -> Iterator[Any]:
        return self._turns(self)


class PreparedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Its `step` commits the session's update. `after_step` says whether the update was skipped."""

    def __init__(self, optimizer: Any, after_step: Callable[[], bool]) -> None:
        super().__init__(optimizer)
        self._after_step = after_step

    def step(self, closure: Any = None) -> None:
        self.optimizer.step(closure)
        self._is_overflow = self._after_step()


class PreparedScheduler(AcceleratedScheduler):  # type: ignore[misc]
    """Accelerate steps a scheduler once for each process. This counts those of the first launch."""

    def __init__(self, *arguments: Any, processes: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._processes = processes

    def step(self, *arguments: Any, **options: Any) -> None:
        for _ in range(self._processes if self.step_with_optimizer else 1):
            super().step(*arguments, **options)
