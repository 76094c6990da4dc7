"""Forward passes without training over numbered batches, on weights that the workers who share them agree on."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from paceline.backends.base import ModelState
from paceline.data import batch
from paceline.data.base import FileSource, Slice, Source
from paceline.protocol.exceptions import Unavailable
from paceline.protocol.ledger import Span
from paceline.protocol.worker.protocol import WorkerProtocol
from paceline.step.time_axis import TimeAxis
from paceline.tensors.modes import evaluating
from paceline.tracing import phases
from paceline.worker import driver
from paceline.worker.weights import dense_snapshot

if TYPE_CHECKING:
    from paceline.hybrid.runner import Runner


@dataclass
class Passes:
    """Runs `model` over `source`, for one call of `evaluate` or `predict`."""

    protocol: WorkerProtocol
    state: ModelState
    leave_if_overdue: Callable[[], None]
    source: Source
    model: nn.Module
    is_shared_model: bool
    forward: Callable[[nn.Module, Any], Any]
    to_device: Callable[[Any], Any]
    seeded: Callable[[int], AbstractContextManager[None]]
    """Goes around the work on the piece of that number."""
    runner: "Runner | None" = None
    """For a model that is cut across workers."""
    way: str = ""
    """Names the script's `fn`, if it gave one."""
    gathers: bool = False
    """The outputs are wanted whole, even if their columns are split across workers."""
    needs_digest: bool = False
    step: int = 0
    """The global step of the weights, once they are prepared."""

    @property
    def batches(self) -> int | None:
        """For Shards, files: only their reader knows how many batches each has."""
        if isinstance(self.source, FileSource):
            return self.source.length
        return None if self.source.length is None else math.ceil(self.source.length / self.source.batch_size)

    @property
    def examples(self) -> int | None:
        """None where only reading tells."""
        return None if isinstance(self.source, FileSource) else self.source.length

    def prepare(self) -> str:
        """Gets the weights, and says which they are."""
        is_live = driver.run(self.protocol.look())
        self.step = self.protocol.view.step
        if self.is_shared_model and is_live:
            shared = None
            if not self.protocol.mode.is_lockstep:
                shared, self.step = dense_snapshot(self.protocol)
            self.state.begin_inference(shared)
        if self.state.context.cluster.coordinator is None and not self.needs_digest:
            return ""
        if self.is_shared_model and (digest := self.state.digest()):
            return digest
        # By content, as the script may have changed the weights itself.
        values = self.model.state_dict(keep_vars=True).values()
        return batch.digest([self.step if isinstance(v, Tensor) and v.is_meta else v for v in values])

    def run(self, first: int, count: int) -> Iterator[tuple[Any, Any, Any, int]]:
        """Inputs, targets, outputs and size of each batch. Raises Exhausted beyond the last ready batch."""
        time_axis = TimeAxis(self.model) if self.source.length is None else None  # Elsewhere the size is known.
        for loaded in self._load(first, count):
            self.leave_if_overdue()
            if loaded is not None:
                inputs, targets = batch.unpack(self.to_device(loaded.batch))
                phases.enter("evaluate")
                self.state.replica.expect(inputs)
                loads = self.protocol.membership.loads
                with time_axis.watching(inputs) if time_axis else nullcontext() as seen:
                    outputs = self._outputs(inputs, targets, loaded.size)
                if self.protocol.membership.loads != loads:  # A table waited for its servers, and the job went back.
                    raise Unavailable
                yield inputs, targets, outputs, seen.axes[1] if seen and seen.is_time_first else loaded.size

    def _outputs(self, inputs: Any, targets: Any, size: int) -> Any:
        if self.is_shared_model and self.runner and not self.state.is_final:
            return self.runner.infer(self.way, inputs, targets, size, self.gathers)
        return without_training(self.forward, self.model, inputs)

    def _load(self, first: int, count: int) -> Iterator[Slice | None]:
        source = self.source
        if not isinstance(source, FileSource):
            for number, span in enumerate(self._spans(first, count)):
                phases.enter("data")
                yield source.load(span, 0, 1, self._spans(first + number + 1, min(4, count - number - 1)))
            return
        for file in range(first, min(first + count, source.length or 0)):
            offset, ended = 0, False
            while not ended:
                phases.enter("data")
                loaded, ended = source.read(Span(0, file, file + 1), offset, source.batch_size)
                offset += loaded.size if loaded else 0
                yield loaded

    def _spans(self, first: int, count: int) -> list[Span]:
        size, length = self.source.batch_size, self.source.length
        stop = (first + count) * size if length is None else min((first + count) * size, length)
        return [Span(0, start, min(start + size, stop)) for start in range(first * size, stop, size)]


def without_training(forward: Callable[[nn.Module, Any], Any], model: nn.Module, inputs: Any) -> Any:
    """In evaluation mode, and without gradients."""
    with torch.no_grad(), evaluating(model):
        return forward(model, inputs)
