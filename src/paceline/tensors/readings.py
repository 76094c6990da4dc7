"""Brings the numbers that a step needs from the device to the host, all with one wait."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Readout:
    """Numbers that the device may not have computed yet."""

    __slots__ = ("_readings", "numbers", "tensors")

    def __init__(self, readings: "Readings", tensors: Sequence[Tensor]) -> None:
        self._readings = readings
        self.tensors = tensors
        self.numbers: list[float] = []

    def get(self) -> list[float]:
        """Waits for them, and for all others that have been asked for."""
        if self.tensors:
            self._readings.fetch()
        return self.numbers


class Readings:
    """A `Replica`'s. Whoever needs a number asks early with `add`, and reads it as late as it can."""

    def __init__(self) -> None:
        self._asked: list[Readout] = []

    def add(self, tensors: Sequence[Tensor]) -> Readout:
        """Each tensor is one number without axes, which float32 holds if its own type is no wider."""
        reading = Readout(self, tensors)
        self._asked.append(reading)
        return reading

    def fetch(self) -> None:
        """One copy from each device."""
        asked, self._asked = self._asked, []
        by_device: dict[torch.device, list[Tensor]] = {}
        for reading in asked:
            for tensor in reading.tensors:
                by_device.setdefault(tensor.device, []).append(tensor)
        fetched = {device: iter(torch.stack(tensors).tolist()) for device, tensors in by_device.items()}
        for reading in asked:
            reading.numbers, reading.tensors = [next(fetched[tensor.device]) for tensor in reading.tensors], ()
