"""What `Accelerator.prepare` gives for a loader, an optimizer and a scheduler."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler

from paceline.adapters.global_batches import WithLength, global_loader, length_of


class PreparedLoader(WithLength):
    """In training it gives this worker's slices. Otherwise it gives every batch, as in one process."""

    def __init__(
        self, loader: Any, turns: Callable[["PreparedLoader"], Iterator[Any]], devices: int, accumulate: int,
        skipped: int = 0,
    ) -> None:  # fmt: skip
        super().__init__(loader, length_of(loader))
        self._turns = turns
        self._devices = devices
        self._accumulate = accumulate
        self.skipped = skipped
        self.is_for_training = False

    @cached_property
    def whole(self) -> Any:
        """The loader of global batches."""
        return global_loader(getattr(self.loader, "base_dataloader", self.loader), self._devices, self._accumulate)

    def expect(self, is_training: bool) -> None:
        """Sets its length: one device's share in training, and otherwise every batch."""
        self.is_for_training |= is_training
        self._length = length_of(self.loader)
        if self._length and is_training:
            drops = self._accumulate == 1 and getattr(self.loader, "drop_last", False)
            self._length = (math.floor if drops else math.ceil)(self._length / self._devices) - self.skipped

    def __iter__(self) -> Iterator[Any]:
        return self._turns(self)


class PreparedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Its `step` goes through `take_step`, which says whether the update was skipped."""

    def __init__(self, optimizer: Any, take_step: Callable[[Callable[[], None]], bool]) -> None:
        super().__init__(optimizer)
        self._take_step = take_step

    def step(self, closure: Any = None) -> None:
        self._is_overflow = self._take_step(lambda: self.optimizer.step(closure))


class PreparedScheduler(AcceleratedScheduler):  # type: ignore[misc]
    """Accelerate steps a scheduler once for each process. This counts those of the first launch."""

    def __init__(self, *arguments: Any, processes: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._processes = processes

    def step(self, *arguments: Any, **options: Any) -> None:
        for _ in range(self._processes if self.step_with_optimizer else 1):
            super().step(*arguments, **options)
