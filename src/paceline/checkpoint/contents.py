"""What one checkpoint holds, in memory."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass
class Contents:
    step: int
    weights: dict[str, Tensor]
    """Under the names of the user's state dict. Tied names map to one tensor, which is stored once."""
    state: dict[str, Any]
    """Anything that `paceline.tensors.tree` takes."""
