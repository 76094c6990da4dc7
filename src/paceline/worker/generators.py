"""The random generators that a script draws from: the global ones, and a framework's own."""

import random
from typing import Any

import numpy as np
import torch

from paceline.data import batch
from paceline.data.randomness import python_and_numpy_state


class FrameworkGenerators:
    """Those besides the global ones. PyTorch has none."""

    def first_seed(self) -> int:
        """Stands for the seed that the script has set."""
        return torch.initial_seed()

    def seed(self, seed: int) -> None:
        """Before each slice, and after the last."""

    def have_drawn(self) -> bool:
        """Whether any may have been used since `seed`."""
        return False

    def state(self) -> Any:
        """For a checkpoint."""

    def load(self, state: Any) -> None:
        """What `state` gave; None from a checkpoint without it."""


class ScriptGenerators:
    """All of them, for checkpoints. `is_alone` says that the job has no other worker."""

    def __init__(self, device: torch.device, framework: FrameworkGenerators, is_alone: bool) -> None:
        self._device = device
        self._framework = framework
        self._is_alone = is_alone
        python, numpy = python_and_numpy_state()
        self._first = {"python": batch.digest(np.array(python[1])), "numpy": batch.digest(numpy)}
        """Equal between workers whose scripts seed them alike."""

    def save(self) -> dict[str, Any]:
        """As a checkpoint holds them."""
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(),
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state(self._device) if self._device.type == "cuda" else None,
            "framework": self._framework.state(),
            "first": self._first,
        }

    def load(self, saved: dict[str, Any]) -> None:
        """The reverse of `save`."""
        random.setstate(saved["python"])
        np.random.set_state(saved["numpy"])
        torch.set_rng_state(saved["torch"])
        if saved["cuda"] is not None and self._device.type == "cuda":
            torch.cuda.set_rng_state(saved["cuda"], self._device)
        self._framework.load(saved.get("framework"))

    def follow(self, saved: dict[str, Any]) -> None:
        """Loads what may be another worker's, unless this one is meant to draw other numbers.

        With several workers, PyTorch's generator is seeded for the script's code in any case.
        """
        if self._is_alone:
            self.load(saved)
            return
        if saved.get("first", {}).get("python") == self._first["python"]:
            random.setstate(saved["python"])
        if saved.get("first", {}).get("numpy") == self._first["numpy"]:
            np.random.set_state(saved["numpy"])
