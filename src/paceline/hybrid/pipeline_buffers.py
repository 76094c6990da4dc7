"""Lets each of the slices that pass through a stage start from the buffers that the step began with."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from paceline.tensors.buffers import BufferMean, Buffers


class PipelineBuffers:
    """A slice is known by the worker that brought it. Slices count by their examples, which every stage knows."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._open: dict[int, tuple[list[Tensor], int]] = {}
        """The buffers and the examples so far of each slice that has further passes to come."""
        self._mean = BufferMean()

    def clear(self) -> None:
        """Before an update's first pass."""
        self._open, self._mean = {}, BufferMean()

    @contextmanager
    def of_slice(self, owner: int, examples: int) -> Iterator[None]:
        """Around a forward pass: gives the model the buffers of this worker's slice, and then puts them aside."""
        values, so_far = self._open.get(owner, ([], 0))
        if values:
            self._buffers.set(values)
        yield
        self._open[owner] = self._buffers.values(), so_far + examples
        self._buffers.restore()

    def end_slice(self, owner: int) -> None:
        """The worker's next pass will be of another slice."""
        if owner in self._open:
            self._mean.add(*self._open.pop(owner))

    def finish(self) -> None:
        """After an update's last pass: gives the model the slices' mean."""
        for owner in list(self._open):
            self.end_slice(owner)
        if self._mean.values:
            self._buffers.set(self._mean.values)
