"""The random generators that a script draws from: the global ones, and a framework's own."""

import random
from typing import Any

import numpy as np
import torch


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


def save_generators(device: torch.device, framework: FrameworkGenerators) -> dict[str, Any]:
    """As a checkpoint holds them."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "framework": framework.state(),
    }


def load_generators(saved: dict[str, Any], device: torch.device, framework: FrameworkGenerators) -> None:
    """The reverse of `save_generators`."""
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["torch"])
    if saved["cuda"] is not None and device.type == "cuda":
        torch.cuda.set_rng_state(saved["cuda"], device)
    framework.load(saved.get("framework"))
